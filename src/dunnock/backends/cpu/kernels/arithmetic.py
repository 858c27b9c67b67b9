"""The ways to multiply a slice of weights by a slice of a token's inputs.

Integer sums are exact, so only the order of the float operations that follow them matters, and
that is the same for every tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    I16,
    I32,
    Address,
    Value,
    Variable,
    constant,
    select,
)
from dunnock.backends.cpu.kernels.layouts import ONES, SLICE, Int16, Layout, Quantized
from dunnock.backends.cpu.kernels.math import fold, outer_sum, quantize

Operands = Callable[[int], Value]  # one vector of rows: an operand by its number, asked in order
Tile = Sequence[Sequence[Variable]]  # [tokens][vectors]


@dataclass(frozen=True)
class Arithmetic(ABC):
    isa: Isa

    columns: ClassVar[int] = SLICE  # in one `accumulate`
    vectors: ClassVar[int] = 2  # of rows, in a tile and so in a panel
    token_group: ClassVar[int] = 144  # whose inputs stay in the L2 cache while all panels pass

    @property
    def lanes(self) -> int:
        """Rows in a vector."""
        return self.isa.lanes

    @property
    def tokens(self) -> int:
        """In a tile."""
        return 6

    @property
    @abstractmethod
    def input_size(self) -> int:
        """Bytes for `columns` of one token."""

    @property
    @abstractmethod
    def operand_count(self) -> int: ...

    @property
    def operands_size(self) -> int:
        return 4 * self.lanes * self.operand_count

    @abstractmethod
    def store_input(self, to: Address, slices: list[Value]) -> None:
        """Store `columns` floats, given 32 at a time."""

    @abstractmethod
    def operands(self, weights: Layout) -> Operands:
        """The vectors that `accumulate` wants from these weights."""

    @abstractmethod
    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        """Add each vector of rows times each token's inputs to its total."""


@dataclass(frozen=True)
class FloatArithmetic(Arithmetic):
    """Inputs are float32. The operands are the 32 columns."""

    input_size = 4 * SLICE
    operand_count = SLICE
    vectors = 4  # with fewer, one token's multiply-adds would wait for each other

    @property
    def tokens(self) -> int:
        return self.isa.registers * 3 // 4 // self.vectors

    def store_input(self, to: Address, slices: list[Value]) -> None:
        to.store(slices[0])

    def operands(self, weights: Layout) -> Operands:
        columns = weights.weights()
        return lambda number: next(columns)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        for column in range(SLICE):
            xs = (x.load(F32, column, pinned=True) for x in inputs)
            outer_sum(self.isa, tile, xs, (operand(column) for operand in weights))


@dataclass(frozen=True)
class BFloatArithmetic(Arithmetic):
    """Inputs are bfloat16, like the weights. The operands are 16 pairs of columns."""

    input_size = 2 * SLICE
    operand_count = SLICE // 2
    vectors = FloatArithmetic.vectors

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        bits = x.view(I32)
        nearest = select(x.equals(x), bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        to.store((nearest >> 16).to(I16))

    def operands(self, weights: Layout) -> Operands:
        return lambda number: weights.word("pairs", number)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        for pair in range(self.operand_count):
            ws = [operand(pair) for operand in weights]
            for totals, address in zip(tile, inputs, strict=True):
                x = _word(self.isa, address, pair)
                for total, w in zip(totals, ws, strict=True):
                    total.value = self.isa.pin(self.isa.dot_bfloat(total.value, w, x))


@dataclass(frozen=True)
class ByteArithmetic(Arithmetic):
    """Inputs are 32 int8, their scale, and for each group a sum to start from and their own sum.

    The sum to start from takes `zero` off every code. The operands are 8 quads of codes, then
    each group's scale, then each group's minimum.
    """

    zero: int
    group: int
    has_minimum: bool

    _SCALE, _STARTS = 8, 9  # places in an input, in words

    @property
    def input_size(self) -> int:
        return 4 * (self._STARTS + 2 * self._groups)

    @property
    def operand_count(self) -> int:
        return 8 + self._groups * (1 + self.has_minimum)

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
        to.store(scale, self._SCALE)
        for g in range(self._groups):
            quad = fold(Value.__add__, codes.pick(range(g * self.group, (g + 1) * self.group)), 4)
            pairs = quad.pick([0, 2]) + quad.pick([1, 3])
            whole = pairs.lane(0) + pairs.lane(1)
            start = pairs.to(I16) if self.isa.narrow_sums else whole
            if self.zero:
                to.store(start * -self.zero, self._STARTS + g)
            if self.has_minimum:
                to.store((0 - whole).to(F32), self._STARTS + self._groups + g)

    def operands(self, weights: Layout) -> Operands:
        assert isinstance(weights, Quantized)

        def operand(number: int) -> Value:
            if number < 8:
                codes = weights.codes(number)
                return codes ^ 128 * ONES if self.zero == 128 else codes
            minimum, group = divmod(number - 8, self._groups)
            return weights.minimum(group) if minimum else weights.scale(group)

        return operand

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        isa, quads = self.isa, self.group // 4
        parts: dict[tuple[int, int], Value] = {}
        for g in range(self._groups):
            nothing = constant(I32 * isa.lanes, 0)
            starts = [_word(isa, x, self._STARTS + g) if self.zero else nothing for x in inputs]
            sums = _dots(isa, isa.dot, starts, weights, inputs, range(g * quads, (g + 1) * quads))
            for v, operand in enumerate(weights):
                scale = operand(8 + g)
                minimum = operand(8 + self._groups + g) if self.has_minimum else None
                for t, x in enumerate(inputs):
                    dot = isa.finish(sums[t][v]).to(F32)
                    part = isa.fma(dot, scale, parts[t, v]) if g else dot * scale
                    if minimum is not None:
                        less = x.load(F32, self._STARTS + self._groups + g, pinned=True)
                        part = isa.fma(minimum, less, part)
                    parts[t, v] = part
                    if g == self._groups - 1:
                        x_scale = x.load(F32, self._SCALE, pinned=True)
                        tile[t][v].value = isa.pin(isa.fma(part, x_scale, tile[t][v].value))


@dataclass(frozen=True)
class WordArithmetic(Arithmetic):
    """For `Int16`, and for whole signed bytes on CPUs whose byte products saturate.

    Inputs are 32 int16, each quad in the order 0, 2, 1, 3, then their scale. The operands are 16
    pairs of codes in that order, then the scale.
    """

    limit: int  # of the inputs

    input_size = 2 * SLICE + 4
    operand_count = 17

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        codes, scale = quantize(x, self.limit)
        to.store(codes.to(I16).pick([q + i for q in range(0, SLICE, 4) for i in (0, 2, 1, 3)]))
        to.store(scale, 16)

    def operands(self, weights: Layout) -> Operands:
        if isinstance(weights, Int16):
            return lambda number: weights.word("pairs", number) if number < 16 else weights.scale()
        assert isinstance(weights, Quantized)
        quads: dict[int, Value] = {}

        def operand(number: int) -> Value:
            if number == 16:
                return weights.scale(0)
            if number % 2 == 0:
                quads[number // 2] = weights.codes(number // 2).view(I16)
            quad = quads[number // 2]
            return (quad if number % 2 else quad << 8).shift_signed(8).view(I32)

        return operand

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        isa = self.isa
        starts = [constant(I32 * isa.lanes, 0)] * len(inputs)
        sums = _dots(isa, isa.dot_words, starts, weights, inputs, range(16))
        for v, operand in enumerate(weights):
            scale = operand(16)
            for t, x in enumerate(inputs):
                part = sums[t][v].to(F32) * scale
                tile[t][v].value = isa.pin(
                    isa.fma(part, x.load(F32, 16, pinned=True), tile[t][v].value)
                )


def _word(isa: Isa, address: Address, index: int) -> Value:
    return address.load(I32, index, pinned=True).spread(isa.lanes)


def _dots(
    isa: Isa,
    dot: Callable[[Value, Value, Value], Value],
    starts: list[Value],
    weights: list[Operands],
    inputs: list[Address],
    words: range,
) -> list[list[Value]]:
    """[tokens][vectors]: integer dot products over these words of both sides."""
    sums = [[start] * len(weights) for start in starts]
    for word in words:
        ws = [operand(word) for operand in weights]
        for t, address in enumerate(inputs):
            x = _word(isa, address, word)
            sums[t] = [isa.pin(dot(sum, w, x)) for sum, w in zip(sums[t], ws, strict=True)]
    return sums
