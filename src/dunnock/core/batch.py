"""Tokens gathered for one call of `Context.decode`."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from dunnock.checks import shown
from dunnock.errors import BatchError, InsufficientSpace, NseqTooLarge


class Entry(NamedTuple):
    token: int
    position: int
    seq_ids: tuple[int, ...]
    logits: bool


class Batch:
    """Made by `Context.new_batch`. Ids and positions are checked when it is decoded."""

    def __init__(self, capacity: int, sequences: int) -> None:
        self._capacity = capacity
        self._sequences = sequences
        self._entries: list[Entry] = []

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def n_tokens(self) -> int:
        return len(self._entries)

    def add(
        self, token: int, pos: int, seq_ids: Iterable[int] = (0,), logits: bool = False
    ) -> None:
        """Put `token` at position `pos` of each sequence named, and say if it needs logits."""
        if len(self._entries) >= self._capacity:
            raise InsufficientSpace(self._capacity)
        if not isinstance(seq_ids, Iterable):
            raise BatchError(f"seq_ids must be a list of sequence ids, not {shown(seq_ids)}")
        named = tuple(islice(seq_ids, 1 << 16))
        if len(named) > self._sequences:
            raise NseqTooLarge(len(named), self._sequences)
        self._entries.append(Entry(token, pos, named, bool(logits)))

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
