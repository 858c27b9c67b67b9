"""Adapters' low-rank updates: `Shrink` multiplies by A, and `Expand` adds the product with B.

A step's rows are sorted by adapter and cut into tasks, so that one call serves every adapter and
reads each once for many rows. The base's matmul computes what it does without adapters.

An adapter's memory starts with an `UpdateEntry` for each of the network's linear layers. A lane of
a vector holds one float32 column, or two adjacent columns of integers:

    A: [rank / RANK_GROUP][vectors in a row][RANK_GROUP][lanes], whose scales are folded into B
    B: for each panel of outputs, [columns of lanes][panel], then a bfloat16 scale for each output

Integers meet inputs that are rounded to int16, with one scale for a whole row. Both sides' rows are
scaled to a bounded length, so no dot product overflows. Each lane sums in a fixed order, so a row's
result is the same in any tile.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I16,
    I32,
    Address,
    In,
    InOut,
    Number,
    Out,
    Type,
    Value,
    Variable,
    constant,
    joined,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.math import lane_sum, maximum, minimum, round_to_int, rsqrt
from dunnock.backends.cpu.kernels.microkernels import WIDEST_INPUT
from dunnock.backends.cpu.kernels.rows import MapRows
from dunnock.checks import ceil_div
from dunnock.models.ops import MOST_RANK

RANK_GROUP = 4  # a rank is padded to a multiple of this
ITEM_RANKS = 16  # in an item of `Shrink`
TASK_ROWS = 24
PANEL_VECTORS = 4
# The Euclidean lengths of rows of integers. Their product is below 2**31, with room for rounding.
WEIGHT_LENGTH, _INPUT_LENGTH = 60_000, 32_000
_AHEAD = 4096  # the prefetch distance, in bytes


class UpdateEntry(NamedTuple, Generic[Number]):
    """One linear layer's update. Places count cache lines, and 0 means that there is none."""

    rank: Number  # 0 if the adapter leaves the layer alone
    a: Number
    b: Number
    gain: Number
    bias: Number


class AdapterTask(NamedTuple, Generic[Number]):
    """Some of the sorted rows, which have one adapter."""

    first: Number
    rows: Number


def _round_row(isa: Isa, floats: Address, words: Address, width: Value, lanes: int) -> Value:
    """Store a row as int16, which may be over its floats. Returns its scale."""
    vector, count = F32 * lanes, (width + lanes - 1) // lanes
    squares = Variable(constant(vector, 0))
    for index in loop(0, count):
        x = floats.load(vector, index)
        squares.value = isa.fma(x, x, squares.value)
    total = lane_sum(squares.value)
    factor = rsqrt(maximum(total, 1e-30)) * _INPUT_LENGTH
    for index in loop(0, count):
        words.store(round_to_int(floats.load(vector, index) * factor).to(I16), index)
    return 1.0 / factor


@dataclass(frozen=True)
class MapRowsAndWords(MapRows):
    """Each row ends in its floats, which then become the inputs of `Shrink` on integers.

    Those are whole slices of int16, and then the row's scale.
    """

    @staticmethod
    def size_of_end(width: Number) -> Number:
        return (width + WIDEST_INPUT - 1) // WIDEST_INPUT * (4 * WIDEST_INPUT)

    def store_slices(
        self, row: Address, stride: Value, width: Value, start: Value, slices: list[Value]
    ) -> None:
        super().store_slices(row, stride, width, start, slices)
        end = row + (stride - self.size_of_end(width))
        for index, values in enumerate(slices):
            (end + 4 * start).store(values, index)
        with when(start + len(slices) * SLICE >= width):
            scale = _round_row(self.isa, end, end, width, SLICE)
            (end + (width + SLICE - 1) // SLICE * (2 * SLICE)).store(scale)


@dataclass(frozen=True)
class _LowRank:
    isa: Isa
    element: Type  # of A and B

    @property
    def lane_columns(self) -> int:
        return 1 if self.element.is_float else 2

    @property
    def _operand(self) -> Type:
        """A lane's inputs, and its sum."""
        return F32 if self.element.is_float else I32

    @property
    def _stored(self) -> Type:
        """A vector's weights."""
        return self.element * (self.lane_columns * self.isa.lanes)

    @property
    def _tile_sizes(self) -> list[int]:
        """In rows. Each takes four accumulators, and operands get half of the registers."""
        return [size for size in (4, 2, 1) if size <= self.isa.registers // 8]

    def _zeros(self, rows: int, vectors: int) -> list[list[Variable]]:
        zero = constant(self._operand * self.isa.lanes, 0)
        return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def _accumulate(self, tile: list[list[Variable]], at: Address, inputs: Iterable[Value]) -> None:
        """Add the vectors of weights `at` this place, times each row's inputs."""
        isa, count = self.isa, len(tile[0])
        for line in range(0, count * self._stored.size, CACHE_LINE):
            (at + (_AHEAD + line)).prefetch()
        weights = [at.load(self._stored, index) for index in range(count)]
        weights = [w if self.element.is_float else w.to(I16).view(I32) for w in weights]
        for sums, x in zip(tile, (x.broadcast(isa.lanes) for x in inputs), strict=True):
            for total, w in zip(sums, weights, strict=True):
                if self.element.is_float:
                    total.value = isa.pin(isa.fma(w, x, total.value))
                else:
                    total.value = isa.pin(isa.dot_words(total.value, w, x))


def _start_reading(at: Address) -> None:
    for line in loop(0, _AHEAD, CACHE_LINE):
        (at + line).prefetch()


def _lane_sums(vectors: list[Value]) -> Value:
    """A vector with the sum of each one's lanes."""
    count = len(vectors)
    while len(vectors) > 1:
        vectors = [_add_pairs(joined(*vectors[i : i + 2])) for i in range(0, len(vectors), 2)]
    [x] = vectors
    while x.type.lanes > count:
        x = _add_pairs(x)
    return x


def _add_pairs(x: Value) -> Value:
    return x.shuffle(range(0, x.type.lanes, 2)) + x.shuffle(range(1, x.type.lanes, 2))


@dataclass(frozen=True)
class Shrink(_LowRank):
    """out = x @ A.T, for the sorted rows. An item is up to `ITEM_RANKS` ranks of one task."""

    scratch_size = 0

    def vectors(self, width: int) -> int:
        """Those in a row of so many columns, which is padded to whole slices."""
        return ceil_div(width, SLICE) * SLICE // (self.lane_columns * self.isa.lanes)

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tasks: In,
        adapters: In,  # the address of each task's
        rows: In,  # int32: the row of `x` that each sorted row is
        layer: Value,
        parts: Value,  # items in a task
        x: In,  # floats with zeros to the end of a slice, or as `MapRowsAndWords` stores them
        x_offset: Value,  # in each row
        x_stride: Value,
        vectors: Value,
        out: Out,
        out_stride: Value,
    ) -> None:
        task = tasks.load_record(AdapterTask[Value], item // parts)
        adapter = adapters.load_address(item // parts)
        entry, first = adapter.load_record(UpdateEntry[Value], layer), item % parts * ITEM_RANKS
        vector, size_of_row = self._operand * self.isa.lanes, vectors * self._stored.size
        a = adapter + entry.a * CACHE_LINE
        with when(first < entry.rank):
            _start_reading(a + first * size_of_row)
        for start, size in tiles(task.rows, self._tile_sizes):
            own = [task.first + start + index for index in range(size)]
            inputs = [x + x_offset + rows.load_int(row) * x_stride for row in own]
            for rank in loop(first, minimum(first + ITEM_RANKS, entry.rank), RANK_GROUP):
                group, tile = a + rank * size_of_row, self._zeros(size, RANK_GROUP)
                for column in loop(0, vectors):
                    weights = group + column * (RANK_GROUP * self._stored.size)
                    self._accumulate(tile, weights, (row.load(vector, column) for row in inputs))
                for row, source, sums in zip(own, inputs, tile, strict=True):
                    y = _lane_sums([total.value for total in sums]).to(F32)
                    if not self.element.is_float:
                        y *= (source + vectors * vector.size).load(F32)
                    (out + row * out_stride + 4 * rank).store(y)


@dataclass(frozen=True)
class Expand(_LowRank):
    """out += shrunk @ B.T + gain * (out - residual) + bias

    An item is a share of the panels, for one task. Scratch memory holds a tile's rounded inputs.
    """

    scratch_size = 4 * 2 * MOST_RANK

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tasks: In,
        adapters: In,
        rows: In,  # int32: the row of `out` that each sorted row is
        layer: Value,
        parts: Value,  # items in a task
        shrunk: In,
        shrunk_stride: Value,
        panels: Value,
        residual: In,  # which `out` holds already; may be null
        out: InOut,
        out_stride: Value,  # of `residual` too
    ) -> None:
        task, part = tasks.load_record(AdapterTask[Value], item // parts), item % parts
        adapter = adapters.load_address(item // parts)
        entry = adapter.load_record(UpdateEntry[Value], layer)
        vector, step = F32 * self.isa.lanes, PANEL_VECTORS * self._stored.size
        results, columns = PANEL_VECTORS * vector.size, entry.rank // self.lane_columns
        size_of_panel, b = columns * step + results // 2, adapter + entry.b * CACHE_LINE
        first, stop = panels * part // parts, panels * (part + 1) // parts
        with when((entry.gain > 0) | (entry.bias > 0)):
            for row in loop(task.first, task.first + task.rows):
                place = rows.load_int(row) * out_stride
                for at in loop(first * results, stop * results, vector.size):
                    self._gain_and_bias(adapter + at, entry, out, residual, place + at)
        with when(entry.rank > 0):
            _start_reading(b + first * size_of_panel)
            for start, size in tiles(task.rows, self._tile_sizes):
                own = [task.first + start + index for index in range(size)]
                targets = [out + rows.load_int(row) * out_stride for row in own]
                inputs = [shrunk + row * shrunk_stride for row in own]
                factors = [constant(F32, 1)] * size
                for index in () if self.element.is_float else range(size):
                    floats, inputs[index] = inputs[index], scratch + index * 2 * entry.rank
                    factors[index] = _round_row(self.isa, floats, inputs[index], entry.rank, 4)
                for panel in loop(first, stop):
                    weights, tile = b + panel * size_of_panel, self._zeros(size, PANEL_VECTORS)
                    for column in loop(0, columns):
                        each = (row.load(self._operand, column) for row in inputs)
                        self._accumulate(tile, weights + column * step, each)
                    halves = weights + columns * step
                    for line in range(0, results // 2, CACHE_LINE):
                        (halves + (_AHEAD + line)).prefetch()
                    for index in range(PANEL_VECTORS):
                        scales = (halves.load(I16 * vector.lanes, index).to(I32) << 16).view(F32)
                        for target, sums, factor in zip(targets, tile, factors, strict=True):
                            y = target + panel * results + index * vector.size
                            total = sums[index].value.to(F32) * scales
                            y.store(self.isa.fma(total, factor, y.load(vector)))

    def _gain_and_bias(
        self, at: Address, entry: UpdateEntry[Value], out: Address, residual: Address, place: Value
    ) -> None:
        """For one vector of a row. `at` is as far into the adapter as that is into its row."""
        vector = F32 * self.isa.lanes
        y = Variable((out + place).load(vector))
        with when(entry.gain > 0):
            own = Variable(y.value)
            with when(residual.is_set):
                own.value -= (residual + place).load(vector)
            y.value = self.isa.fma((at + entry.gain * CACHE_LINE).load(vector), own.value, y.value)
        with when(entry.bias > 0):
            y.value += (at + entry.bias * CACHE_LINE).load(vector)
        (out + place).store(y.value)
