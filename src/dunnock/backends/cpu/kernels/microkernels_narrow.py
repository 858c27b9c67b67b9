"""Micro-kernels for x86 without VNNI, whose products of bytes are summed in 16 bits.

Widening such a sum is a multiplication, so it can apply a whole factor for nothing. The inputs of
each sum therefore have a step of their own: their `scale` times one of their `factors`.
"""

from dataclasses import dataclass
from functools import cache

from dunnock.backends.cpu.jit.structs import Operands, Struct
from dunnock.backends.cpu.jit.trace import F32, I8, I16, I32, Address, Value, constant, joined
from dunnock.backends.cpu.kernels.layouts import ONES, SLICE, BlockLayout, Quantized
from dunnock.backends.cpu.kernels.math import (
    absolute,
    lane_sum,
    maximum,
    quantize,
    reduce_lanes,
    round_to_int,
)
from dunnock.backends.cpu.kernels.microkernels import MicroKernel, Tile

_QUADS = SLICE // 4


class _DotFactored(MicroKernel):
    tokens = 4

    @property
    def weights(self) -> Struct:
        return Struct(values=(I32 * self.lanes, self.columns // 4), scale=(F32 * self.lanes, 1))


@dataclass(frozen=True)
class DotWholeBytes(_DotFactored):
    """For codes that are whole signed bytes.

    Codes are moved up to run from 0 to 255, so a 16-bit sum has room only for inputs whose positive
    ones add up to 128 at most, and likewise the negative ones. Each sum takes four columns: two
    adjacent ones, and the two that are 16 further on. Those four inputs get a step of their own,
    which keeps them within that bound.

    A bell curve is rounded about as finely as by one step for all 32, and an outlier coarsens only
    three other inputs.
    """

    inputs = Struct(
        values=(I32, _QUADS), factors=(I32, _QUADS // 2), start=(I32, 1), scale=(F32, 1)
    )
    _REACH = 126  # rounding four inputs adds at most 2
    _LARGEST_FACTOR = 4096  # with twice this, a slice's sum could pass 31 bits

    def store_input(self, to: Address, slices: list[Value]) -> None:
        def sums(x: Value) -> Value:
            """Over each of the eight groups."""
            halves = reduce_lanes(Value.__add__, x, 16)
            return halves.shuffle(range(0, 16, 2)) + halves.shuffle(range(1, 16, 2))

        [x] = slices
        reach = (sums(absolute(x)) + absolute(sums(x))) * 0.5  # the larger of the two totals
        inverse = self._REACH / maximum(reach, 1e-30)
        codes = round_to_int(x * inverse.shuffle([lane // 2 % 8 for lane in range(SLICE)]))
        # The step that fits the codes best takes away a quarter of the squared error.
        rounded = codes.to(F32)
        steps = sums(x * rounded) / maximum(sums(rounded * rounded), 1.0)
        factors, scale = quantize(steps, self._LARGEST_FACTOR)
        self.inputs.store(to, "values", codes.to(I8))
        self.inputs.store(to, "factors", factors.to(I16))
        self.inputs.store(to, "start", lane_sum(sums(codes) * factors) * -128)
        self.inputs.store(to, "scale", scale)

    def decode(self, stored: BlockLayout) -> Operands:
        assert isinstance(stored, Quantized) and stored.group == SLICE
        return Operands(values=lambda quad: stored.codes(quad) ^ 128 * ONES, scale=stored.scale)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        isa, zero, half = self.isa, constant(I32 * self.lanes, 0), _QUADS // 2
        sums = [[x.start().broadcast(self.lanes)] * len(weights) for x in inputs]
        for first in range(half):
            held = {quad: [w.values(quad) for w in weights] for quad in (first, first + half)}
            for t, x in enumerate(inputs):
                narrow = [zero] * len(weights)
                for quad, ws in held.items():
                    own = x.values(quad).broadcast(self.lanes)
                    narrow = [isa.pin(isa.dot(n, w, own)) for n, w in zip(narrow, ws, strict=True)]
                factors = x.factors(first).broadcast(self.lanes)
                sums[t] = [
                    isa.pin(isa.dot_words(sum, n, factors))
                    for sum, n in zip(sums[t], narrow, strict=True)
                ]
        self.add_scaled(tile, sums, (w.scale(0) for w in weights), inputs)


@dataclass(frozen=True)
class DotTwoBits(_DotFactored):
    """For Q2_0, where decoding costs as much as multiplying.

    Every other quad's codes are masked where they lie, two bits up, which saves two shifts in
    three. The sums of the remaining quads come first, and are then shifted to match. One pair of
    sums covers 64 columns: the first two of each quad, and the last two. Each is at most
    4 * 2 * 127 * 32 in size, which fits.
    """

    inputs = Struct(values=(I32, 2 * _QUADS), factors=(I32, 1), start=(I32, 1), scale=(F32, 1))
    columns = input_columns = 2 * SLICE
    _LARGEST_FACTOR = 16384

    def store_input(self, to: Address, slices: list[Value]) -> None:
        x = joined(*slices)
        sizes = reduce_lanes(maximum, absolute(x).view(I32), 4)
        largest = maximum(sizes.shuffle([0, 2]), sizes.shuffle([1, 3])).view(F32)
        inverse = 127 / maximum(largest, 1e-30)
        codes = round_to_int(x * inverse.shuffle([lane // 2 % 2 for lane in range(self.columns)]))
        quad = reduce_lanes(Value.__add__, codes, 4)
        factors, scale = quantize(largest, self._LARGEST_FACTOR)
        self.inputs.store(to, "values", codes.to(I8))
        self.inputs.store(to, "factors", factors.to(I16))
        self.inputs.store(to, "start", (0 - quad.shuffle([0, 2]) - quad.shuffle([1, 3])).to(I16))
        self.inputs.store(to, "scale", scale * (1 / (4 * 127)))

    def decode(self, stored: BlockLayout) -> Operands:
        def word(index: int) -> Value:
            return stored.word("qs", 4 * stored.slice + index)

        high = cache(lambda index: word(index) >> 4)

        def codes(quad: int) -> Value:
            return (high if quad & 2 else word)(quad // 4) & (12 if quad & 1 else 3) * ONES

        return Operands(values=codes, scale=lambda _: stored.block_scale())

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        isa, zero, quads = self.isa, constant(I32 * self.lanes, 0), self.columns // 4
        sums = [[x.start().broadcast(self.lanes)] * len(weights) for x in inputs]
        sums = self.dots(isa.dot, sums, weights, inputs, range(0, quads, 2))
        sums = [[(sum.view(I16) << 2).view(I32) for sum in own] for own in sums]
        sums = self.dots(isa.dot, sums, weights, inputs, range(1, quads, 2))
        for t, x in enumerate(inputs):
            factors = x.factors().broadcast(self.lanes)
            sums[t] = [isa.dot_words(zero, sum, factors) for sum in sums[t]]
        self.add_scaled(tile, sums, (w.scale(0) for w in weights), inputs)
