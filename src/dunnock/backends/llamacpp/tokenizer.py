"""llama.cpp's tokenizer, for a vocabulary that dunnock's own refuses."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp as lib

from dunnock.backends.llamacpp.native import Weights
from dunnock.errors import FfiError, StringToTokenError, UnsupportedModel
from dunnock.formats.checkpoint import GgufCheckpoint
from dunnock.text.tokenizer import specs
from dunnock.text.tokenizer.detokenizer import FROM_BYTE
from dunnock.text.tokenizer.encoder import Encoder
from dunnock.text.tokenizer.from_gguf import read_templates
from dunnock.text.tokenizer.splitters import SPLITTERS
from dunnock.text.tokenizer.tokenizer import Tokenizer, read_tokenizer
from dunnock.text.tokenizer.vocabulary import Vocabulary, added_token

_MOST_BYTES = 1 << 30  # llama.cpp counts them in 32 bits
# Its regular expressions take a frame of the stack for each character of a word.
_LONGEST_WORD = 4096
_PUNCTUATION = r"!-/:-@\[-`{-~、。，！？"
_WORDS = (re.compile(rf"\s+|\d+|[^\s\d{_PUNCTUATION}]+"), re.compile(r"(?:[^\s\w]|_)+"))


def read_any_tokenizer(checkpoint: GgufCheckpoint, weights: Weights) -> Tokenizer:
    """Ours where it knows the vocabulary, since llama.cpp's departs from some source tokenizers."""
    try:
        return read_tokenizer(checkpoint, weights.vocabulary)
    except UnsupportedModel:
        return NativeTokenizer(checkpoint, weights)


class NativeTokenizer(Tokenizer):
    def __init__(self, checkpoint: GgufCheckpoint, weights: Weights) -> None:
        vocabulary = _vocabulary(checkpoint, weights)
        super().__init__(vocabulary, weights.vocabulary)
        self._encoder = _NativeEncoder(self._encoder, vocabulary, weights)


class _Encoding(NamedTuple):
    ids: list[int]


class _NativeEncoder(Encoder):
    def __init__(self, framer: Encoder, vocabulary: Vocabulary, weights: Weights) -> None:
        """`framer` knows only the special tokens, and which of them surround a text."""
        self._framer, self._weights = framer, weights
        self._tokens = {piece: token for token, piece in enumerate(vocabulary.pieces)}

    def encode_batch(
        self, inputs: Sequence[str | tuple[str, str]], add_special: bool, parse_special: bool
    ) -> list[Any]:
        texts = [text for text in inputs if isinstance(text, str)]
        assert len(texts) == len(inputs), "pairs are put together from `framed_blanks`"
        return [_Encoding(self._encode(text, add_special, parse_special)) for text in texts]

    def encode_between(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text, False, False) for text in texts]

    def framed_blanks(self, texts: int) -> tuple[list[int], list[int], list[int]]:
        return self._framer.framed_blanks(texts)

    def token_of(self, piece: str) -> int | None:
        return self._tokens.get(piece)

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        if len(data) > _MOST_BYTES:
            raise FfiError(f"llama.cpp takes a text of at most {_MOST_BYTES} bytes")
        if len(text) > _LONGEST_WORD and any(
            len(word) > _LONGEST_WORD for words in _WORDS for word in words.findall(text)
        ):
            raise StringToTokenError(
                f"llama.cpp's tokenizer takes a run of at most {_LONGEST_WORD} letters, digits, "
                "spaces or symbols"
            )
        count = -len(data) - 8
        while count < 0:  # a negative count is the room that it needs
            ids = (lib.llama_token * -count)()
            count = lib.llama_tokenize(
                self._weights.vocab, data, len(data), ids, len(ids), add_special, parse_special
            )
        return list(ids[:count])


def _vocabulary(checkpoint: GgufCheckpoint, weights: Weights) -> Vocabulary:
    """Any vocabulary as a byte-level one with no merges, which is enough to spell tokens."""
    vocab, pieces, added = weights.vocab, [], []
    special = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
    for token in range(weights.vocabulary):
        data, kind = _bytes(vocab, token), lib.llama_vocab_get_attr(vocab, token)
        if data and kind & (special | lib.LLAMA_TOKEN_ATTR_USER_DEFINED):
            pieces.append(data.decode(errors="replace"))
            added.append(added_token(token, pieces[-1], {"special": kind & special}))
        else:
            pieces.append(data.decode("latin-1").translate(FROM_BYTE))
    spec = specs.byte_level({e["content"]: e["id"] for e in added}, [], SPLITTERS["default"])
    named = {"bos": lib.llama_vocab_bos, "eos": lib.llama_vocab_eos, "sep": lib.llama_vocab_sep}
    roles = {role: token for role, of in named.items() if 0 <= (token := of(vocab)) < len(pieces)}
    before, after, between = (
        [roles[role]]
        if role in roles and getattr(lib, f"llama_vocab_get_add_{role}")(vocab)
        else []
        for role in named
    )
    framing = specs.framing(pieces, before, after, between, 0)
    return Vocabulary(
        spec | {"added_tokens": added, "post_processor": framing},
        pieces,
        {f"{role}_token": pieces[token] for role, token in roles.items()},
        frozenset(t for t in range(weights.vocabulary) if lib.llama_vocab_is_eog(vocab, t)),
        read_templates(checkpoint.metadata),
    )


def _bytes(vocab: Any, token: int) -> bytes:
    count = -64
    while count < 0:
        buffer = ctypes.create_string_buffer(-count)
        count = lib.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
    return buffer.raw[:count]
