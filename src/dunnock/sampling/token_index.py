"""A model's vocabulary, as grammars need it."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLTokenizer

from dunnock.errors import StringToTokenError
from dunnock.sampling.complexity import MAX_FORCED_BYTES
from dunnock.sampling.filters import Mask
from dunnock.text.tokenizer.tokenizer import (
    Tokenizer,
    encode_within,
    network_tokens,
    special_tokens,
)

_CACHED_TEXT_LENGTH = 64
_SPECIAL = 0xFF  # no UTF-8 text has this byte


class TokenIndex:
    def __init__(self, tokenizer: Tokenizer) -> None:
        size = network_tokens(tokenizer)
        ends = sorted(token for token in tokenizer.end_tokens if token < size)
        special = {token for token in special_tokens(tokenizer) if token < size}
        self.spellings = [tokenizer.token_to_bytes(token, special=True) for token in range(size)]
        self.tokens = {data: at for at, data in enumerate(self.spellings) if at not in special}
        self._initials = np.array([data[0] if data else _SPECIAL for data in self.spellings], "u1")
        self._initials[list(special)] = _SPECIAL
        # It must not refer to `self`: Python cannot collect a cycle that passes through llguidance.
        encode = partial(_encode, tokenizer, self.spellings, self.tokens, special)
        wrapper: Any = _Wrapper(
            is_tokenizer_wrapper=True,
            tokens=self.spellings,
            special_token_ids=sorted(special),
            eos_token_id=ends[0] if ends else None,
            bos_token_id=None,
            encode=_cached_if_short(partial(encode, max(map(len, self.tokens), default=0))),
        )
        self.indexed = LLTokenizer(wrapper, eos_token=ends or None)

    def mask(self, bitmask: bytes) -> Mask:
        """[vocabulary], from llguidance's bit for each token."""
        bits = np.frombuffer(bitmask, np.uint8)
        return np.unpackbits(bits, count=len(self.spellings), bitorder="little").view(np.bool_)

    def first_bytes(self, bitmask: bytes) -> list[int]:
        """The bytes with which the tokens of a mask start."""
        found: list[int] = np.bincount(self._initials[self.mask(bitmask)]).nonzero()[0].tolist()
        return found


def _encode(
    tokenizer: Tokenizer,
    spellings: list[bytes],
    tokens: dict[bytes, int],
    special: set[int],
    longest: int,
    text: str,
) -> list[int]:
    """Tokens that spell exactly `text`: the tokenizer's own, unless it changes the text."""
    if len(data := text.encode()) > 2 * MAX_FORCED_BYTES:
        return []  # such a grammar is about to be refused
    try:
        ids = encode_within(tokenizer, text)
    except StringToTokenError:
        ids = []
    is_plain = special.isdisjoint(ids) and max(ids, default=0) < len(spellings)
    if is_plain and b"".join(spellings[token] for token in ids) == data:
        return ids
    ids, start = [], 0
    while start < len(data):
        pieces = (data[start : start + length] for length in range(longest, 0, -1))
        if (piece := next((each for each in pieces if each in tokens), None)) is None:
            break
        ids.append(tokens[piece])
        start += len(piece)
    return ids


def _cached_if_short(encode: Callable[[str], list[int]]) -> Callable[[str], list[int]]:
    cached = lru_cache(4096)(encode)
    return lambda text: (cached if len(text) <= _CACHED_TEXT_LENGTH else encode)(text)


class _Wrapper(SimpleNamespace):
    """What llguidance asks of a tokenizer."""

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self.encode(text)
        return ids
