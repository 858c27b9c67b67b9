"""Copies of sequences' states, from which a sequence can start again.

Pages hold each token apart, so they can be cut anywhere. A state sums up every token so far. To go
back further than its drafts, a sequence starts from a snapshot and replays the ids that it keeps.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from dunnock import machine
from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.prefixes import History, image_digests

MOST_BYTES = 1 << 30
_MOST_SNAPSHOTS = 1024
_SHORTEST_INTERVAL = 512


def next_interval(length: int) -> int:
    """Where a snapshot is due after one at `length`. The gaps grow, or one long prompt's
    snapshots would push out everyone else's.
    """
    return length + max(_SHORTEST_INTERVAL, length // (4 * PAGE_TOKENS) * PAGE_TOKENS)


class Snapshot(NamedTuple):
    length: int
    layers: list[np.ndarray]
    tail: list[int]  # its ids past the last full page, and the bytes that name their images

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)


class Snapshots:
    """Each prefix key can have two: one at its own length, and one within the next page.

    Past the cap, the least recently used go.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self.most_bytes = min(MOST_BYTES, machine.available_memory() // 8)
        self._kept: OrderedDict[tuple[bytes, bool], Snapshot] = OrderedDict()

    def has(self, key: bytes) -> bool:
        return (key, False) in self._kept

    def layers_at(self, key: bytes) -> list[np.ndarray]:
        """Those of the snapshot at the end of a page, or none. Any thread may call this."""
        found = self._kept.get((key, False))
        return found.layers if found else []

    def find(self, history: History) -> Snapshot | None:
        """The snapshot after the longest prefix of the sequence."""
        for key in reversed(history.keys):
            for place in ((key, True), (key, False)):
                found = self._kept.get(place)
                if found and found.tail == _tail(history, found.length):
                    self._kept.move_to_end(place)
                    return found
        return None

    def wants(self, history: History, length: int, nbytes: int) -> bool:
        found = self._kept.get(_place(history, length))
        return nbytes <= self.most_bytes and not (found and found.tail == _tail(history, length))

    def keep(self, history: History, length: int, layers: list[np.ndarray]) -> None:
        place, snapshot = _place(history, length), Snapshot(length, layers, _tail(history, length))
        if replaced := self._kept.pop(place, None):
            self.nbytes -= replaced.nbytes
        self._kept[place] = snapshot
        self.nbytes += snapshot.nbytes
        while self.nbytes > self.most_bytes or len(self._kept) > _MOST_SNAPSHOTS:
            self.nbytes -= self._kept.popitem(last=False)[1].nbytes


def _place(history: History, length: int) -> tuple[bytes, bool]:
    return history.keys[length // PAGE_TOKENS], length % PAGE_TOKENS > 0


def _tail(history: History, length: int) -> list[int]:
    start = length - length % PAGE_TOKENS
    return [*history.tokens[start:length], *image_digests(history.spans, start, length)]
