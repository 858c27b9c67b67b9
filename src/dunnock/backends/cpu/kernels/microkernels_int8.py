"""Micro-kernels that multiply quantized weights' codes by inputs that are rounded to bytes."""

from dataclasses import dataclass
from functools import cache, cached_property, partial

from dunnock.backends.cpu.jit.structs import Operands, Struct
from dunnock.backends.cpu.jit.trace import F32, I8, I16, I32, Address, Value, constant
from dunnock.backends.cpu.kernels.layouts import ONES, SLICE, BlockLayout, Quantized
from dunnock.backends.cpu.kernels.math import (
    add_outer,
    quantize,
    reduce_lanes,
)
from dunnock.backends.cpu.kernels.microkernels import BlockOperands, MicroKernel, Tile

_QUADS = SLICE // 4


@dataclass(frozen=True)
class DotInt8(MicroKernel):
    """Each value is a quad: four columns, a byte each. The fields are as in `Quantized`.

    For each group of columns, the inputs hold a `start` for the dot product, which takes `zero`
    off every code, and their own `negated_sum`, which the weights' minimum multiplies.
    """

    zero: int
    group: int
    has_minimum: bool

    @cached_property
    def inputs(self) -> Struct:
        start, sum = (I32, self._groups), (F32, self._groups)
        return Struct(values=(I32, _QUADS), scale=(F32, 1), start=start, negated_sum=sum)

    @property
    def weights(self) -> Struct:
        return Struct(
            values=(I32 * self.lanes, _QUADS),
            scale=(self._scale_element * self.lanes, self._groups),
            minimum=(F32 * self.lanes, self._groups * self.has_minimum),
        )

    @property
    def tokens(self) -> int:
        return 4 if self.isa.narrow_sums else 6

    @property
    def _groups(self) -> int:
        return SLICE // self.group

    def store_input(self, to: Address, slices: list[Value]) -> None:
        codes, scale = quantize(slices[0], 127)
        self.inputs.store(to, "values", codes.to(I8))
        self.inputs.store(to, "scale", scale)
        for g in range(self._groups):
            group = codes.shuffle(range(g * self.group, (g + 1) * self.group))
            quad = reduce_lanes(Value.__add__, group, 4)
            pairs = quad.shuffle([0, 2]) + quad.shuffle([1, 3])
            whole = pairs.lane(0) + pairs.lane(1)
            start = pairs.to(I16) if self.isa.narrow_sums else whole
            if self.zero:
                self.inputs.store(to, "start", start * -self.zero, g)
            if self.has_minimum:
                self.inputs.store(to, "negated_sum", (0 - whole).to(F32) * scale, g)

    def decode(self, stored: BlockLayout) -> Operands:
        assert isinstance(stored, Quantized)

        def codes(quad: int) -> Value:
            return stored.codes(quad) ^ 128 * ONES if self.zero == 128 else stored.codes(quad)

        scale = cache(partial(self._scale, stored))
        return Operands(
            values=codes,
            scale=lambda group: scale(group * self.group // stored.group),
            minimum=stored.minimum,
        )

    def add_block(self, tile: Tile, block: BlockOperands) -> None:
        self._add_codes(tile, block)
        for weights, inputs in block.slices_again if self.has_minimum else ():
            for g in range(self._groups):
                sums, minima = (x.negated_sum(g) for x in inputs), (w.minimum(g) for w in weights)
                add_outer(self.isa, tile, sums, minima)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        isa, zero = self.isa, constant(I32 * self.lanes, 0)
        parts: dict[tuple[int, int], Value] = {}
        for g in range(self._groups):
            starts = [
                [x.start(g).broadcast(self.lanes) if self.zero else zero] * len(weights)
                for x in inputs
            ]
            sums = self._group_sums(starts, weights, inputs, g)
            scales = [w.scale(g) for w in weights]
            for t, x in enumerate(inputs):
                x_scale = x.scale() if g == self._groups - 1 else None
                for v, total in enumerate(tile[t]):
                    parts[t, v] = self._add_scaled(parts.get((t, v)), sums[t][v], scales[v])
                    if x_scale is not None:
                        total.value = isa.pin(isa.fma(parts[t, v].to(F32), x_scale, total.value))

    _add_codes = MicroKernel.add_block
    _scale_element = F32

    def _group_sums(
        self, starts: list[list[Value]], weights: list[Operands], inputs: list[Operands], group: int
    ) -> list[list[Value]]:
        quads = self.group // 4
        words = range(group * quads, (group + 1) * quads)
        return self.dots(self.isa.dot, starts, weights, inputs, words)

    def _scale(self, stored: Quantized, group: int) -> Value:
        return stored.scale(group)

    def _add_scaled(self, part: Value | None, sums: Value, scale: Value) -> Value:
        dot = self.isa.widen(sums).to(F32)
        return dot * scale if part is None else self.isa.fma(dot, scale, part)


@dataclass(frozen=True)
class DotInt8Factors(DotInt8):
    """For blocks of many slices, on CPUs with narrow sums.

    Widening those sums is a multiplication anyway, so it applies each group's factor. The `scale`
    operand is that factor, in both halves of a lane. The block's `d` is applied once, at the end.
    """

    _scale_element = I32

    def _add_codes(self, tile: Tile, block: BlockOperands) -> None:
        parts = self.zeros(F32, len(tile))
        super()._add_codes(parts, block)
        scales = [block.scale(v) for v in range(self.vectors)]
        for totals, own in zip(tile, parts, strict=True):
            for total, part, scale in zip(totals, own, scales, strict=True):
                total.value = self.isa.fma(part.value, scale, total.value)

    def _scale(self, stored: Quantized, group: int) -> Value:
        factor = stored.factor(group)
        halves = (constant(I32 * self.lanes, 1) if factor is None else factor).view(I16)
        return halves.shuffle([half // 2 * 2 for half in range(2 * self.lanes)]).view(I32)

    def _add_scaled(self, part: Value | None, sums: Value, scale: Value) -> Value:
        return self.isa.dot_words(constant(sums.type, 0) if part is None else part, sums, scale)
