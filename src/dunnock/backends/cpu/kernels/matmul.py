"""The kernels that multiply some tokens' inputs by one packed matrix, or by their experts'."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.structs import Strided
from dunnock.backends.cpu.jit.trace import (
    F32,
    Address,
    In,
    Out,
    Type,
    Value,
    Variable,
    loop,
    select,
    when,
)
from dunnock.backends.cpu.kernels import microkernels
from dunnock.backends.cpu.kernels.experts import ExpertTask
from dunnock.backends.cpu.kernels.layouts import (
    Q1_0,
    Q2_0,
    SLICE,
    BFloat16,
    BlockLayout,
    Int16,
    Quantized,
)
from dunnock.backends.cpu.kernels.math import minimum
from dunnock.backends.cpu.kernels.matmul_driver import MatmulDriver
from dunnock.backends.cpu.kernels.microkernels_int8 import DotInt8, DotInt8Factors
from dunnock.backends.cpu.kernels.microkernels_lut import DotLookupTable
from dunnock.backends.cpu.kernels.microkernels_mmla import DotInt8Matrices
from dunnock.backends.cpu.kernels.microkernels_narrow import DotTwoBits, DotWholeBytes
from dunnock.backends.cpu.kernels.microkernels_rotated import DotRotatedInt8, RotatedInt8


def microkernel_for(isa: Isa, layout: type[BlockLayout], exact: bool) -> microkernels.MicroKernel:
    """The fastest micro-kernel for a layout; with `exact`, the one that does not round inputs."""
    if layout is Int16:
        return microkernels.DotInt16(isa)
    if layout is RotatedInt8:
        return DotRotatedInt8(isa)
    if layout is BFloat16 and isa.fast_bfloat and not exact:
        return microkernels.DotBFloat16(isa)
    if exact or not issubclass(layout, Quantized):
        return microkernels.DotFloat32(isa)
    if layout is Q1_0 and isa.fast_look_up:
        return DotLookupTable(isa)
    if issubclass(layout, Q2_0) and isa.narrow_sums and isa.fast_words:
        return DotTwoBits(isa)
    if layout.signed and isa.narrow_sums:
        return DotWholeBytes(isa) if isa.fast_words else microkernels.DotWidenedInt8(isa)
    zero = 128 if layout.signed and not isa.signed_codes else layout.zero
    kind = DotInt8Factors if isa.narrow_sums and layout.columns >= 8 * SLICE else DotInt8
    kind = DotInt8Matrices if isa.multiplies_matrices else kind
    group = layout.group
    while isa.narrow_sums and zero * group > 512:  # half a group's products must fit in 16 bits
        group //= 2
    return kind(isa, zero, group, layout.has_minimum)


@dataclass(frozen=True)
class Matmul(MatmulDriver):
    """out = scale * (inputs @ weights.T) + bias + residual

    An item is one panel for one group of tokens.
    """

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many
        weights: In,
        panels: Value,
        blocks: Value,  # in a row
        inputs: In,  # as the micro-kernel stores them
        input_stride: Value,
        scale: In,  # may be null
        bias: In,  # may be null
        residual: In,  # may be null
        out: Out,
        out_stride: Value,  # of `residual` too
    ) -> None:
        group, results = self.micro.token_group, F32 * self.panel_rows
        first, panel = item // panels * group, item % panels
        count = minimum(tokens.load_int() - first, group)
        starts = self.planes.step(self.planes.starts(weights, panels * blocks), panel * blocks)
        rows = Strided(inputs + first * input_stride, input_stride)
        offset = panel * results.size
        epilogue = _Finish(scale, bias, residual, out, out_stride, first, offset, results)
        self.multiply(starts, blocks, rows.row, count, scratch, epilogue)


@dataclass(frozen=True)
class GroupedMatmul(MatmulDriver):
    """`Matmul` for a stack of experts. An item is one panel of one `ExpertTask`."""

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        task_count: In,  # only so that the plan knows what the number of items depends on
        tasks: In,
        weights: In,
        experts: Value,
        panels: Value,  # of one expert
        blocks: Value,
        inputs: In,
        sources: In,  # int32: the row of `inputs` that each sorted row reads
        input_stride: Value,
        scale: In,  # float32 [experts]; may be null
        bias: In,  # float32 [experts][panels][panel rows]; may be null
        out: Out,
        out_stride: Value,
    ) -> None:
        task, panel = tasks.load_record(ExpertTask[Value], item // panels), item % panels
        results, first = F32 * self.panel_rows, task.expert * panels
        starts = self.planes.starts(weights, experts * panels * blocks)
        scale, bias = (
            Address.of(select(array.is_set, array + skipped, array))
            for array, skipped in ((scale, 4 * task.expert), (bias, first * results.size))
        )
        self.multiply(
            self.planes.step(starts, (first + panel) * blocks),
            blocks,
            lambda row: inputs + sources.load_int(task.row + row) * input_stride,
            task.rows,
            scratch,
            _Finish(scale, bias, None, out, out_stride, task.row, panel * results.size, results),
        )


@dataclass
class _Finish:
    scale: Address
    bias: Address
    residual: Address | None
    out: Address
    stride: Value
    first_token: Value
    offset: Value  # of the panel's bytes in a row of the result
    results: Type  # of one token, for the panel

    def prefetch(self, token: Value) -> None:
        for line in range(0, self.results.size, CACHE_LINE):
            place = self._place(token) + line
            (self.out + place).prefetch()
            if self.residual is not None:
                with when(self.residual.is_set):
                    (self.residual + place).prefetch()

    def store(self, first: Value | int, stop: Value, sums: Address) -> None:
        for token in loop(first, stop):
            place, y = self._place(token), Variable(sums.load(self.results, token))
            with when(self.scale.is_set):
                y.value *= self.scale.load(F32)
            with when(self.bias.is_set):
                y.value += (self.bias + self.offset).load(self.results)
            if self.residual is not None:
                with when(self.residual.is_set):
                    y.value += (self.residual + place).load(self.results)
            (self.out + place).store(y.value)

    def _place(self, token: Value) -> Value:
        return (self.first_token + token) * self.stride + self.offset
