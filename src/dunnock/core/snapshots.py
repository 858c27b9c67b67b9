"""Copies of sequences' states, from which a sequence can start again.

Pages hold each token apart, so they can be cut anywhere. A state sums up every token so far, and
can only move forward. To go back, a sequence starts from a snapshot and replays its kept ids.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dunnock import machine
from dunnock.core.executor import PAGE_TOKENS

COMPUTED = 0  # the origin of sequences that owe nothing to a dump

_MOST_BYTES = 1 << 30
_MOST_SNAPSHOTS = 1024  # a search looks at each
_SHORTEST_INTERVAL = 512


def snapshot_bytes() -> int:
    """The cap on one context's snapshots."""
    return min(_MOST_BYTES, machine.available_memory() // 8)


def next_interval(length: int) -> int:
    """Where a snapshot is due after one at `length`. The gaps grow, or one long prompt's
    snapshots would push out everyone else's.
    """
    return length + max(_SHORTEST_INTERVAL, length // (4 * PAGE_TOKENS) * PAGE_TOKENS)


class Snapshot(NamedTuple):
    length: int
    layers: list[np.ndarray]
    nbytes: int


class Snapshots:
    """Found by the ids before them. Past the cap, the least recently used go."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: OrderedDict[bytes, Snapshot] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(snapshot.nbytes for snapshot in self._kept.values())

    def find(self, origin: int, tokens: Sequence[int], unit: int = 1) -> Snapshot | None:
        """The snapshot after the longest prefix of `tokens` that is a multiple of `unit`."""
        whole = _key(origin, tokens)
        keys = (k for k, it in self._kept.items() if it.length % unit == 0 and whole.startswith(k))
        key = max(keys, key=len, default=None)
        if key is None:
            return None
        self._kept.move_to_end(key)
        return self._kept[key]

    def wants(self, origin: int, tokens: Sequence[int], nbytes: int) -> bool:
        return nbytes <= self._most_bytes and _key(origin, tokens) not in self._kept

    def keep(self, origin: int, tokens: Sequence[int], layers: list[np.ndarray]) -> None:
        key = _key(origin, tokens)
        snapshot = Snapshot(len(tokens), layers, len(key) + sum(each.nbytes for each in layers))
        if snapshot.nbytes > self._most_bytes:
            return
        room = self._most_bytes - self.nbytes
        while room < snapshot.nbytes or len(self._kept) >= _MOST_SNAPSHOTS:
            room += self._kept.popitem(last=False)[1].nbytes
        self._kept[key] = snapshot


def _key(origin: int, tokens: Sequence[int]) -> bytes:
    return origin.to_bytes(8, "little") + array("i", tokens).tobytes()
