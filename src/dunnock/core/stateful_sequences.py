"""Sequences of a network that keeps states too: sliding windows, convolutions or DeltaNet."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from dunnock.core import layout
from dunnock.core.executor import PAGE_TOKENS, Program, StepResult
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.sequences import Chunk, Limits
from dunnock.core.snapshots import COMPUTED, Snapshots, next_interval, snapshot_bytes
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network


@dataclass(slots=True)
class _Slot:
    """Lower `length` before touching the executor's states and raise it after, so that it is
    true wherever Ctrl-C lands. It is always true at 0, where states start afresh.
    """

    length: int = 0  # the executor's states are those after this many of the sequence's tokens
    saved: int = 0  # the length at the sequence's latest snapshot
    origin: int = COMPUTED  # a dump is not trusted, so what follows from it is kept apart


class StatefulSequences(PagedSequences):
    """A slot may lag behind its sequence, after a truncation, a cache hit or a failed step. It
    catches up when it is next needed, so that dropping and rolling back never compute.
    """

    def __init__(self, network: Network, program: Program, limits: Limits) -> None:
        super().__init__(network, program, limits)
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)
        self._snapshots = Snapshots(snapshot_bytes())
        self._origins = count(COMPUTED + 1)
        self._step_tokens = min(limits.n_batch, limits.n_ctx)

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats]:
        rows = super().forward(chunks)
        for chunk in chunks:
            self._slots[chunk.seq_id].length = chunk.start + len(chunk.tokens)
        return rows

    def truncate(self, seq_id: int, length: int) -> None:
        slot = self._slots[seq_id]
        if length < slot.length:
            slot.length = 0
        slot.saved = min(slot.saved, length)
        super().truncate(seq_id, length)
        if not length:
            slot.origin = COMPUTED

    def fork(self, source: int, target: int) -> None:
        original, copy = self._slots[source], self._slots[target]
        if original.length:
            layers = self._executor.read_state(source, original.length)
            copy.length = 0
            self._executor.write_state(target, original.length, layers)
        super().fork(source, target)
        copy.origin, copy.saved, copy.length = original.origin, original.saved, original.length

    def reuse(self, seq_id: int, tokens: Sequence[int]) -> int:
        paged = tokens[: PAGE_TOKENS * len(self._indexed_pages(tokens))]
        snapshot = self._snapshots.find(COMPUTED, paged, PAGE_TOKENS)
        return super().reuse(seq_id, tokens[: snapshot.length]) if snapshot else 0

    def audit(self) -> None:
        super().audit()
        assert all(slot.length <= len(self.tokens(i)) for i, slot in self._slots.items())

    def _compute(self, chunks: Sequence[Chunk]) -> StepResult:
        for chunk in chunks:
            self._catch_up(chunk.seq_id)
        for chunk in chunks:
            slot = self._slots[chunk.seq_id]
            # `reuse` could do nothing with one between two pages.
            is_useful = not chunk.remember or chunk.start % PAGE_TOKENS == 0
            if chunk.start >= next_interval(slot.saved) and is_useful:
                self._save(chunk.seq_id, self.tokens(chunk.seq_id))
            slot.length = 0
        result = super()._compute(chunks)
        for chunk in chunks:
            if chunk.snapshot:
                self._save(chunk.seq_id, [*self.tokens(chunk.seq_id), *chunk.tokens])
        return result

    def _read_states(self, seq_id: int) -> list[np.ndarray]:
        self._catch_up(seq_id)
        length = len(self.tokens(seq_id))
        return self._executor.read_state(seq_id, length) if length else []

    def _write_states(self, seq_id: int, layers: list[np.ndarray]) -> None:
        slot, tokens = self._slots[seq_id], self.tokens(seq_id)
        slot.origin = next(self._origins)
        self._executor.write_state(seq_id, len(tokens), layers)
        self._save(seq_id, tokens)
        slot.length = len(tokens)

    def _catch_up(self, seq_id: int) -> None:
        slot, tokens = self._slots[seq_id], self.tokens(seq_id)
        if slot.length == len(tokens):
            return
        snapshot = self._snapshots.find(slot.origin, tokens)
        if snapshot and snapshot.length > slot.length:
            slot.length = 0
            self._executor.write_state(seq_id, snapshot.length, snapshot.layers)
            slot.saved = slot.length = snapshot.length
        # This writes to pages again what they already hold, so it may do so to shared ones.
        starts = range(slot.length, len(tokens), self._step_tokens)
        for start in starts:
            chunk = Chunk(seq_id, start, tokens[start : start + starts.step], ())
            slot.length = 0
            super()._compute([chunk])
            slot.length = start + len(chunk.tokens)
        if starts.stop - starts.start >= PAGE_TOKENS:  # who came back here once may again
            self._save(seq_id, tokens)

    def _save(self, seq_id: int, tokens: Sequence[int]) -> None:
        """Take a snapshot of the slot, whose states are those after `tokens`."""
        slot, length = self._slots[seq_id], len(tokens)
        nbytes = layout.state_bytes(self._network, self._limits.kv_type, length)
        if self._snapshots.wants(slot.origin, tokens, nbytes):
            self._snapshots.keep(slot.origin, tokens, self._executor.read_state(seq_id, length))
        slot.saved = length
