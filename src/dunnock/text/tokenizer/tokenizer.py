"""Text to tokens and back."""

import operator
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby

from dunnock.checks import valid_unicode
from dunnock.errors import (
    BadModel,
    InvalidLstrip,
    ModelLoaderError,
    StringToTokenError,
    UnknownTokenType,
)
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_checkpoint
from dunnock.text.tokenizer.detokenizer import Detokenizer
from dunnock.text.tokenizer.encoder import Encoder
from dunnock.text.tokenizer.from_folder import read_folder_vocabulary
from dunnock.text.tokenizer.from_gguf import read_gguf_vocabulary
from dunnock.text.tokenizer.turns import CHATML, turn_ends
from dunnock.text.tokenizer.vocabulary import HARMONY_ENDS, Vocabulary, frame, steps

MAX_MARKER_LENGTH = 256


class Tokenizer:
    """A model's tokenizer. Open one with `Tokenizer.load`. Threads may share it."""

    # Names with an underscore are for the rest of `dunnock.text`, and are not public.

    def __init__(
        self, vocabulary: Vocabulary, size: int | None = None, *, wait: bool = True
    ) -> None:
        spec = vocabulary.spec
        self._pieces = vocabulary.pieces
        self._size = max(len(self._pieces), size or 0)
        self._rows = size or self._size  # Gemma 3 1B has an image token that its network lacks
        self._encoder = Encoder(spec, len(self._pieces))
        self._detokenizer = Detokenizer(spec["decoder"])
        self._roles = dict(vocabulary.roles)
        self._templates = {"default": CHATML, **vocabulary.templates}
        if not all(isinstance(source, str) for source in self._templates.values()):
            raise BadModel("a chat template is not a string")
        self._added = {entry["id"] for entry in spec["added_tokens"]}
        self._markers = {e["content"]: e for e in spec["added_tokens"] if e["special"]}
        if not all(0 < len(marker) <= MAX_MARKER_LENGTH for marker in self._markers):
            raise BadModel(f"a special token must have 1 to {MAX_MARKER_LENGTH} characters")
        self._special = {entry["id"] for entry in self._markers.values()}
        model = spec["model"]
        unknown = self._markers.get(model.get("unk_token"), {}).get("id", model.get("unk_id"))
        self._control = self._special - {unknown}  # what plain text must never become
        self._unknown = unknown
        self._splitters = {step["type"] for step in steps(spec["pre_tokenizer"])}
        finishers = steps(spec["post_processor"])
        self._trimmer = next((step for step in finishers if step.get("trim_offsets")), None)
        self._before, after = frame(spec)
        if not all(0 <= token < len(self._pieces) for token in self._before + after):
            raise BadModel("the tokenizer adds a token that is outside its vocabulary")
        self._frame_lengths = len(self._before), len(after)
        # Configs often keep a default id from a larger vocabulary, which can never be generated.
        self._declared_ends = frozenset(
            token for token in map(operator.index, vocabulary.end_tokens) if 0 <= token < self._rows
        )
        if wait:
            self._encoder.build()

    @staticmethod
    def load(source: str | os.PathLike[str]) -> "Tokenizer":
        """The tokenizer of any model source, or of a GGUF that holds only a vocabulary."""
        return read_tokenizer(open_checkpoint(source, weights=False))

    def __len__(self) -> int:
        return self._size

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end an answer: all that the model's files and chat template name."""
        markers = turn_ends(self._templates["default"], self._markers.keys(), self._roles)
        declared = self._declared_ends
        if self._markers.keys() >= {*HARMONY_ENDS, "<|end|>"}:
            # Early files of gpt-oss leave out <|call|>, and a GGUF seems to name <|end|>.
            declared -= {self._markers["<|end|>"]["id"]}
            markers += HARMONY_ENDS
        return declared | {self._markers[marker]["id"] for marker in markers}

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """The ids of `text`.

        `add_special` adds what the model expects around a text, such as BOS. Without
        `parse_special`, a special token that is spelled out in the text stays text.
        """
        if not isinstance(text, str):
            raise StringToTokenError(f"only a string can be tokenized, not {type(text).__name__}")
        text = valid_unicode("the text", text, StringToTokenError)
        ids: list[int] = self._encoder.encode_batch([text], bool(add_special), parse_special)[0].ids
        if not parse_special:
            before, after = self._frame_lengths if add_special else (0, 0)
            ids[before : len(ids) - after] = self._as_text(ids[before : len(ids) - after])
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of `ids`, with special tokens only if `special`. Bad UTF-8 becomes U+FFFD."""
        data = b"".join([self.token_to_bytes(token, special) for token in ids])
        return data.removeprefix(b" " * self._detokenizer.strips_space).decode(errors="replace")

    def token_to_bytes(self, token: int, special: bool = False, lstrip: int = 0) -> bytes:
        """One token's bytes, less up to `lstrip` leading spaces. They may be part of a character.

        A special token gives nothing unless `special`.
        """
        if not hasattr(lstrip, "__index__") or lstrip < 0:
            raise InvalidLstrip(f"lstrip must be a whole number of 0 or more, not {lstrip!r}")
        if not hasattr(token, "__index__") or not 0 <= token < self._size:
            raise UnknownTokenType(f"{token!r} is not a token id from 0 to {self._size - 1}")
        token = operator.index(token)
        piece = self._pieces[token] if token < len(self._pieces) else None
        if piece is None or (token in self._special and not special):
            return b""
        data = self._detokenizer.to_bytes(piece, token in self._added)
        return data[:lstrip].lstrip(b" ") + data[lstrip:]

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        """Matches a special token's text, the longest where several start together."""
        return re.compile(f"({_trie_pattern(sorted(self._markers), depth=12) or '(?!)'})")

    def _as_text(self, ids: list[int]) -> list[int]:
        """Replace each special token that plain text was encoded to with its characters' tokens."""
        if self._control.isdisjoint(ids):
            return ids
        spelled: list[int] = []
        for token in ids:
            letters = [token]
            if token in self._control:
                found = map(self._encoder.token_of, self._pieces[token] or "")
                letters = [t for t in found if t is not None and t not in self._control]
            spelled += letters
        return spelled


def _trie_pattern(words: list[str], depth: int) -> str:
    """Matches the longest of sorted `words`. It is a trie, since `re` tries branches in turn."""
    if depth == 0 or len(words) < 2:
        return "|".join(map(re.escape, reversed(words)))
    branches = [
        f"{re.escape(first)}(?:{_trie_pattern([word[1:] for word in group], depth - 1)})"
        if first
        else ""
        for first, group in groupby(words, key=lambda word: word[:1])
    ]
    return "|".join(reversed(branches))


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a raw prompt, with one BOS even if the text spells out its own."""
    ids, before = tokenizer.encode(text), tokenizer._before
    return ids[len(before) :] if ids[: 2 * len(before)] == 2 * before else ids


def encode_within(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text` as a continuation of other text, so with nothing added before it."""
    return tokenizer._encoder.encode_between(["", text])[1]


def network_tokens(tokenizer: Tokenizer) -> int:
    """How many tokens the model has a logit for. Its tokenizer may know more."""
    return tokenizer._rows


def special_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that are no part of an answer's text."""
    return tokenizer.end_tokens | tokenizer._special


def read_tokenizer(
    checkpoint: Checkpoint, size: int | None = None, *, wait: bool = True
) -> Tokenizer:
    """The checkpoint's tokenizer. Ids past its own, up to the network's `size`, have no text.

    Without `wait`, its tables are not checked or built yet: call `prepare_tokenizer`.
    """
    with reading_vocabulary(checkpoint) as vocabulary:
        return Tokenizer(vocabulary, size, wait=wait)


def prepare_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """Refuse a damaged tokenizer, and get a sound one ready for its first texts."""
    with _faults_of(checkpoint):
        tokenizer._encoder.prepare()


def build_tables(tokenizer: Tokenizer) -> None:
    """Do now the work that a tokenizer otherwise puts off until it has had much text."""
    tokenizer._encoder.complete()


@contextmanager
def reading_vocabulary(checkpoint: Checkpoint) -> Iterator[Vocabulary]:
    """The checkpoint's vocabulary. A fault in it, found here or in the block, is a loader error."""
    with _faults_of(checkpoint):
        if isinstance(checkpoint, GgufCheckpoint):
            yield read_gguf_vocabulary(checkpoint.metadata)
        else:
            yield read_folder_vocabulary(checkpoint)


@contextmanager
def _faults_of(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except ModelLoaderError as error:
        if checkpoint.name in str(error):
            raise
        raise type(error)(f"{checkpoint.name}: {error}") from None
    # These files are free-form JSON, in which any value may be missing or of the wrong type.
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadModel(f"{checkpoint.name}: the tokenizer is damaged: {cause}") from error
