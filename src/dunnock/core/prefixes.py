"""The prefix key, which names a sequence's first pages of tokens.

A key is a hash of the key before it and of one page's ids. The first comes from the model and the
KV type. So a key holds nothing of this process, and names the same keys and values in any other.
Whatever else comes to change a token's keys and values must go into the hash too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from struct import Struct

from dunnock.core.executor import PAGE_TOKENS

_PAGE = Struct(f"<{PAGE_TOKENS}I")


def root_key(identity: bytes, kv_type: str) -> bytes:
    return sha256(identity + kv_type.encode()).digest()


def prefix_keys(key: bytes, tokens: Sequence[int], start: int = 0) -> Iterator[bytes]:
    """The key at the end of each full page of `tokens` past `start`, where the key is `key`."""
    for stop in range(start + PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        key = sha256(key + _PAGE.pack(*tokens[stop - PAGE_TOKENS : stop])).digest()
        yield key


@dataclass(eq=False, slots=True, weakref_slot=True)
class History:
    """What a sequence holds."""

    keys: list[bytes]  # `keys[n]` names its first n pages
    tokens: list[int] = field(default_factory=list)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if len(self.tokens) >= PAGE_TOKENS * len(self.keys):
            self.keys += prefix_keys(self.keys[-1], self.tokens, PAGE_TOKENS * (len(self.keys) - 1))

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.keys[1 + length // PAGE_TOKENS :]
