"""The arrays through which a plan sees each step. Their addresses never change."""

from itertools import pairwise

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.kernels.attention import SPAN, TASK_TOKENS, Merge, Task
from dunnock.core.executor import PAGE_TOKENS, Capacity, Ints, Step
from dunnock.models.network import Network
from dunnock.models.ops import Rope

SLOTS = 512  # for partials, so also the most spans that get a task of their own
_FEW_SEQUENCES = 8  # with more, there are enough items for all threads without splitting
_ROPE_BLOCK = 256  # positions


def _ints(count: int) -> Ints:
    return machine.allocate(4 * count).view(np.int32)


class StepInputs:
    def __init__(self, network: Network, capacity: Capacity) -> None:
        tokens, sequences = capacity.tokens, min(capacity.sequences, capacity.tokens)
        self._keeps_pages = bool(network.caches)
        # A network that keeps nothing still attends through pages, of one layer, for one step.
        self.passing_pages = tokens // PAGE_TOKENS + sequences
        longest = -(-network.max_length // PAGE_TOKENS)

        counts = np.zeros((5, 1), np.int32)
        self._counts = counts[:, 0]
        self.token_count, self.output_count, self.logit_count = counts[:3]
        self.task_count, self.merge_count = counts[3:]
        self.tokens, self.positions, self.token_types = (_ints(tokens) for _ in range(3))
        self.outputs, self.token_pages = _ints(tokens), _ints(tokens)
        self.table = _ints(sequences * longest + 1)
        self.tasks = _ints((tokens + SLOTS) * len(Task._fields))
        self.merges = _ints(sequences * len(Merge._fields))

        self._turned_positions = 0
        rows = network.max_length + _ROPE_BLOCK
        self.rope_tables = {
            rope: _ints(rows * 2 * len(rope.frequencies)).view(np.float32).reshape(rows, 2, -1)
            for rope in network.parts(Rope)
        }

    def fill(self, step: Step) -> None:
        count = len(step.tokens)
        self.tokens[:count] = step.tokens
        self.positions[:count] = step.positions
        self.token_types[:count] = step.token_types
        self.outputs[: len(step.outputs)] = step.outputs

        offsets, positions = step.offsets.tolist(), step.positions.tolist()
        tasks: list[int] = []
        merges: list[int] = []
        table = slot = 0
        for sequence, (start, stop) in enumerate(pairwise(offsets)):
            if start == stop:
                continue
            length = positions[stop - 1] + 1
            page_count, spans = -(-length // PAGE_TOKENS), -(-length // SPAN)
            pages = self.table[table : table + page_count]
            if self._keeps_pages:
                pages[:] = step.pages[sequence, :page_count]
            else:
                pages[:] = range(table, table + page_count)
            self.token_pages[start:stop] = pages[step.positions[start:stop] // PAGE_TOKENS]
            self._extend_rope(length)

            alone = stop - start == 1 and len(offsets) <= _FEW_SEQUENCES
            if alone and 1 < spans <= SLOTS - slot:
                merges += Merge(start, slot, slot + spans)
                for span in range(spans):
                    tasks += Task(start, 1, length - 1, length, table, span, span + 1, slot + span)
                slot += spans
            else:
                for row in range(start, stop, TASK_TOKENS):
                    tokens = min(TASK_TOKENS, stop - row)
                    tasks += Task(row, tokens, positions[row], length, table, 0, spans, -1)
            table += page_count

        self.tasks[: len(tasks)] = tasks
        self.merges[: len(merges)] = merges
        task_count, merge_count = len(tasks) // len(Task._fields), len(merges) // len(Merge._fields)
        self._counts[:] = count, len(step.outputs), step.logits, task_count, merge_count

    def _extend_rope(self, length: int) -> None:
        """Always in the same blocks, so that a position's values do not depend on history."""
        while (start := self._turned_positions) < length:
            block = np.arange(start, start + _ROPE_BLOCK)
            for rope, table in self.rope_tables.items():
                table[start : start + _ROPE_BLOCK] = rope.table(block)
            self._turned_positions += _ROPE_BLOCK
