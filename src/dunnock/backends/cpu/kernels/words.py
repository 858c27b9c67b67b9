"""Products of float32 weights and inputs that are both rounded to 16 bits."""

from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.trace import F32, I16, I32, Address, Value, Variable, constant
from dunnock.backends.cpu.kernels.arithmetic import Arithmetic, Block, Operands, Tile, input_word
from dunnock.backends.cpu.kernels.layouts import SLICE, Int16, Layout
from dunnock.backends.cpu.kernels.math import (
    absolute,
    lane_sum,
    maximum,
    minimum,
    reduce_lanes,
    round_to_int,
    rsqrt,
)

_PAIRS = SLICE // 2


@dataclass(frozen=True)
class Int16Arithmetic(Arithmetic):
    """Inputs are 32 int16, then the scale of their block. The operands are 16 pairs of codes."""

    input_columns = Int16.columns
    input_size = 2 * SLICE + 4
    operand_count = _PAIRS
    in_place = True

    def store_input(self, to: Address, slices: list[Value]) -> None:
        sizes = reduce(maximum, [absolute(x).view(I32) for x in slices])
        largest = reduce_lanes(maximum, sizes).view(F32)
        scaled = [x * (Int16.limit / maximum(largest, 1e-30)) for x in slices]
        squares = lane_sum(reduce(Value.__add__, [x * x for x in scaled]))
        shrink = minimum(1.0, Int16.length * rsqrt(squares))
        for index, x in enumerate(scaled):
            place = to + index * self.input_size
            place.store(round_to_int(x * shrink).to(I16))
            place.store(largest / (shrink * Int16.limit), _PAIRS)

    def operands(self, weights: Layout) -> Operands:
        assert isinstance(weights, Int16)
        return weights.pair

    def add_block(self, tile: Tile, block: Block) -> None:
        isa = self.isa
        sums = [[Variable(constant(I32 * self.lanes, 0)) for _ in totals] for totals in tile]
        super().add_block(sums, block)
        for v in range(self.vectors):
            scale = block.scale(v)
            for totals, own, x in zip(tile, sums, block.inputs, strict=True):
                part, x_scale = own[v].value.to(F32) * scale, x.load(F32, _PAIRS, pinned=True)
                totals[v].value = isa.pin(isa.fma(part, x_scale, totals[v].value))

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        for pair in range(_PAIRS):
            ws = [operand(pair) for operand in weights]
            for sums, address in zip(tile, inputs, strict=True):
                x = input_word(self.isa, address, pair)
                for sum, w in zip(sums, ws, strict=True):
                    sum.value = self.isa.pin(self.isa.dot_words(sum.value, w, x))
