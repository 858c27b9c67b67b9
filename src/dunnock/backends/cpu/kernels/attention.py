"""Attention over the paged cache.

Positions are cut into spans at multiples of `SPAN`. A query's result over one span is a partial:
its weighted values, its largest score, and the sum of its softmax weights. Partials are
computed independently and merged in order of position, as in split-K flash decoding. So the bits
are the same whether one item walks all spans or each span is an item of its own, which sequences
that share its pages can then share too.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.structs import Strided, Struct
from dunnock.backends.cpu.jit.trace import (
    F32,
    I32,
    Address,
    In,
    Number,
    Out,
    Value,
    Variable,
    constant,
    loop,
    select,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.cache import SPAN, HeadCache, SpanPages, lanes_within
from dunnock.backends.cpu.kernels.math import (
    exp,
    exp_unclamped,
    lane_sum,
    maximum,
    minimum,
    reduce_lanes,
    soft_cap,
)
from dunnock.core.executor import PAGE_TOKENS

TASK_TOKENS = 24
_MASKED = -1e30
_PAGE = F32 * PAGE_TOKENS


class AttentionTask(NamedTuple, Generic[Number]):
    """Some tokens that read the same pages, over some spans. Stored as int32."""

    first: Number  # of its members, which are in order of position
    tokens: Number
    length: Number  # of the longest of their sequences
    table: Number  # where that sequence's pages start in the page table
    first_span: Number
    stop_span: Number


class Member(NamedTuple, Generic[Number]):
    """One token of a task. Stored as int32."""

    row: Number  # in the step
    partial: Number  # where its partials go to be merged later; -1 to finish here


class SpanMerge(NamedTuple, Generic[Number]):
    """A token whose spans were tasks of their own. Stored as int32."""

    row: Number
    first: Number  # of their partials
    stop: Number


@dataclass(frozen=True)
class Partials:
    """The layout of a partial in memory, and the online softmax on it."""

    cache: HeadCache

    @property
    def isa(self) -> Isa:
        return self.cache.isa

    @property
    def size(self) -> int:
        return self.cache.size

    @property
    def struct(self) -> Struct:
        return Struct(values=(F32, self.size), max=(F32, 1), sum=(F32, 1))

    @property
    def nbytes(self) -> int:
        return 4 * self.size + CACHE_LINE  # padded, so that vectors stay aligned

    def clear(self, partial: Address) -> None:
        self.struct.store(partial, "values", constant(F32 * self.size, 0))
        self.struct.store(partial, "max", constant(F32, _MASKED))
        self.struct.store(partial, "sum", constant(F32, 0))

    def merge(self, into: Address, partial: Address) -> None:
        isa, struct = self.isa, self.struct
        old, new = struct.load(into, "max"), struct.load(partial, "max")
        largest = maximum(old, new)
        keep, take = exp_unclamped(isa, old - largest), exp_unclamped(isa, new - largest)
        sum = isa.fma(struct.load(into, "sum"), keep, struct.load(partial, "sum") * take)
        struct.store(into, "max", largest)
        struct.store(into, "sum", sum)
        vector = F32 * math.gcd(self.size, 32)
        for i in range(self.size // vector.lanes):
            into.store(isa.fma(into.load(vector, i), keep, partial.load(vector, i) * take), i)

    def finish(self, partial: Address, sinks: Address, head: Value, out: Address) -> None:
        """Write one head of the row at `out`."""
        sum = Variable(self.struct.load(partial, "sum"))
        with when(sinks.is_set):
            sum.value += exp(self.isa, sinks.load(F32, head) - self.struct.load(partial, "max"))
        out.store(self.cache.rotate(partial.load(F32 * self.size)) * (1.0 / sum.value), head)


@dataclass(frozen=True)
class Attend:
    """An item is one task for one KV head. Its rows are [tokens][query heads of the group]."""

    cache: HeadCache
    group: int
    biased: bool
    score_cap: float | None = None
    looks_ahead: bool = False

    @property
    def isa(self) -> Isa:
        return self.cache.isa

    @property
    def partials(self) -> Partials:
        return Partials(self.cache)

    @property
    def scratch_size(self) -> int:
        cache, rows = self.cache, TASK_TOKENS * self.group
        tile = cache.scratch_size + cache.tile_rows * (4 * SPAN + self.partials.nbytes)
        return tile + rows * (self.partials.nbytes + cache.query_size)

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many the step has
        task_count: In,
        tasks: In,
        members: In,
        positions: In,  # int32 [tokens]
        table: In,  # int32 pages, with one to spare at the end
        rotated: In,  # the queries, as `StoreHeads` leaves them
        kv_heads: Value,
        cache: In,
        page_stride: Value,
        behind: Value,  # a token sees this many positions before its own,
        ahead: Value,  # and this many after
        horizons: In,  # int32 [tokens]: if it `looks_ahead`, the last position that each sees
        bias: In,  # float32 [heads][2 * (reach + PAGE_TOKENS) + 1], by distance
        reach: Value,
        sinks: In,  # float32 [heads]; may be null
        split_partials: Out,  # [partials][heads], to be merged later
        out: Out,
        out_stride: Value,
    ) -> None:
        layout, group, partials = self.cache, self.group, self.partials
        head, index = item // task_count.load_int(), item % task_count.load_int()
        task, tallest = tasks.load_record(AttentionTask[Value], index), layout.tile_rows
        scores = Strided(scratch + layout.scratch_size, 4 * SPAN)
        fresh = Strided(scores.row(tallest), partials.nbytes)
        merged = Strided(fresh.row(tallest), partials.nbytes)
        queries = Strided(merged.row(TASK_TOKENS * group), layout.query_size)
        rows, query = task.tokens * group, I32 * (layout.query_size // 4)

        def member(row: Value) -> Member[Value]:
            return members.load_record(Member[Value], task.first + row // group)

        def position(row: Value) -> Value:
            return positions.load_int(member(row).row)

        def visible(first_row: Value, last_row: Value, span: Value) -> tuple[Value, Value]:
            begin = maximum(position(first_row) - behind, span * SPAN)
            last = position(last_row) + ahead
            if self.looks_ahead:
                last = horizons.load_int(member(last_row).row)
            return begin, minimum(minimum(last + 1, task.length), (span + 1) * SPAN)

        def page_at(start: Value) -> Address:
            page = table.load_int(task.table + start // PAGE_TOKENS)
            return cache + page * page_stride + head * layout.nbytes

        def page_ahead(start: Value) -> Address:
            last = page_at(start % SPAN) + layout.nbytes  # of the next head
            following = page_at(minimum(start + SPAN, task.length))
            return Address.of(select(start + SPAN < task.length, following, last))

        def add_bias(row: Value, start: Value, scores: Address) -> None:
            middle = reach + PAGE_TOKENS
            distance = minimum(maximum(start - position(row), 0 - middle), reach)
            at = (head * group + row % group) * (2 * middle + 1) + middle + distance
            scores.store(scores.load(_PAGE) + (bias + 4 * at).load(_PAGE))

        for row in loop(0, rows):
            partials.clear(merged.row(row))
            source = (head * tokens.load_int() + member(row).row) * group + row % group
            queries.row(row).store(rotated.load(query, source))
        heights = sorted({tallest, group % tallest or 1, 2, 1}, reverse=True)
        for span in loop(task.first_span, task.stop_span):
            for top, height in tiles(rows, heights):
                pages = SpanPages(*visible(top, top + (height - 1), span), page_at, page_ahead)
                later, computed = span > task.first_span, (pages.first, pages.end)
                start_of_results = Address.of(select(later, fresh.start, merged.row(top)))
                results = Strided(start_of_results, partials.nbytes)
                with when(pages.begin < pages.end):
                    layout.score(Strided(queries.row(top), queries.stride), height, pages, scores)
                    # Two loops over the rows let the CPU overlap the work of several.
                    for r in loop(0, height):
                        line = scores.row(r)
                        if cap := self.score_cap:
                            for start in pages.starts():
                                place = line + 4 * (start % SPAN)
                                place.store(soft_cap(self.isa, place.load(_PAGE), cap))
                        for start in pages.starts() if self.biased else ():
                            add_bias(top + r, start, line + 4 * (start % SPAN))
                        largest = _mask_and_max(line, computed, visible(top + r, top + r, span))
                        partials.struct.store(results.row(r), "max", largest)
                    for r in loop(0, height):
                        self._softmax(scores.row(r), computed, results.row(r))
                    layout.mix(scores, height, pages, results, scratch)
                    with when(later):
                        for r in loop(0, height):
                            partials.merge(merged.row(top + r), fresh.row(r))

        for row in loop(0, rows):
            own, query_head = member(row), head * group + row % group
            with when(own.partial < 0):
                partials.finish(merged.row(row), sinks, query_head, out + own.row * out_stride)
            with when(own.partial >= 0):
                to = (
                    split_partials + (own.partial * kv_heads * group + query_head) * partials.nbytes
                )
                to.store(merged.row(row).load(F32 * (layout.size + 2)))

    def _softmax(self, scores: Address, computed: tuple[Value, Value], partial: Address) -> None:
        """Replace one row's scores by exp(score - max), and put their sum in its partial."""
        struct = self.partials.struct
        largest, weights = struct.load(partial, "max"), Variable(constant(_PAGE, 0))
        for start in loop(*computed, PAGE_TOKENS):
            place = scores + 4 * (start % SPAN)
            weight = exp_unclamped(self.isa, place.load(_PAGE) - largest)
            place.store(weight)
            weights.value += weight
        self.partials.clear(partial)
        sum = lane_sum(weights.value)
        struct.store(partial, "max", largest)
        struct.store(partial, "sum", sum)


def _mask_and_max(
    scores: Address, computed: tuple[Value, Value], seen: tuple[Value, Value]
) -> Value:
    """Mask the scores that one row does not see, and return the largest of the rest."""
    (first, stop), (begin, end) = computed, seen
    for edge in (first, minimum(begin, stop)), (maximum(end - end % PAGE_TOKENS, first), stop):
        for start in loop(*edge, PAGE_TOKENS):
            place = scores + 4 * (start % SPAN)
            place.store(select(lanes_within(start, begin, end), place.load(_PAGE), 2 * _MASKED))
    maxima = Variable(constant(_PAGE, _MASKED))
    for start in loop(first, stop, PAGE_TOKENS):
        maxima.value = maximum(maxima.value, (scores + 4 * (start % SPAN)).load(_PAGE))
    return reduce_lanes(maximum, maxima.value)


@dataclass(frozen=True)
class MergeSpans:
    """An item is one `SpanMerge` for one query head."""

    partials: Partials

    @property
    def isa(self) -> Isa:
        return self.partials.isa

    @property
    def scratch_size(self) -> int:
        return self.partials.nbytes

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        merges: In,
        heads: Value,
        sinks: In,
        split_partials: In,
        out: Out,
        out_stride: Value,
    ) -> None:
        merge = merges.load_record(SpanMerge[Value], item // heads)
        head, partials = item % heads, self.partials
        partials.clear(scratch)
        for task in loop(merge.first, merge.stop):
            partials.merge(scratch, split_partials + (task * heads + head) * partials.nbytes)
        partials.finish(scratch, sinks, head, out + merge.row * out_stride)
