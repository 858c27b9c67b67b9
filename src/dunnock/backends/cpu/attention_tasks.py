"""A step's attention, cut into the tasks that the kernels of `kernels.attention` take."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.kernels.attention import TASK_TOKENS, AttentionTask, Member, SpanMerge
from dunnock.backends.cpu.kernels.cache import SPAN
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Ints

SPARE_PARTIALS = 2048  # so also the most spans that are split from their token's other spans
_FEW_SEQUENCES = 8  # with more, there are enough items for all threads without splitting
_SPAN_PAGES = SPAN // PAGE_TOKENS


class Records:
    """A list of named tuples, as kernels read one."""

    def __init__(self, most: int, fields: tuple[str, ...]) -> None:
        self.count = machine.allocate(4).view(np.int32)
        self.values = machine.allocate(4 * most * len(fields)).view(np.int32)

    def fill(self, records: Sequence[tuple[int, ...]], start: int = 0) -> None:
        """`start` counts numbers, not records."""
        values = list(chain.from_iterable(records))
        self.count[0], self.values[start : start + len(values)] = len(records), values


class Run(NamedTuple):
    """Adjacent rows of one sequence."""

    row: int
    tokens: int
    position: int  # of the first
    length: int  # of the sequence
    table: int  # where its pages start in the page table


class AttentionTasks:
    """The first `most` members are the step's rows, in order. Those of split spans follow."""

    def __init__(self, most: int, table: Ints) -> None:
        self.tasks = Records(most + SPARE_PARTIALS, AttentionTask._fields)
        self.members = Records(most + SPARE_PARTIALS, Member._fields)
        self.merges = Records(most, SpanMerge._fields)
        self.members.fill([Member(row, -1) for row in range(most)])
        self._most, self._table = most, table

    def fill(self, runs: list[Run]) -> None:
        tasks: list[AttentionTask[int]] = []
        merges: list[SpanMerge[int]] = []
        # By span and pages: the tokens that read them, each with the place of its partial.
        readers: dict[tuple[int, bytes], list[tuple[Run, int]]] = defaultdict(list)
        spare, split = 0, self._worth_splitting(runs)
        for run in runs:
            spans = ceil_div(run.length, SPAN)
            if run in split and spans <= SPARE_PARTIALS - spare:
                merges.append(SpanMerge(run.row, spare, spare + spans))
                for span in range(spans):
                    readers[span, self._pages(run, span)].append((run, spare + span))
                spare += spans
                continue
            for done in range(0, run.tokens, TASK_TOKENS):
                tokens = min(TASK_TOKENS, run.tokens - done)
                tasks.append(AttentionTask(run.row + done, tokens, run.length, run.table, 0, spans))
        members: list[Member[int]] = []
        for (span, _), sharing in readers.items():
            sharing.sort(key=lambda reader: reader[0].position)
            for done in range(0, len(sharing), TASK_TOKENS):
                own, first = sharing[done : done + TASK_TOKENS], self._most + len(members)
                last = own[-1][0]
                tasks.append(
                    AttentionTask(first, len(own), last.length, last.table, span, span + 1)
                )
                members += (Member(run.row, partial) for run, partial in own)
        self.tasks.fill(tasks)
        self.merges.fill(merges)
        self.members.fill(members, self._most * len(Member._fields))

    def _worth_splitting(self, runs: list[Run]) -> set[Run]:
        """Single tokens with several spans, if threads would lack work or they share a prefix."""
        long = [run for run in runs if run.tokens == 1 and run.position >= SPAN]
        if len(runs) <= _FEW_SEQUENCES:
            return set(long)
        prefixes = defaultdict(list)
        for run in long:
            prefixes[self._pages(run, 0)].append(run)
        return {run for sharing in prefixes.values() if len(sharing) > 1 for run in sharing}

    def _pages(self, run: Run, span: int) -> bytes:
        stop = min((span + 1) * _SPAN_PAGES, ceil_div(run.length, PAGE_TOKENS))
        return self._table[run.table + span * _SPAN_PAGES : run.table + stop].tobytes()
