"""Kernels that work on each token's row alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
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
from dunnock.backends.cpu.kernels.layouts import SLICE, BlockLayout, PanelPlanes
from dunnock.backends.cpu.kernels.math import (
    activate,
    butterflies,
    lane_sum,
    maximum,
    minimum,
    rsqrt,
)
from dunnock.backends.cpu.kernels.microkernels import MicroKernel
from dunnock.models.ops import Activation, ClampedSwiglu

ROW_GROUP = 4  # rows in an item

_Plain = Literal["copy", "scale", "clip", "add", "rms_norm", "layer_norm"]
Function = _Plain | Activation | ClampedSwiglu
_Slices = Callable[[Value], Value]  # a row's 32 values from a column

_SLICE = F32 * SLICE


def row_group(item: Value, count: Address) -> Iterator[Value]:
    """A loop over an item's rows, where `count` holds how many there are in all."""
    return loop(item * ROW_GROUP, minimum((item + 1) * ROW_GROUP, count.load_int()))


@dataclass(frozen=True)
class MapRows:
    """A function of each row, stored as the inputs of a micro-kernel, with zeros past the end."""

    micro: MicroKernel
    function: Function
    gated: bool = False  # multiply an activation by `other`
    broadcast: bool = False  # `x` has one column, which meets all those of `other`

    scratch_size = 0

    @property
    def isa(self) -> Isa:
        return self.micro.isa

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many
        sources: In,  # int32 [tokens]: the row of `x` that each one reads; may be null
        x: In,
        offset: Value,  # bytes to skip in each row of `x`
        stride: Value,
        other: In,
        other_stride: Value,
        width: Value,
        parameters: In,  # a factor; two bounds; or epsilon, then weights and biases by slice
        out: Out,
        out_stride: Value,
    ) -> None:
        def inside(values: Value, column: Value) -> Value:
            return select(constants(I32, range(SLICE)) < (width - column).to(I32), values, 0.0)

        def mean(slices: _Slices) -> Value:
            sums = Variable(constant(_SLICE, 0))
            for column in loop(0, width, SLICE):
                sums.value += inside(slices(column), column)
            return lane_sum(sums.value) / width.to(F32)

        def function(row: Address, other_row: Address) -> _Slices:
            def own(column: Value) -> Value:
                if self.broadcast:
                    return row.load(F32).broadcast(SLICE)
                return (row + 4 * column).load(_SLICE)

            def others(column: Value) -> Value:
                return (other_row + 4 * column).load(_SLICE)

            match name := self.function:
                case "copy":
                    return own
                case "scale":
                    return lambda column: own(column) * parameters.load(F32)
                case "clip":
                    low, high = parameters.load(F32, 0), parameters.load(F32, 1)
                    return lambda column: minimum(maximum(own(column), low), high)
                case "add":
                    return lambda column: own(column) + others(column)
                case "rms_norm" | "layer_norm":
                    center = mean(own) if name == "layer_norm" else 0.0
                    variance = mean(lambda column: (own(column) - center) * (own(column) - center))
                    scale = rsqrt(variance + parameters.load(F32))
                    return lambda column: self.isa.fma(
                        (own(column) - center) * scale,
                        *((parameters + (4 + 8 * column)).load(_SLICE, i) for i in range(2)),
                    )
                case ClampedSwiglu():
                    return lambda column: _clamped_swiglu(
                        self.isa, own(column), others(column), name
                    )
                case _ if self.gated:
                    return lambda column: activate(self.isa, own(column), name) * others(column)
                case _:
                    return lambda column: activate(self.isa, own(column), name)

        for token in row_group(item, tokens):
            source = Variable(token)
            with when(sources.is_set):
                source.value = sources.load_int(token)
            rows = x + offset + source.value * stride, other + source.value * other_stride
            slices, step = function(*rows), self.micro.input_columns
            for start in loop(0, width, step):
                # A long step's rows have left the cache, and the hardware prefetcher is too late.
                for row in rows[: 1 + (self.gated or self.function == "add")]:
                    for line in range(0, 4 * step, CACHE_LINE):
                        (row + (stride + 4 * start + line)).prefetch()
                columns = (start + offset for offset in range(0, step, SLICE))
                values = [inside(slices(c), c) for c in columns]
                self.store_slices(out + token * out_stride, out_stride, width, start, values)

    def store_slices(
        self, row: Address, stride: Value, width: Value, start: Value, slices: list[Value]
    ) -> None:
        """Store the micro-kernel's `input_columns` of a row, from the column `start`."""
        skipped = start // self.micro.input_columns * self.micro.stored_size
        self.micro.store_input(row + skipped, slices)


def _clamped_swiglu(isa: Isa, gate: Value, up: Value, form: ClampedSwiglu) -> Value:
    gate, up = minimum(gate, form.limit), minimum(maximum(up, -form.limit), form.limit)
    return gate * activate(isa, gate * form.slope, "sigmoid") * (up + 1.0)


@dataclass(frozen=True)
class SpliceRows:
    """Copy or add a step's embeddings to their rows, in whole slices."""

    isa: Isa
    adds: bool

    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        shape: In,  # int32: the rows and columns of `given`
        rows: In,  # int32: where each goes in `out`
        given: In,  # with a slice to spare at the end
        first_column: Value,
        width: Value,
        out: Out,
        out_stride: Value,
    ) -> None:
        for row in row_group(item, shape):
            source = given + 4 * (row * shape.load_int(1) + first_column)
            target = out + rows.load_int(row) * out_stride
            for offset in loop(0, 4 * width, _SLICE.size):
                values, to = (source + offset).load(_SLICE), target + offset
                to.store(to.load(_SLICE) + values if self.adds else values)


@dataclass(frozen=True)
class HadamardTransform:
    """An item is one block of one row. The fields are as in `Hadamard`."""

    isa: Isa
    block: int
    inverse: bool

    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        x: In,
        blocks: Value,  # in a row
        signs: In,
        out: Out,
        stride: Value,  # of `x` and `out`
    ) -> None:
        skipped, slices = item % blocks * (4 * self.block), self.block // SLICE
        x, out = (rows + item // blocks * stride + skipped for rows in (x, out))
        for index in loop(0, slices):
            y = x.load(_SLICE, index) * self.block**-0.5
            y = y if self.inverse else y * (signs + skipped).load(_SLICE, index)
            out.store(butterflies(self.isa, y, SLICE), index)
        for distance in (1 << power for power in range(slices.bit_length() - 1)):
            for start in loop(0, slices, 2 * distance):
                for index in loop(start, start + distance):
                    first, second = out.load(_SLICE, index), out.load(_SLICE, index + distance)
                    out.store(first + second, index)
                    out.store(first - second, index + distance)
        for index in loop(0, slices) if self.inverse else ():
            out.store(out.load(_SLICE, index) * (signs + skipped).load(_SLICE, index), index)


@dataclass(frozen=True)
class Embed:
    """An item is a token: decode the row of a packed matrix that it names."""

    layout: type[BlockLayout]
    panel_rows: int
    planes: int

    isa = Isa("generic", lanes=1)
    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        ids: In,  # int32 [tokens]
        weights: In,
        panels: Value,
        blocks: Value,  # in a row
        out: Out,
        out_stride: Value,
    ) -> None:
        rows, row = self.panel_rows, ids.load_int(item)
        planes = PanelPlanes(self.layout.fields, rows, self.planes)
        for index in loop(0, blocks):
            block = planes.step(
                planes.starts(weights, panels * blocks), row // rows * blocks + index
            )
            to = out + item * out_stride + index * (4 * self.layout.columns)
            for slice in range(self.layout.columns // SLICE):
                decoder = self.layout(self.isa, planes, block, row % rows, slice)
                decoder.store_row(to + slice * _SLICE.size)
