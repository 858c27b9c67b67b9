"""Prompts for models that fill in the middle, between a prefix and a suffix."""

from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.text.tokenizer.token_types import FILL_ENDS, FILL_MARKERS
from dunnock.text.tokenizer.tokenizer import Tokenizer, encode_within

_MARKERS = (
    *FILL_MARKERS,
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
# These end a middle too, though a model's files seldom list them as end tokens.
_ENDS = (*sorted(FILL_ENDS), "<|endoftext|>", "▁<EOT>", "<file_sep>", "<|file_separator|>")


class Infilling(NamedTuple):
    tokenizer: Tokenizer
    markers: list[int]
    ends: list[int]

    def prompt(self, prefix: str, suffix: str, add_special: bool) -> list[int]:
        """Both texts are a file's, so a special token that they spell out stays text."""
        tokenizer, (first, second, third) = self.tokenizer, self.markers
        before, after = (tokenizer._as_text(encode_within(tokenizer, t)) for t in (prefix, suffix))
        return [*tokenizer._before * add_special, first, *before, second, *after, third]


def can_fill_in(tokenizer: Tokenizer) -> bool:
    """Unlike `infilling_of`, this does not wait for the tokenizer's tables."""
    pieces = set(tokenizer._pieces[: tokenizer._rows])
    return any(map(pieces.issuperset, _MARKERS))


def infilling_of(tokenizer: Tokenizer) -> Infilling:
    def known(names: tuple[str, ...]) -> list[int]:
        tokens = map(tokenizer._encoder.token_of, names)
        return [token for token in tokens if token is not None and token < tokenizer._rows]

    for names in _MARKERS:
        if len(markers := known(names)) == len(names):
            return Infilling(tokenizer, markers, markers + known(_ENDS))
    raise InvalidRequest(
        "this model lacks fill-in-the-middle tokens; leave suffix out, or use a model for code",
        param="suffix",
    )
