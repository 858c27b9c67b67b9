"""The types of a GGUF's tokens, and the markers that published files give the wrong one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import chain

import numpy as np

from dunnock.text.tokenizer.vocabulary import TURN_ENDS, TURN_MARKERS

END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # as in tokenizer.ggml.eot_token_id

# A GGUF has room for few end tokens, so llama.cpp also knows these by their text.
_TEXT_ENDS = {*TURN_ENDS, "<|endoftext|>", "<|end_of_text|>", "<eos>", "<end_of_utterance>"}
# A model that fills in the middle of a file goes on to padding, or to another file or repository.
FILL_ENDS = {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|file_sep|>"}
FILL_ENDS |= {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}
# The tokens before the prefix, before the suffix and before the middle.
FILL_MARKERS = [
    tuple(spelling.format(part) for part in ("prefix", "suffix", "middle"))
    for spelling in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
]
# No tokenizer learns such a piece from text, because each splits letters from punctuation.
_MARKER = re.compile(r"</?s>|<[|/]?[a-z_]{3,}\|?>|<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{3,}\]")


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def end_texts(kind: str) -> set[str]:
    """The tokens that end an answer, whichever ids the file's keys name."""
    return _TEXT_ENDS | FILL_ENDS | ({"<|tool_response>"} if kind == "gemma4" else set())


def repaired(
    tokens: Sequence[str],
    types: np.ndarray,
    roles: Mapping[str, int],
    templates: Iterable[object],
    *,
    newlines: bool,
) -> np.ndarray:
    """`types`, with no marker left as a normal token, which would be encoded as plain text.

    With `newlines`, runs of line feeds are kept whole too, as mmBERT's own tokenizer keeps them.
    """
    control = {*_TEXT_ENDS, *FILL_ENDS, *chain(*FILL_MARKERS), *TURN_MARKERS}
    control.update(filter(_MARKER.fullmatch, (tokens[token] for token in roles.values())))
    whole = {marker for source in templates for marker in _MARKER.findall(str(source))}
    if newlines:
        whole.update(token for token in tokens if token and not token.strip("\n"))
    wanted = dict.fromkeys(whole, TokenType.USER_DEFINED) | dict.fromkeys(
        control, TokenType.CONTROL
    )
    types = types.copy()
    for token in (token for token, text in enumerate(tokens) if text in wanted):
        if types[token] == TokenType.NORMAL:
            types[token] = wanted[tokens[token]]
    return types
