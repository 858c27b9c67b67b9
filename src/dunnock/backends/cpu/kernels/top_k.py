"""The top k of each row of logits."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I32,
    Address,
    In,
    Out,
    Value,
    Variable,
    constant,
    constants,
    loop,
    select,
    when,
)
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.math import absolute, lane_sum, maximum, minimum, reduce_lanes

MOST_TOP_K = 64
_COLUMNS = 2 * MOST_TOP_K
_CANDIDATES = 4 * MOST_TOP_K  # about three times what a row without ties leaves
_LOWEST = -3.4028234663852886e38
_INFINITY_BITS = 0x7F800000


@dataclass(frozen=True)
class TopK:
    """An item is a row. Of two equal values, the one with the lower id counts as larger.

    Seen as a grid, a row has at least `top` values that reach the `top`-th largest of its columns'
    maxima, and mostly few more. Only those are ranked.
    """

    isa: Isa

    scratch_size = 4 * (_COLUMNS + 2 * (_CANDIDATES + SLICE))

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        logits: In,
        stride: Value,
        width: Value,
        top: In,  # at most MOST_TOP_K and `width`
        failed: Out,  # int32, set if a row is not finite or leaves too many candidates
        out: Out,  # [rows][2][top]: ascending int32 ids, then their float32 logits
    ) -> None:
        row, wanted, maxima = logits + item * stride, top.load_int(), scratch
        ids, values = (scratch + 4 * (_COLUMNS + i * (_CANDIDATES + SLICE)) for i in range(2))

        maxima.store(constant(F32 * _COLUMNS, _LOWEST))
        sizes = Variable(constant(I32 * SLICE, 0))
        for start in loop(0, width, SLICE):
            x, columns = _slice(row, start, width), maxima + 4 * (start % _COLUMNS)
            columns.store(maximum(columns.load(x.type), x))
            sizes.value = maximum(sizes.value, absolute(x).view(I32))
        floor = Variable(constant(F32, _LOWEST))
        for column in loop(0, _COLUMNS):
            with when(_rank(maxima, constant(width.type, _COLUMNS), column) == wanted - 1):
                floor.value = maxima.load(F32, column)

        found = Variable(0)
        for start in loop(0, width, SLICE):
            reached = (_slice(row, start, width) >= floor.value).view(I32)
            with when((reached.to(width.type, unsigned=True) > 0) & (found.value < _CANDIDATES)):
                for id in loop(start, minimum(start + SLICE, width)):
                    ids.store(id.to(I32), found.value)
                    values.store(row.load(F32, id), found.value)
                    found.value += (row.load(F32, id) >= floor.value).to(id.type, unsigned=True)

        usable = (reduce_lanes(maximum, sizes.value) < _INFINITY_BITS) & (found.value < _CANDIDATES)
        with when(usable == 0):
            failed.store(constant(I32, 1))
        kept = Variable(2 * item * wanted)
        for index in loop(0, select(usable, found.value, 0)):
            with when(_rank(values, found.value, index) < wanted):
                out.store(ids.load(I32, index), kept.value)
                out.store(values.load(F32, index), kept.value + wanted)
                kept.value += 1


def _indexes(start: Value) -> Value:
    return constants(I32, range(SLICE)) + start.to(I32)


def _slice(values: Address, start: Value, count: Value) -> Value:
    return select(_indexes(start) < count.to(I32), (values + 4 * start).load(F32 * SLICE), _LOWEST)


def _rank(values: Address, count: Value, index: Value) -> Value:
    """How many of `values` are larger than the one at `index`."""
    own, larger = values.load(F32, index), Variable(constant(I32 * SLICE, 0))
    for start in loop(0, count, SLICE):
        x = _slice(values, start, count)
        ahead = (x > own) | (x == own) & (_indexes(start) < index.to(I32))
        larger.value += ahead.to(I32, unsigned=True)
    return lane_sum(larger.value).to(count.type)
