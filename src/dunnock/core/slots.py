"""The memory of layers whose state has a bounded size: rings and recurrences."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, Executor, Step
from dunnock.core.layout import Layout
from dunnock.core.prefixes import History
from dunnock.core.sequences import Chunk
from dunnock.core.snapshots import Snapshot, Snapshots, next_interval
from dunnock.core.spans import chunk_stop


@dataclass(slots=True)
class _Slot:
    length: int = 0  # the executor's states are those after this many of the sequence's tokens
    checkpoint: int = 0  # the executor can go on from any length between this and `length`
    saved: int = 0  # the length at the sequence's latest snapshot
    before_drafts: Snapshot | None = None  # a copy, where the executor keeps no checkpoint itself


class Slots:
    """Implements `Memory`. Each sequence has the executor's slot of its own number.

    A slot may lag behind its sequence, after a truncation, a cache hit or a failed step. It catches
    up when it is next needed, by replaying its ids in the steps that `step_of` builds.
    """

    def __init__(
        self,
        executor: Executor,
        layout: Layout,
        step_of: Callable[[Sequence[Chunk]], Step],
        step_tokens: int,
    ) -> None:
        self.snapshots = Snapshots()
        self._executor, self._layout = executor, layout
        self._step_of, self._step_tokens = step_of, step_tokens
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)

    def find(self, keys: Iterable[bytes]) -> list[bytes]:
        found = list(keys)
        while found and not self.snapshots.has(found[-1]):
            found.pop()
        return found

    def resume(self, seq_id: int, history: History) -> None:
        self.snapshots.find(history)  # this marks it as used, and `prepare` will load it

    def saved(self, seq_id: int) -> int:
        """The length at the latest snapshot that the sequence has taken or started from."""
        return self._slots[seq_id].saved

    def prepare(self, chunk: Chunk, history: History) -> None:
        slot = self._catch_up(chunk.seq_id, history)
        # The prefix cache can use only a snapshot that ends with a page.
        is_useful = not chunk.remember or slot.checkpoint % PAGE_TOKENS == 0
        # A prompt that ends soon after an image may have had no place for a snapshot past it.
        follows_block = any(
            span.crop.is_block and slot.saved < span.stop <= slot.checkpoint
            for span in chunk.spans[-1:]
        )
        if (follows_block or slot.checkpoint >= next_interval(slot.saved)) and is_useful:
            self._save(chunk.seq_id, history)
        if not chunk.drafts or self._executor.rolls_back:
            slot.before_drafts = None
        elif chunk.start and chunk.drafts <= len(chunk.tokens):
            layers = self._executor.read_state(chunk.seq_id, chunk.start)
            slot.before_drafts = Snapshot(chunk.start, layers, [])
        slot.length = 0  # if the step fails, the states are lost

    def commit(self, chunk: Chunk, history: History) -> None:
        slot = self._slots[chunk.seq_id]
        slot.length = len(history.tokens)
        drafts = chunk.drafts if self._executor.rolls_back else 0
        slot.checkpoint = max(slot.checkpoint, slot.length - drafts)
        if chunk.snapshot:
            self._save(chunk.seq_id, history)

    def roll_back(self, seq_id: int, length: int) -> None:
        slot = self._slots[seq_id]
        slot.length, slot.saved = min(slot.length, length), min(slot.saved, length)
        if slot.length < slot.checkpoint:
            slot.length = slot.checkpoint = 0
        if slot.before_drafts and slot.before_drafts.length > length:
            slot.before_drafts = None

    def fork(self, source: int, target: int) -> None:
        original = self._slots[source]
        if length := original.checkpoint:
            self._executor.write_state(target, length, self._executor.read_state(source, length))
        self._slots[target] = replace(original, length=length)

    def read(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        self.roll_back(seq_id, self._slots[seq_id].checkpoint)  # states are read only there
        length = self._catch_up(seq_id, history).length
        for layer, stored in zip(layers, self._executor.read_state(seq_id, length), strict=True):
            layer[:] = stored

    def write(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        self._load(seq_id, Snapshot(len(history.tokens), layers, []))
        self._save(seq_id, history)

    def audit(self, histories: dict[int, History]) -> None:
        for seq_id, slot in self._slots.items():
            held = len(histories[seq_id].tokens) if seq_id in histories else 0
            assert slot.checkpoint <= slot.length <= held

    def _catch_up(self, seq_id: int, history: History) -> _Slot:
        slot, tokens = self._slots[seq_id], history.tokens
        if slot.length == len(tokens):
            return slot
        snapshot = slot.before_drafts or self.snapshots.find(history)
        if snapshot and snapshot.length > slot.length:
            self._load(seq_id, snapshot)
        # A replay writes the values that the pages already hold, so shared pages are safe.
        first = slot.length
        while (start := slot.length) < len(tokens):
            stop = chunk_stop(history.spans, start, start + self._step_tokens)
            chunk = Chunk(
                seq_id, start, tokens[start:stop], (), spans=history.spans, adapter=history.adapter
            )
            slot.length = slot.checkpoint = 0
            self._executor.forward(self._step_of([chunk]))
            slot.length = slot.checkpoint = start + len(chunk.tokens)
        if len(tokens) - first >= PAGE_TOKENS:  # spare the next truncation this replay
            self._save(seq_id, history)
        return slot

    def _load(self, seq_id: int, snapshot: Snapshot) -> None:
        slot = self._slots[seq_id]
        slot.length = slot.checkpoint = 0
        self._executor.write_state(seq_id, snapshot.length, snapshot.layers)
        slot.length = slot.checkpoint = snapshot.length
        if snapshot is not slot.before_drafts:
            slot.saved = snapshot.length

    def _save(self, seq_id: int, history: History) -> None:
        """Take a snapshot at the slot's checkpoint."""
        slot = self._slots[seq_id]
        slot.saved = length = slot.checkpoint
        if self.snapshots.wants(history, length, self._layout.snapshot_bytes(length)):
            self.snapshots.keep(history, length, self._executor.read_state(seq_id, length))
