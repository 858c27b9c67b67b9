"""Attention over the paged cache.

Positions are cut into spans at multiples of `SPAN`. A query's result over one span is a partial:
its weighted values, its largest score, and the sum of its softmax weights. Partials are
computed independently and merged in order of position, as in split-K flash decoding. So the bits
are the same whether one item walks all spans or each span is an item of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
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
    constants,
    loop,
    select,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.cache import KV_BLOCK, HeadCache, Row
from dunnock.backends.cpu.kernels.math import (
    add_outer,
    exp,
    exp_unclamped,
    lane_sum,
    maximum,
    minimum,
    reduce_lanes,
    soft_cap,
)
from dunnock.core.executor import PAGE_TOKENS

SPAN = 256
TASK_TOKENS = 24
_TILE_ROWS = 6
_MASKED = -1e30
_PAGE = F32 * PAGE_TOKENS


class AttentionTask(NamedTuple, Generic[Number]):
    """Some adjacent tokens of one sequence, over some spans. Stored as int32."""

    row: Number  # of the first token, in the step
    tokens: Number
    position: Number  # of the first token
    length: Number  # of the sequence
    table: Number  # where the sequence's pages start in the page table
    first_span: Number
    stop_span: Number
    partial: Number  # where one token's partials go to be merged later; -1 to finish here


class SpanMerge(NamedTuple, Generic[Number]):
    """A token whose spans were tasks of their own. Stored as int32."""

    row: Number
    first: Number  # of their partials
    stop: Number


@dataclass(frozen=True)
class Partials:
    """The layout of a partial in memory, and the online softmax on it."""

    isa: Isa
    size: int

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
        out.store(partial.load(F32 * self.size) * (1.0 / sum.value), head)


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
        return Partials(self.isa, self.cache.size)

    @property
    def scratch_size(self) -> int:
        rows = _TILE_ROWS + TASK_TOKENS * self.group
        return 4 * SPAN * _TILE_ROWS + rows * self.partials.nbytes

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many the step has
        task_count: In,
        tasks: In,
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
        split_partials: Out,  # [tasks][heads], to be merged later
        out: Out,
        out_stride: Value,
    ) -> None:
        size, group, partials = self.cache.size, self.group, self.partials
        head, index = item // task_count.load_int(), item % task_count.load_int()
        task = tasks.load_record(AttentionTask[Value], index)
        queries = rotated + (head * tokens.load_int() + task.row) * (4 * size * group)
        rows, values = task.tokens * group, self.cache.values_offset
        scores, fresh = scratch, scratch + 4 * SPAN * _TILE_ROWS
        merged = fresh + _TILE_ROWS * partials.nbytes

        def position(row: Value) -> Value:
            return task.position + row // group

        def visible(first_row: Value, last_row: Value, span: Value) -> tuple[Value, Value]:
            begin = maximum(position(first_row) - behind, span * SPAN)
            last = position(last_row) + ahead
            if self.looks_ahead:
                last = horizons.load_int(task.row + last_row // group)
            return begin, minimum(minimum(last + 1, task.length), (span + 1) * SPAN)

        def page_at(start: Value) -> Address:
            page = table.load_int(task.table + start // PAGE_TOKENS)
            return cache + page * page_stride + head * self.cache.nbytes

        def add_bias(row: Value, start: Value, scores: Address) -> None:
            middle = reach + PAGE_TOKENS
            distance = minimum(maximum(start - position(row), 0 - middle), reach)
            at = (head * group + row % group) * (2 * middle + 1) + middle + distance
            scores.store(scores.load(_PAGE) + (bias + 4 * at).load(_PAGE))

        for row in loop(0, rows):
            partials.clear(merged + row * partials.nbytes)
        heights = sorted({_TILE_ROWS, group % _TILE_ROWS or 1, 2, 1}, reverse=True)
        for span in loop(task.first_span, task.stop_span):
            for top, height in tiles(rows, heights):
                begin, end = visible(top, top + (height - 1), span)
                first, later = begin - begin % PAGE_TOKENS, span > task.first_span
                so_far = merged + top * partials.nbytes
                results = Address.of(select(later, fresh, so_far))
                with when(begin < end):
                    for start in loop(first, end, PAGE_TOKENS):
                        more, page = start + PAGE_TOKENS < end, page_at(start + PAGE_TOKENS)
                        self._page_matmul(
                            Strided(queries + top * (4 * size), 4 * size),
                            height,
                            partial(self.cache.key_rows, page_at(start)),
                            PAGE_TOKENS,
                            Address.of(select(more, page, page_at(first) + values)),
                            Strided(scores + 4 * (start % SPAN), 4 * SPAN),
                            add=False,
                        )
                    # Two loops over the rows let the CPU overlap the work of several.
                    for r in loop(0, height):
                        own = scores + r * (4 * SPAN)
                        if cap := self.score_cap:
                            for start in loop(first, end, PAGE_TOKENS):
                                place = own + 4 * (start % SPAN)
                                place.store(soft_cap(self.isa, place.load(_PAGE), cap))
                        for start in loop(first, end, PAGE_TOKENS) if self.biased else ():
                            add_bias(top + r, start, own + 4 * (start % SPAN))
                        largest = _mask_and_max(own, (first, end), visible(top + r, top + r, span))
                        partials.struct.store(results + r * partials.nbytes, "max", largest)
                    for r in loop(0, height):
                        own = scores + r * (4 * SPAN)
                        self._softmax(own, (first, end), results + r * partials.nbytes)
                    for start in loop(first, end, PAGE_TOKENS):
                        more, page = start + PAGE_TOKENS < end, page_at(start + PAGE_TOKENS)
                        # The page's other positions may hold anything, NaN included.
                        live = maximum(begin - start, 0), minimum(end - start, PAGE_TOKENS)
                        self._page_matmul(
                            Strided(scores + 4 * (start % SPAN), 4 * SPAN),
                            height,
                            partial(self.cache.value_rows, page_at(start) + values, *live),
                            size,
                            Address.of(select(more, page + values, page)),
                            Strided(results, partials.nbytes),
                            add=True,
                        )
                    with when(later):
                        for at in loop(0, height * partials.nbytes, partials.nbytes):
                            partials.merge(so_far + at, fresh + at)

        for row in loop(0, rows):
            result = merged + row * partials.nbytes
            with when(task.partial < 0):
                to = out + (task.row + row // group) * out_stride
                partials.finish(result, sinks, head * group + row % group, to)
            with when(task.partial >= 0):
                to = (
                    split_partials
                    + ((task.partial * kv_heads + head) * group + row) * partials.nbytes
                )
                to.store(result.load(F32 * (size + 2)))

    def _page_matmul(
        self,
        left: Strided,
        height: int,
        right: Callable[[list[Value], int], Iterator[Row]],
        width: int,
        following: Address,
        out: Strided,
        add: bool,
    ) -> None:
        """out[height, width] = left @ one page of keys or values, while prefetching `following`."""
        isa, vector = self.isa, F32 * math.gcd(width, self.isa.lanes)
        room = isa.registers * 3 // 4 // height
        whole = (KV_BLOCK if self.cache.blocks else width) // vector.lanes
        across = max(n for n in range(1, room + 1) if whole % n == 0)
        step, fetched = across * vector.lanes, Variable(0)
        row_size = step * self.cache.element.size
        for column in loop(0, width, step):
            places = [out.start + 4 * column + r * out.stride for r in range(height)]
            zero = constant(vector, 0)
            tile = [
                [Variable(to.load(vector, v) if add else zero) for v in range(across)]
                for to in places
            ]
            columns = [column + v * vector.lanes for v in range(across)]
            for k, vectors in right(columns, vector.lanes):
                for line in range(0, row_size, CACHE_LINE):
                    (following + fetched.value + line).prefetch()
                fetched.value += row_size
                rows = (left.row(r) for r in range(height))
                add_outer(isa, tile, (row.load(F32, k, pinned=True) for row in rows), vectors)
            for to, totals in zip(places, tile, strict=True):
                for v, sum in enumerate(totals):
                    to.store(sum.value, v)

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
            positions = constants(I32, range(PAGE_TOKENS)) + start.to(I32)
            inside = (positions >= begin.to(I32)) & (positions < end.to(I32))
            place.store(select(inside, place.load(_PAGE), 2 * _MASKED))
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
