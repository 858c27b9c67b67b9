"""A decoder's sequences, in one KV cache of llama.cpp's that they all share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice

from dunnock.backends.llamacpp.native import NativeContext, Settings, Weights
from dunnock.core.sequences import VERSION, Chunk, Rows
from dunnock.core.steps import Bounds, check_chunks, check_room
from dunnock.errors import InvalidRequest

# Finished sequences that `reuse` can still find. Few, since llama.cpp's attention spans every
# cell in use, whoever holds it.
_REMEMBERED = 4
MOST_SEQUENCES = 256 - _REMEMBERED  # LLAMA_MAX_SEQ
_REUSE_UNIT = 16


@dataclass(slots=True)
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)  # a number for each token, equal where shared
    is_held: bool = False  # whether llama.cpp holds exactly `tokens`
    remembered: bool = False


class DecoderSequences:
    """Implements `Sequences`.

    The ids are the truth. Where llama.cpp cannot follow, as when a recurrent state is truncated
    or a dump is restored, a sequence is computed afresh when it is next extended. Its own state
    format would not do for dumps: it changes between releases, and a bad one aborts.
    """

    version = VERSION
    needs_snapshots = False

    def __init__(self, weights: Weights, bounds: Bounds, threads: int, is_recurrent: bool) -> None:
        self._bounds, self._is_recurrent = bounds, is_recurrent
        limits = self._limits = bounds.limits
        self.reuse_unit = 0 if is_recurrent else _REUSE_UNIT
        self._spare_ids = range(limits.n_seq_max, limits.n_seq_max + _REMEMBERED)
        self._live: dict[int, _Sequence] = {}
        self._finished: dict[int, _Sequence] = {}  # by spare id, oldest first
        self._new_cells = count()
        self._cells = min(limits.n_ctx, limits.n_seq_max * bounds.max_length)
        settings = Settings(
            cells=self._cells,
            tokens=min(limits.n_batch, self._cells),
            sequences=self._spare_ids.stop if self.reuse_unit else limits.n_seq_max,
            kv_type=limits.kv_type,
            threads=threads,
        )
        self.executor = NativeContext(weights, settings)

    def forward(self, chunks: Sequence[Chunk]) -> list[Rows]:
        added = check_chunks(chunks, self._bounds, self.tokens, self.used())
        while self._finished and self.used() + self.cached() + added > self._cells:
            self._forget(next(iter(self._finished)))
        sequences = [self._live.setdefault(chunk.seq_id, _Sequence()) for chunk in chunks]
        for chunk, sequence in zip(chunks, sequences, strict=True):
            self._catch_up(chunk.seq_id, sequence)
        try:
            rows = self.executor.forward(chunks)
        except BaseException:
            for chunk, sequence in zip(chunks, sequences, strict=True):
                self._cut(chunk.seq_id, sequence, chunk.start)
            raise
        for chunk, sequence in zip(chunks, sequences, strict=True):
            sequence.tokens += chunk.tokens
            sequence.cells += islice(self._new_cells, len(chunk.tokens))
            sequence.remembered = chunk.remember
        return list(map(Rows, rows))

    def tokens(self, seq_id: int) -> Sequence[int]:
        return self._live[seq_id].tokens if seq_id in self._live else ()

    def used(self) -> int:
        return _distinct([each.cells for each in self._live.values()])

    def cached(self) -> int:
        everyone = (*self._live.values(), *self._finished.values())
        return _distinct([each.cells for each in everyone]) - self.used() if self._finished else 0

    def truncate(self, seq_id: int, length: int) -> None:
        sequence = self._live.get(seq_id)
        if sequence is None or (length and length >= len(sequence.tokens)):
            return
        if length:
            self._cut(seq_id, sequence, length)
            return
        del self._live[seq_id]
        if sequence.remembered and sequence.is_held and 0 < self.reuse_unit <= len(sequence.tokens):
            self._remember(seq_id, sequence)
        self.executor.clear(seq_id)

    def fork(self, source: int, target: int) -> None:
        self.truncate(target, 0)
        if original := self._live.get(source):
            self._copy(source, original, target)

    def reuse(self, seq_id: int, tokens: Sequence[int], spans: Sequence[object] = ()) -> int:
        known = {i: each for i, each in (self._live | self._finished).items() if each.is_held}
        wanted, unit = list(tokens), self.reuse_unit
        found = [(_common(s.tokens, wanted), i) for i, s in known.items() if s.remembered and unit]
        length, source = max(found, default=(0, 0))
        if length < max(unit, 1):
            return 0
        length -= length % unit
        copy = self._copy(source, known[source], seq_id)
        self._cut(seq_id, copy, length)
        if not copy.is_held:  # a sliding window has moved on
            del self._live[seq_id]
        return length * copy.is_held

    def dump(self, seq_id: int) -> bytes:
        return b""

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        if len(state):
            raise InvalidRequest("the dump holds keys and values, and this backend's hold only ids")
        others = [each.cells for other, each in self._live.items() if other != seq_id]
        check_room(len(tokens), _distinct(others), self._limits)
        self.truncate(seq_id, 0)
        self._live[seq_id] = _Sequence(tokens, list(islice(self._new_cells, len(tokens))))

    def audit(self) -> None:
        """Assert that llama.cpp holds what is recorded here."""
        known = self._live | self._finished
        for seq_id in range(self._spare_ids.stop if self.reuse_unit else self._spare_ids.start):
            sequence = known.get(seq_id, _Sequence())
            assert len(sequence.cells) == len(sequence.tokens)
            assert self.executor.length(seq_id) == len(sequence.tokens) * sequence.is_held
        assert self.used() == len({cell for each in self._live.values() for cell in each.cells})

    def _cut(self, seq_id: int, sequence: _Sequence, length: int) -> None:
        del sequence.tokens[length:], sequence.cells[length:]
        can_cut = sequence.is_held and length > 0 and not self._is_recurrent
        sequence.is_held = can_cut and self.executor.cut(seq_id, length)
        if not sequence.is_held:
            self.executor.clear(seq_id)
            sequence.cells = list(islice(self._new_cells, length))  # it will share none

    def _copy(self, source: int, original: _Sequence, target: int) -> _Sequence:
        cells = original.cells if original.is_held else islice(self._new_cells, len(original.cells))
        if original.is_held:
            self.executor.copy(source, target)
        self._live[target] = replace(original, tokens=list(original.tokens), cells=list(cells))
        return self._live[target]

    def _catch_up(self, seq_id: int, sequence: _Sequence) -> None:
        if sequence.is_held:
            return
        self.executor.clear(seq_id)
        starts = range(0, len(sequence.tokens), self._limits.n_batch)
        try:
            for start in starts:
                piece = sequence.tokens[start : start + starts.step]
                self.executor.forward([Chunk(seq_id, start, piece, ())])
        except BaseException:
            self.executor.clear(seq_id)
            raise
        sequence.is_held = True

    def _remember(self, seq_id: int, sequence: _Sequence) -> None:
        for spare, earlier in list(self._finished.items()):
            shared = _common(earlier.tokens, sequence.tokens)
            if shared == len(sequence.tokens):
                return
            if shared == len(earlier.tokens):  # as a conversation's last turn is
                self._forget(spare)
        if len(self._finished) == _REMEMBERED:
            self._forget(next(iter(self._finished)))
        spare = next(i for i in self._spare_ids if i not in self._finished)
        self.executor.copy(seq_id, spare)
        self._finished[spare] = sequence

    def _forget(self, spare: int) -> None:
        del self._finished[spare]
        self.executor.clear(spare)


def _common(first: list[int], second: list[int]) -> int:
    """The length of the prefix that two lists share."""
    low, high = 0, min(len(first), len(second))
    if not high or first[0] != second[0]:
        return 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _distinct(lists: list[list[int]]) -> int:
    """The number of cells. Sequences share only prefixes, which sorting puts side by side."""
    ordered = sorted(lists)
    return sum(map(len, ordered)) - sum(map(_common, ordered, ordered[1:]))
