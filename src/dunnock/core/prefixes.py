"""The prefix key, which names a sequence's first pages of tokens.

A key is a hash of the key before it, of one page's ids, and of the images that start in that page.
The first comes from the model, the KV type and any adapter's contents. So a key holds nothing of
this process, and names the same keys and values in any other. Whatever else comes to change a
token's keys and values must go into the hash too.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter
from struct import Struct

from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.sequences import Adapter
from dunnock.text.chat.image_prompt import Span

_PAGE = Struct(f"<{PAGE_TOKENS}I")


def root_key(identity: bytes, kv_type: str, adapter: Adapter | None = None) -> bytes:
    return sha256(identity + kv_type.encode() + (adapter.digest if adapter else b"")).digest()


def image_digests(spans: Sequence[Span], start: int, stop: int) -> bytes:
    """The places and digests of the crops that start in this range."""
    if not spans:
        return b""
    first, last = (bisect_left(spans, at, key=attrgetter("start")) for at in (start, stop))
    return b"".join(at.to_bytes(4, "little") + crop.digest for at, crop in spans[first:last])


def prefix_keys(
    key: bytes, tokens: Sequence[int], start: int = 0, spans: Sequence[Span] = ()
) -> Iterator[bytes]:
    """The key at the end of each full page of `tokens` past `start`, where the key is `key`."""
    for stop in range(start + PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        ids = _PAGE.pack(*tokens[stop - PAGE_TOKENS : stop])
        key = sha256(key + ids + image_digests(spans, stop - PAGE_TOKENS, stop)).digest()
        yield key


@dataclass(eq=False, slots=True, weakref_slot=True)
class History:
    """What a sequence holds."""

    keys: list[bytes]  # `keys[n]` names its first n pages
    tokens: list[int] = field(default_factory=list)
    spans: Sequence[Span] = ()  # those of its whole prompt, even past `tokens`
    adapter: Adapter | None = None

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if len(self.tokens) >= PAGE_TOKENS * len(self.keys):
            start = PAGE_TOKENS * (len(self.keys) - 1)
            self.keys += prefix_keys(self.keys[-1], self.tokens, start, self.spans)

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.keys[1 + length // PAGE_TOKENS :]
