"""The ways to multiply a slice of weights by a slice of a token's inputs.

Integer sums are exact, so only the order of the float operations that follow them matters, and
that is the same for every tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I16,
    I32,
    Address,
    Value,
    Variable,
    constant,
    select,
)
from dunnock.backends.cpu.kernels.layouts import SLICE, Layout, Quantized
from dunnock.backends.cpu.kernels.math import add_outer, quantize

WIDEST_INPUT = 128  # the most `input_columns`: a row is read in whole runs of those

Operands = Callable[[int], Value]  # one vector of rows: an operand by its number, asked in order
Tile = Sequence[Sequence[Variable]]  # [tokens][vectors]
Slices = Iterator[tuple[list[Operands], list[Address]]]  # a loop: each one's weights and inputs


class Block(NamedTuple):
    """One block of a panel, beside the inputs of a tile's tokens."""

    slices: Slices  # the pass that must be made, since it also fetches what follows
    again: Slices
    scale: Callable[[int], Value]  # `d`, for a vector of rows
    inputs: list[Address]  # each token's, of the first slice


@dataclass(frozen=True)
class Arithmetic(ABC):
    isa: Isa

    columns: ClassVar[int] = SLICE  # in one `accumulate`
    input_columns: ClassVar[int] = SLICE  # in one `store_input`
    in_place: ClassVar[bool] = False  # whether the operands are the stored words, with no decoding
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
    def stored_size(self) -> int:
        """Bytes for `input_columns` of one token."""
        return self.input_columns // self.columns * self.input_size

    @property
    @abstractmethod
    def operand_count(self) -> int: ...

    @property
    def operands_size(self) -> int:
        return 4 * self.lanes * self.operand_count

    @abstractmethod
    def store_input(self, to: Address, slices: list[Value]) -> None:
        """Store `input_columns` floats, given 32 at a time."""

    @abstractmethod
    def operands(self, weights: Layout) -> Operands:
        """The vectors that `accumulate` wants from these weights."""

    @abstractmethod
    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        """Add each vector of rows times each token's inputs to its total."""

    def add_block(self, tile: Tile, block: Block) -> None:
        for weights, inputs in block.slices:
            self.accumulate(tile, weights, inputs)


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
            add_outer(self.isa, tile, xs, (operand(column) for operand in weights))


@dataclass(frozen=True)
class BFloatArithmetic(Arithmetic):
    """Inputs are bfloat16, like the weights. The operands are 16 pairs of columns."""

    input_size = 2 * SLICE
    operand_count = SLICE // 2
    in_place = True
    vectors = FloatArithmetic.vectors

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        bits = x.view(I32)
        nearest = select(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        to.store((nearest >> 16).to(I16))

    def operands(self, weights: Layout) -> Operands:
        return lambda number: weights.word("pairs", number)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        for pair in range(self.operand_count):
            ws = [operand(pair) for operand in weights]
            for totals, address in zip(tile, inputs, strict=True):
                x = input_word(self.isa, address, pair)
                for total, w in zip(totals, ws, strict=True):
                    total.value = self.isa.pin(self.isa.dot_bfloat(total.value, w, x))


@dataclass(frozen=True)
class WordArithmetic(Arithmetic):
    """For whole signed bytes, on CPUs whose byte products saturate.

    Inputs are 32 int16, each quad in the order 0, 2, 1, 3, then their scale. The operands are 16
    pairs of codes in that order, then the scale.
    """

    input_size = 2 * SLICE + 4
    operand_count = 17

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        codes, scale = quantize(x, 32767)
        to.store(codes.to(I16).shuffle([q + i for q in range(0, SLICE, 4) for i in (0, 2, 1, 3)]))
        to.store(scale, 16)

    def operands(self, weights: Layout) -> Operands:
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
        sums = dots(isa, isa.dot_words, starts, weights, inputs, range(16))
        for v, operand in enumerate(weights):
            scale = operand(16)
            for t, x in enumerate(inputs):
                part = sums[t][v].to(F32) * scale
                tile[t][v].value = isa.pin(
                    isa.fma(part, x.load(F32, 16, pinned=True), tile[t][v].value)
                )


def input_word(isa: Isa, address: Address, index: int) -> Value:
    return address.load(I32, index, pinned=True).broadcast(isa.lanes)


def dots(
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
            x = input_word(isa, address, word)
            sums[t] = [isa.pin(dot(sum, w, x)) for sum, w in zip(sums[t], ws, strict=True)]
    return sums
