"""The arrays through which a plan sees each step. Their addresses never change."""

from itertools import pairwise

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.attention_tasks import AttentionTasks, Records, Run
from dunnock.backends.cpu.kernels.recurrent import Segment
from dunnock.backends.cpu.memory import CpuMemory, PageStore
from dunnock.backends.cpu.plan import LateAddress
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity, Ints, Step
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Rope

_ROPE_BLOCK = 256  # positions


def _ints(count: int) -> Ints:
    return machine.allocate(4 * count).view(np.int32)


class Queries:
    """Some rows of a step, and their attention's tasks for each set of pages."""

    def __init__(self, most: int, tables: dict[PageStore, tuple[Ints, Ints]]) -> None:
        self.count, self.positions = _ints(1), _ints(most)
        self.rope_rows, self.horizons = _ints(most), _ints(most)  # only for layers that read them
        self.attention = {pages: AttentionTasks(most, x) for pages, (x, _) in tables.items()}

    def fill(self, positions: Ints, runs: list[Run]) -> None:
        self.count[0], self.positions[: len(positions)] = len(positions), positions
        for tasks in self.attention.values():
            tasks.fill(runs)


class StepInputs:
    def __init__(self, network: Network, capacity: Capacity, memory: CpuMemory) -> None:
        tokens, sequences = capacity.tokens, min(capacity.sequences, capacity.tokens)
        self._paged, self._checkpoints = memory.paged, memory.checkpoints
        self.tokens, self.token_types, self.logit_count = _ints(tokens), _ints(tokens), _ints(1)
        self.outputs, self.ranks, self._network = _ints(tokens), _ints(tokens), network
        self.segments = Records(sequences, Segment._fields)
        self.embeddings_shape, self.embedded = _ints(2), _ints(tokens)
        self.embeddings_address = LateAddress()
        self._looks_ahead = any(heads.looks_ahead for heads in network.parts(Heads))

        # For each set of pages: all sequences' pages, end to end; and each token's page.
        entries = sequences * ceil_div(network.max_length, PAGE_TOKENS) + 1
        sets = dict.fromkeys(pages for pages, _ in memory.attention.values())
        self.tables = {pages: (_ints(entries), _ints(tokens)) for pages in sets}
        self.every, self.wanted = Queries(tokens, self.tables), Queries(tokens, self.tables)
        self.positions = self.every.positions

        # A table has a row for each position, and then one for each token of a step with M-RoPE.
        self._rope_positions, self._step_rows = 0, network.max_length + _ROPE_BLOCK
        self._axial = [rope for rope in network.parts(Rope) if rope.axes is not None]
        rows = self._step_rows + tokens
        self.rope_tables = {
            rope: _ints(rows * 2 * len(rope.frequencies)).view(np.float32).reshape(rows, 2, -1)
            for rope in network.parts(Rope)
        }

    def fill(self, step: Step) -> None:
        count, self.logit_count[0] = len(step.tokens), step.logits
        self.tokens[:count] = step.tokens
        self.token_types[:count] = step.token_types
        if self._network.padding is not None:
            self.ranks[:count] = self._network.ranks(step.tokens, step.offsets)
        self.outputs[: len(step.outputs)] = step.outputs

        positions, rows = step.positions.tolist(), pairwise(step.offsets.tolist())
        runs = [
            self._segment(step, start, stop - start, positions[start], slot)
            for (start, stop), slot in zip(rows, step.slots.tolist(), strict=True)
        ]
        wholes: list[Run] = []
        table = 0
        for sequence, run in enumerate(runs):
            length = run.position + run.tokens
            entries = range(table, table + ceil_div(length, PAGE_TOKENS))
            self._fill_pages(step, sequence, run, entries)
            self._extend_rope(length)
            wholes.append(Run(run.row, run.tokens, run.position, length, table))
            table = entries.stop
        self.segments.fill(runs)
        self.every.fill(step.positions, wholes)
        self.wanted.fill(step.positions[step.outputs], _wanted(step, wholes))
        self._fill_for_images(step)

    def _fill_for_images(self, step: Step) -> None:
        count, wanted = len(step.tokens), len(step.outputs)
        self.embeddings_shape[0] = 0
        if step.embeddings is not None and step.embedded is not None:
            self.embeddings_shape[:] = step.embeddings.shape
            self.embedded[: len(step.embeddings)] = step.embedded
        if self._looks_ahead:
            horizons = step.positions if step.horizons is None else step.horizons
            self.every.horizons[:count] = horizons
            self.wanted.horizons[:wanted] = horizons[step.outputs]
        if self._axial:
            rows = step.positions if step.rope_positions is None else self._gather_rope(step)
            self.every.rope_rows[:count], self.wanted.rope_rows[:wanted] = rows, rows[step.outputs]

    def _gather_rope(self, step: Step) -> Ints:
        """Give each token a row whose pairs come from the rows of its three positions."""
        assert step.rope_positions is not None
        rows = np.arange(self._step_rows, self._step_rows + len(step.tokens), dtype=np.int32)
        for rope in self._axial:
            table, positions = self.rope_tables[rope], step.rope_positions[:, rope.axes]
            table[rows] = np.take_along_axis(table, positions[:, None], axis=0)
        return rows

    def _segment(self, step: Step, row: int, count: int, position: int, slot: int) -> Segment[int]:
        before = self._checkpoints[slot] if position else 0
        after = self._checkpoints[slot] = max(before, position + count - step.drafts.get(slot, 0))
        return Segment(row, count, position, slot, before, after)

    def _fill_pages(self, step: Step, sequence: int, run: Segment[int], entries: range) -> None:
        rows = slice(run.row, run.row + run.tokens)
        for pages, (table, token_pages) in self.tables.items():
            own = table[entries.start : entries.stop]
            if pages is self._paged:
                own[:] = step.pages[sequence, : len(own)]
            elif pages.ring:
                own[:] = run.slot * pages.ring + np.arange(len(own)) % pages.ring
            else:
                own[:] = entries
            pages.prepare(own)
            token_pages[rows] = own[step.positions[rows] // PAGE_TOKENS]

    def _extend_rope(self, length: int) -> None:
        """Always in the same blocks, so that a position's values do not depend on history."""
        while (start := self._rope_positions) < length:
            block = np.arange(start, start + _ROPE_BLOCK)
            for rope, table in self.rope_tables.items():
                table[start : start + _ROPE_BLOCK] = rope.table(block)
            self._rope_positions += _ROPE_BLOCK


def _wanted(step: Step, wholes: list[Run]) -> list[Run]:
    """The stretches of `step.outputs` that are adjacent rows of one sequence."""
    rows, runs, first = step.outputs.tolist(), [], 0
    sequences = step.offsets[1:].searchsorted(step.outputs, "right").tolist()
    for stop, (row, sequence) in enumerate(zip(rows, sequences, strict=True), 1):
        if stop == len(rows) or (rows[stop], sequences[stop]) != (row + 1, sequence):
            whole = wholes[sequence]
            position = whole.position + rows[first] - whole.row
            runs.append(Run(first, stop - first, position, whole.length, whole.table))
            first = stop
    return runs
