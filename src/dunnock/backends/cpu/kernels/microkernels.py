"""Micro-kernels: the ways to multiply a slice of weights by a slice of some tokens' inputs.

Each describes its inputs and its decoded weights as a `Struct`, and computes on their operands by
name. Whether an operand is decoded on the spot or loaded from scratch memory is up to the driver.

Integer sums are exact, so only the order of the float operations that follow them matters, and
that is the same for every tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import ClassVar, NamedTuple

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.structs import Operands, Struct
from dunnock.backends.cpu.jit.trace import (
    F32,
    I16,
    I32,
    Address,
    Type,
    Value,
    Variable,
    constant,
    select,
)
from dunnock.backends.cpu.kernels.layouts import SLICE, BlockLayout, Int16, Quantized
from dunnock.backends.cpu.kernels.math import (
    absolute,
    add_outer,
    lane_sum,
    maximum,
    minimum,
    quantize,
    reduce_lanes,
    round_to_int,
    rsqrt,
)

WIDEST_INPUT = 128  # the largest `input_columns`; a row is read in whole runs of that many
_PAIRS = SLICE // 2

Tile = Sequence[Sequence[Variable]]  # accumulators, [tokens][vectors of rows]
# A loop over slices, which gives the operands of each vector of rows and of each token.
Slices = Iterator[tuple[list[Operands], list[Operands]]]


class BlockOperands(NamedTuple):
    """One block of a panel, and the inputs of a tile's tokens for its columns."""

    slices: Slices  # a micro-kernel must run this loop, since it also prefetches
    slices_again: Slices  # a second pass, for those that need one
    scale: Callable[[int], Value]  # the block's `d`, for a vector of rows
    inputs: list[Operands]  # each token's, for the first slice


@dataclass(frozen=True)
class MicroKernel(ABC):
    isa: Isa

    columns: ClassVar[int] = SLICE  # in one `accumulate`
    input_columns: ClassVar[int] = SLICE  # in one `store_input`
    in_place: ClassVar[bool] = False  # whether `decode` only loads, so that staging gains nothing
    streamed_tiles: ClassVar[int] = 2  # with more tiles of tokens than this, staging pays
    vectors: ClassVar[int] = 2  # of rows, in a tile and so in a panel
    token_group: ClassVar[int] = 144  # whose inputs stay in the L2 cache while all panels pass
    token_multiple: ClassVar[int] = 1  # a tile is filled up to this with copies of its last token

    @property
    def lanes(self) -> int:
        """Rows in a vector."""
        return self.isa.lanes

    @property
    def tokens(self) -> int:
        """The most tokens in a tile."""
        return 6

    @property
    def for_batches(self) -> "MicroKernel":
        """The micro-kernel for tiles of several tokens. It has the same inputs and results."""
        return self

    @property
    @abstractmethod
    def inputs(self) -> Struct:
        """How `columns` of one token are stored."""

    @property
    @abstractmethod
    def weights(self) -> Struct:
        """What `decode` gives. It includes `values`, among whose loads the driver prefetches."""

    @property
    def stored_size(self) -> int:
        """Bytes for `input_columns` of one token."""
        return self.input_columns // self.columns * self.inputs.size

    @abstractmethod
    def store_input(self, to: Address, slices: list[Value]) -> None:
        """Store `input_columns` floats, given 32 at a time."""

    @abstractmethod
    def decode(self, stored: BlockLayout) -> Operands:
        """The operands of one slice of one vector of rows. Each is decoded when it is used."""

    @abstractmethod
    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        """Add each vector of rows times each token's inputs to its accumulator."""

    def add_block(self, tile: Tile, block: BlockOperands) -> None:
        for weights, inputs in block.slices:
            self.accumulate(tile, weights, inputs)

    def swap_order(self, tile: Tile) -> None:
        """Turn sums from their order in memory into that of the accumulators, or back."""
        return

    def zeros(self, element: Type, tokens: int) -> Tile:
        zero = constant(element * self.lanes, 0)
        return [[Variable(zero) for _ in range(self.vectors)] for _ in range(tokens)]

    def dots(
        self,
        dot: Callable[[Value, Value, Value], Value],
        starts: list[list[Value]],
        weights: list[Operands],
        inputs: list[Operands],
        words: range,
    ) -> list[list[Value]]:
        """`starts`, [tokens][vectors], plus the dot products over these words of both sides."""
        sums = list(starts)
        for word in words:
            ws = [w.values(word) for w in weights]
            for t, token in enumerate(inputs):
                x = token.values(word).broadcast(self.lanes)
                sums[t] = [self.isa.pin(dot(sum, w, x)) for sum, w in zip(sums[t], ws, strict=True)]
        return sums

    def add_scaled(
        self, tile: Tile, sums: list[list[Value]], scales: Iterable[Value], inputs: list[Operands]
    ) -> None:
        """Add whole `sums`, times the scales of each vector and of each token, to the tile."""
        for v, scale in enumerate(scales):
            for t, x in enumerate(inputs):
                part = sums[t][v].to(F32) * scale
                tile[t][v].value = self.isa.pin(self.isa.fma(part, x.scale(), tile[t][v].value))


@dataclass(frozen=True)
class DotFloat32(MicroKernel):
    """Decodes any layout to float32, and does not round the inputs."""

    inputs = Struct(values=(F32, SLICE))
    vectors = 4  # with fewer, one token's multiply-adds would wait for each other

    @property
    def weights(self) -> Struct:
        return Struct(values=(F32 * self.lanes, SLICE))

    @property
    def tokens(self) -> int:
        return self.isa.registers * 3 // 4 // self.vectors

    def store_input(self, to: Address, slices: list[Value]) -> None:
        to.store(slices[0])

    def decode(self, stored: BlockLayout) -> Operands:
        return Operands(values=stored.column)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        for column in range(SLICE):
            xs, ws = (x.values(column) for x in inputs), (w.values(column) for w in weights)
            add_outer(self.isa, tile, xs, ws)


class _DotStored(MicroKernel):
    """For weights that are multiplied as they are stored, in their layout's last field."""

    in_place = True
    _words: ClassVar[int] = _PAIRS  # in a slice

    @property
    def weights(self) -> Struct:
        return Struct(values=(I32 * self.lanes, self._words))

    def decode(self, stored: BlockLayout) -> Operands:
        name, first = stored.fields[-1].name, stored.slice * self._words
        return Operands(values=lambda word: stored.word(name, first + word))

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        starts = [[total.value for total in totals] for totals in tile]
        for t, sums in enumerate(self.dots(self._dot, starts, weights, inputs, range(self._words))):
            for v, sum in enumerate(sums):
                tile[t][v].value = sum

    def _dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        dot = self.isa.dot_bfloat if sums.type.is_float else self.isa.dot_words
        return dot(sums, weights, inputs)


@dataclass(frozen=True)
class DotBFloat16(_DotStored):
    """Rounds the inputs to bfloat16, like the weights."""

    inputs = Struct(values=(I32, _PAIRS))
    vectors = DotFloat32.vectors

    def store_input(self, to: Address, slices: list[Value]) -> None:
        [x] = slices
        bits = x.view(I32)
        nearest = select(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)  # or else NaN
        to.store((nearest >> 16).to(I16))


@dataclass(frozen=True)
class DotInt16(_DotStored):
    """For the `Int16` layout. Inputs are rounded alike, and each slice holds its block's scale."""

    inputs = Struct(values=(I32, _PAIRS), scale=(F32, 1))
    input_columns = Int16.columns

    def store_input(self, to: Address, slices: list[Value]) -> None:
        sizes = reduce(maximum, [absolute(x).view(I32) for x in slices])
        largest = reduce_lanes(maximum, sizes).view(F32)
        scaled = [x * (Int16.limit / maximum(largest, 1e-30)) for x in slices]
        squares = lane_sum(reduce(Value.__add__, [x * x for x in scaled]))
        shrink = minimum(1.0, Int16.length * rsqrt(squares))
        for index, x in enumerate(scaled):
            at = to + index * self.inputs.size
            self.inputs.store(at, "values", round_to_int(x * shrink).to(I16))
            self.inputs.store(at, "scale", largest / (shrink * Int16.limit))

    def add_block(self, tile: Tile, block: BlockOperands) -> None:
        starts = (self._start(x).broadcast(self.lanes) for x in block.inputs)
        sums = [[Variable(start) for _ in range(self.vectors)] for start in starts]
        super().add_block(sums, block)
        scales = map(block.scale, range(self.vectors))
        self.add_scaled(tile, [[x.value for x in own] for own in sums], scales, block.inputs)

    def _start(self, inputs: Operands) -> Value:
        return constant(I32, 0)


@dataclass(frozen=True)
class DotWidenedInt8(MicroKernel):
    """Widens codes that are whole signed bytes to int16, for CPUs that cannot multiply bytes.

    Each value is a pair of columns. Four adjacent columns come in the order 0, 2, 1, 3.
    """

    streamed_tiles = 12  # widening is cheap, and staged codes take twice the cache
    inputs = Struct(values=(I32, _PAIRS), scale=(F32, 1))

    @property
    def weights(self) -> Struct:
        return Struct(values=(I32 * self.lanes, _PAIRS), scale=(F32 * self.lanes, 1))

    def store_input(self, to: Address, slices: list[Value]) -> None:
        codes, scale = quantize(slices[0], 32767)
        order = [quad + i for quad in range(0, SLICE, 4) for i in (0, 2, 1, 3)]
        self.inputs.store(to, "values", codes.to(I16).shuffle(order))
        self.inputs.store(to, "scale", scale)

    def decode(self, stored: BlockLayout) -> Operands:
        assert isinstance(stored, Quantized) and stored.group == SLICE
        quads = cache(lambda quad: stored.codes(quad).view(I16))

        def pair(index: int) -> Value:
            quad = quads(index // 2)
            return (quad if index % 2 else quad << 8).shift_signed(8).view(I32)

        return Operands(values=pair, scale=stored.scale)

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        isa, zeros = self.isa, [constant(I32 * self.lanes, 0)] * len(weights)
        sums = self.dots(isa.dot_words, [zeros] * len(inputs), weights, inputs, range(_PAIRS))
        self.add_scaled(tile, sums, (w.scale(0) for w in weights), inputs)
