"""Products of quantized weights' codes with inputs that are rounded to bytes."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.trace import F32, I8, I16, I32, Address, Value, Variable, constant
from dunnock.backends.cpu.kernels.arithmetic import (
    Arithmetic,
    Block,
    Operands,
    Tile,
    dots,
    input_word,
)
from dunnock.backends.cpu.kernels.layouts import ONES, SLICE, Layout, Quantized
from dunnock.backends.cpu.kernels.math import add_outer, quantize, reduce_lanes

_QUADS = SLICE // 4
_SCALE, _STARTS = _QUADS, _QUADS + 1  # places in an input, in words


@dataclass(frozen=True)
class ByteArithmetic(Arithmetic):
    """Inputs are 32 int8, their scale, and for each group a sum to start from and their own sum.

    The sum to start from takes `zero` off every code. The operands are 8 quads of codes, then
    each group's scale, then each group's minimum.
    """

    zero: int
    group: int
    has_minimum: bool

    @property
    def input_size(self) -> int:
        return 4 * (_STARTS + 2 * self._groups)

    @property
    def operand_count(self) -> int:
        return _QUADS + self._groups * (1 + self.has_minimum)

    @property
    def tokens(self) -> int:
        return 4 if self.isa.narrow_sums else 6

    @property
    def _groups(self) -> int:
        return SLICE // self.group

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        codes, scale = quantize(x, 127)
        to.store(codes.to(I8))
        to.store(scale, _SCALE)
        for g in range(self._groups):
            quad = reduce_lanes(
                Value.__add__, codes.shuffle(range(g * self.group, (g + 1) * self.group)), 4
            )
            pairs = quad.shuffle([0, 2]) + quad.shuffle([1, 3])
            whole = pairs.lane(0) + pairs.lane(1)
            start = pairs.to(I16) if self.isa.narrow_sums else whole
            if self.zero:
                to.store(start * -self.zero, _STARTS + g)
            if self.has_minimum:
                to.store((0 - whole).to(F32) * scale, _STARTS + self._groups + g)

    def operands(self, weights: Layout) -> Operands:
        assert isinstance(weights, Quantized)

        def operand(number: int) -> Value:
            if number < _QUADS:
                codes = weights.codes(number)
                return codes ^ 128 * ONES if self.zero == 128 else codes
            minimum, group = divmod(number - _QUADS, self._groups)
            return weights.minimum(group) if minimum else self._scale(weights, group)

        return operand

    def add_block(self, tile: Tile, block: Block) -> None:
        self._add_codes(tile, block)
        for weights, inputs in block.again if self.has_minimum else ():
            for g in range(self._groups, 2 * self._groups):
                sums = (x.load(F32, _STARTS + g, pinned=True) for x in inputs)
                add_outer(self.isa, tile, sums, (operand(_QUADS + g) for operand in weights))

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        isa, quads = self.isa, self.group // 4
        parts: dict[tuple[int, int], Value] = {}
        for g in range(self._groups):
            nothing = constant(I32 * isa.lanes, 0)
            starts = [input_word(isa, x, _STARTS + g) if self.zero else nothing for x in inputs]
            sums = dots(isa, isa.dot, starts, weights, inputs, range(g * quads, (g + 1) * quads))
            scales = [operand(_QUADS + g) for operand in weights]
            for t, x in enumerate(inputs):
                x_scale = x.load(F32, _SCALE, pinned=True) if g == self._groups - 1 else None
                for v, total in enumerate(tile[t]):
                    parts[t, v] = self._add_scaled(parts.get((t, v)), sums[t][v], scales[v])
                    if x_scale is not None:
                        total.value = isa.pin(isa.fma(parts[t, v].to(F32), x_scale, total.value))

    def _add_codes(self, tile: Tile, block: Block) -> None:
        super().add_block(tile, block)

    def _scale(self, weights: Quantized, group: int) -> Value:
        return weights.scale(group)

    def _add_scaled(self, part: Value | None, sums: Value, scale: Value) -> Value:
        dot = self.isa.finish(sums).to(F32)
        return dot * scale if part is None else self.isa.fma(dot, scale, part)


@dataclass(frozen=True)
class FactorArithmetic(ByteArithmetic):
    """For blocks of many slices, on CPUs with narrow sums.

    Widening those sums is a multiplication anyway, so it applies each group's factor. That stands
    in the operands for the scale, in both halves of a lane. The block's `d` is applied once.
    """

    def _add_codes(self, tile: Tile, block: Block) -> None:
        parts = [[Variable(constant(F32 * self.lanes, 0)) for _ in totals] for totals in tile]
        super()._add_codes(parts, block)
        scales = [block.scale(v) for v in range(self.vectors)]
        for totals, own in zip(tile, parts, strict=True):
            for total, part, scale in zip(totals, own, scales, strict=True):
                total.value = self.isa.fma(part.value, scale, total.value)

    def _scale(self, weights: Quantized, group: int) -> Value:
        factor = weights.factor(group)
        halves = (constant(I32 * self.lanes, 1) if factor is None else factor).view(I16)
        return halves.shuffle([half // 2 * 2 for half in range(2 * self.lanes)]).view(I32)

    def _add_scaled(self, part: Value | None, sums: Value, scale: Value) -> Value:
        return self.isa.dot_words(constant(sums.type, 0) if part is None else part, sums, scale)
