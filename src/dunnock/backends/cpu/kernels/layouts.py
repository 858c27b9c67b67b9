"""How each storage type lies in memory, and how a kernel reads it.

A matrix is cut into panels of a few vectors' worth of rows, and a lane is one row. Within a panel
the file's blocks follow each other, each with its fields in the file's order, but transposed: a
field's first unit (1, 2 or 4 bytes) for every row of the panel, then its second, and so on. So a
packed matrix has exactly the file's size, and a lane decodes its row as the file format says.

A block's units are then spread round-robin over a few planes, which lie one after the other. So a
panel is read as that many streams at once, which gets up to 30% more bandwidth from memory.

Kernels see each layout as slices of 32 columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, cycle, islice
from typing import Any, ClassVar, NamedTuple

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Address,
    Value,
    constants,
    joined,
    select,
)

SLICE = 32
ONES = 0x01010101  # times a byte, that byte in all four places


class Field(NamedTuple):
    name: str
    size: int  # bytes in one row's block
    unit: int = 4  # bytes that stay together
    # Stored codes of this many bits run in column order. They are moved at load so that shifting
    # a word by `bits * i` leaves four adjacent columns at the bottom of its four bytes.
    spread_bits: int = 0


def half_field(name: str) -> Field:
    return Field(name, 2, unit=2)


class PanelPlanes:
    """Where the units of a panel's block are. Offsets and sizes are in bytes."""

    def __init__(self, fields: tuple[Field, ...], rows: int, count: int) -> None:
        self.rows = rows
        self.sizes = [0] * count  # of a block's share of each plane
        self.places: dict[Field, list[tuple[int, int]]] = {}  # each unit's plane and offset
        planes = cycle(range(count))
        for field in fields:
            self.places[field] = []
            for plane in islice(planes, field.size // field.unit):
                self.places[field].append((plane, self.sizes[plane]))
                self.sizes[plane] += field.unit * rows

    def place(self, block: list[Address], field: Field, index: Value | int) -> Address:
        """Where a unit is, for the panel's first row. A traced `index` needs a single plane."""
        if isinstance(index, int):
            plane, offset = self.places[field][index]
            return block[plane] + offset
        [only], (_, first) = block, self.places[field][0]
        return only + first + index.to(I64, unsigned=True) * (field.unit * self.rows)

    def starts(self, matrix: Address, blocks: Value) -> list[Address]:
        """Where each plane starts, in a matrix of this many blocks."""
        return [matrix + blocks * before for before in accumulate([0, *self.sizes[:-1]])]

    def step(self, block: list[Address], blocks: Value) -> list[Address]:
        return [share + blocks * size for share, size in zip(block, self.sizes, strict=True)]


class BlockLayout(ABC):
    """A storage type. An instance decodes one slice of one vector of rows."""

    fields: ClassVar[tuple[Field, ...]]
    columns: ClassVar[int] = SLICE  # in a block

    def __init__(
        self, isa: Isa, planes: PanelPlanes, block: list[Address], row: Value | int, slice: Any
    ) -> None:
        """The vector starts at `row` of its panel. `slice` is an int, unless `is_slow`."""
        self.isa, self.slice = isa, slice
        self._planes, self._block, self._row = planes, block, row
        self._once = cache(lambda decode, *index: decode(*index))  # for what columns share

    @classmethod
    def size(cls) -> int:
        """Bytes in one row's block."""
        return sum(field.size for field in cls.fields)

    @classmethod
    def is_slow(cls, isa: Isa) -> bool:
        """Whether decoding costs more than multiplying. Then `slice` may be a traced int32."""
        return False

    def unit(self, name: str, index: Value | int = 0, pinned: bool = False) -> Value:
        [field] = (field for field in self.fields if field.name == name)
        place = self._planes.place(self._block, field, index) + self._row * field.unit
        return place.load({1: I8, 2: I16, 4: I32}[field.unit] * self.isa.lanes, pinned=pinned)

    def word(self, name: str, index: Value | int = 0) -> Value:
        return self.unit(name, index, pinned=True)

    def half(self, name: str) -> Value:
        return self.isa.from_half(self.unit(name))

    def block_scale(self) -> Value:
        return self.half("d")

    @abstractmethod
    def column(self, index: int) -> Value:
        """One of the slice's columns, as float32."""

    def store_row(self, to: Address) -> None:
        """Write the slice as float32, where the vector is a single row."""
        for index in range(SLICE):
            to.store(self.column(index), index)


class Float32(BlockLayout):
    fields = (Field("values", 128),)

    def column(self, index: int) -> Value:
        return self.word("values", index).view(F32)


class BFloat16(BlockLayout):
    fields = (Field("pairs", 64),)

    def column(self, index: int) -> Value:
        pair = self.word("pairs", index // 2)
        return (pair & 0xFFFF0000 if index % 2 else pair << 16).view(F32)


class Float16(BlockLayout):
    fields = (Field("values", 64, unit=2),)

    def column(self, index: int) -> Value:
        return self.isa.from_half(self.word("values", index))


class Int16(BlockLayout):
    """Not a file's type: float32 weights, rounded at load to a scale and 16-bit codes.

    Inputs are rounded alike. A block's codes, as a vector, are at most `length` long before they
    are rounded. So by the Cauchy-Schwarz inequality, the dot product of two fits an int32.
    """

    fields = (Field("d", 4), Field("pairs", 256))
    columns = 128
    limit = 32767
    length = 46300  # rounding adds under 6, and the root of 2**31 is 46340

    def block_scale(self) -> Value:
        return self.word("d").view(F32)

    def column(self, index: int) -> Value:
        scale: Value = self._once(self.block_scale)
        pair: Value = self._once(self.word, "pairs", (self.slice * SLICE + index) // 2)
        return (pair if index % 2 else pair << 16).shift_signed(16).to(F32) * scale


class Quantized(BlockLayout):
    """weight = scale * (code - zero) - minimum, with a scale and minimum for each group.

    A group's scale is the block's `d`, times a small whole `factor` if the type has one.

    Codes run from 0 to at most twice `zero`, or to 15 if that is 0. `signed` layouts have codes
    that are whole signed bytes instead.
    """

    zero: ClassVar[int] = 0
    group: ClassVar[int] = SLICE
    signed: ClassVar[bool] = False
    has_minimum: ClassVar[bool] = False

    @abstractmethod
    def codes(self, quad: int) -> Value:
        """Columns `4 * quad` and the next three, a byte each."""

    def factor(self, group: int) -> Value | None:
        return None

    def scale(self, group: int) -> Value:
        factor = self.factor(group)
        return self.block_scale() if factor is None else factor.to(F32) * self.block_scale()

    def minimum(self, group: int) -> Value:
        raise NotImplementedError

    def column(self, index: int) -> Value:
        scale: Value = self._once(self.scale, index // self.group)
        minimum = self._once(self.minimum, index // self.group) if self.has_minimum else 0.0
        code = _signed_byte(self._once(self.codes, index // 4), index % 4)
        return (code - self.zero).to(F32) * scale - minimum

    def store_row(self, to: Address) -> None:
        for quad in range(SLICE // 4):
            to.store(self.codes(quad), quad)
        groups = [to.load(I8 * self.group, group) for group in range(SLICE // self.group)]
        for group, codes in enumerate(groups):
            minimum = self.minimum(group) if self.has_minimum else 0.0
            to.store((codes - self.zero).to(F32) * self.scale(group) - minimum, group)


def bits_of_bytes(word: Value, start: int, count: int, to: int = 0) -> Value:
    """From each byte, `count` bits from bit `start`, moved to bit `to`."""
    moved = word >> start - to if start >= to else word << to - start
    return moved & ((1 << count) - 1 << to) * ONES


def _signed_byte(word: Value, index: int) -> Value:
    return (word << 24 - 8 * index).shift_signed(24)


def byte_of(word: Value, index: int, bits: int = 8) -> Value:
    return word >> 8 * index & (1 << bits) - 1


def pick_bytes(words: Sequence[Value], places: Sequence[int]) -> Value:
    """In each lane, these four of the bytes of one or two words."""
    first, *others = (word.view(I8) for word in words)
    size = first.type.lanes
    order = [lane + place // 4 * size + place % 4 for lane in range(0, size, 4) for place in places]
    return (joined(first, *others) if others else first).shuffle(order).view(I32)


class Q8_0(Quantized):
    fields = (half_field("d"), Field("qs", 32))
    signed = True

    def codes(self, quad: int) -> Value:
        return self.word("qs", quad)


class Q4_0(Quantized):
    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 16))
    zero = 8

    def codes(self, quad: int) -> Value:
        return bits_of_bytes(self.word("qs", 4 * self.slice + quad % 4), quad // 4 * 4, 4)


class Q4_1(Q4_0):
    fields = (half_field("d"), half_field("m"), Field("qs", 16))
    zero, has_minimum = 0, True

    def minimum(self, group: int) -> Value:
        return self.half("m") * -1.0


class Q5_0(Q4_0):
    fields: ClassVar[tuple[Field, ...]] = (
        half_field("d"),
        Field("qh", 4, spread_bits=1),
        Field("qs", 16),
    )
    zero = 16

    def codes(self, quad: int) -> Value:
        return super().codes(quad) | bits_of_bytes(self.word("qh"), quad, 1, to=4)


class Q5_1(Q5_0):
    fields = (half_field("d"), half_field("m"), Field("qh", 4, spread_bits=1), Field("qs", 16))
    has_minimum = True

    def minimum(self, group: int) -> Value:
        return self.half("d") * -float(self.zero) - self.half("m")


class Q4_K(Quantized):
    fields: ClassVar[tuple[Field, ...]] = (
        *(half_field("d"), half_field("dmin"), Field("scales", 12)),
        Field("qs", 128),
    )
    columns, has_minimum = 256, True

    def codes(self, quad: int) -> Value:
        return bits_of_bytes(self.word("qs", self.slice // 2 * 8 + quad), self.slice % 2 * 4, 4)

    def factor(self, group: int) -> Value:
        return self._six_bits(0)

    def minimum(self, group: int) -> Value:
        return self._six_bits(1).to(F32) * self.half("dmin")

    def _six_bits(self, which: int) -> Value:
        word = self.unit("scales", which)
        if self.slice >= 4:
            word = bits_of_bytes(self.unit("scales", 2), 4 * which, 4) | bits_of_bytes(
                word, 6, 2, to=4
            )
        return byte_of(word, self.slice % 4, 6)


class Q5_K(Q4_K):
    fields = (*Q4_K.fields[:3], Field("qh", 32), Field("qs", 128))
    zero = 16

    def codes(self, quad: int) -> Value:
        return super().codes(quad) | bits_of_bytes(self.word("qh", quad), self.slice, 1, to=4)

    def minimum(self, group: int) -> Value:
        return super().minimum(group) - self.scale(group) * float(self.zero)


class Q6_K(Quantized):
    fields = (Field("ql", 128), Field("qh", 64), Field("scales", 16), half_field("d"))
    columns, zero, group = 256, 32, 16

    def codes(self, quad: int) -> Value:
        half, quarter = divmod(self.slice, 4)
        low = bits_of_bytes(
            self.word("ql", 16 * half + quarter % 2 * 8 + quad), quarter // 2 * 4, 4
        )
        return low | bits_of_bytes(self.word("qh", 8 * half + quad), 2 * quarter, 2, to=4)

    def factor(self, group: int) -> Value:
        word, byte = divmod(2 * self.slice + group, 4)
        return _signed_byte(self.unit("scales", word), byte)


class Q2_K(Quantized):
    fields = (Field("scales", 16), Field("qs", 64), half_field("d"), half_field("dmin"))
    columns, group, has_minimum = 256, 16, True

    def codes(self, quad: int) -> Value:
        return bits_of_bytes(self.word("qs", self.slice // 4 * 8 + quad), self.slice % 4 * 2, 2)

    def factor(self, group: int) -> Value:
        return self._nibble(group, 0)

    def minimum(self, group: int) -> Value:
        return self._nibble(group, 4).to(F32) * self.half("dmin")

    def _nibble(self, group: int, shift: int) -> Value:
        word, byte = divmod(2 * self.slice + group, 4)
        return byte_of(self.unit("scales", word) >> shift, byte, 4)


class Q3_K(Quantized):
    fields = (Field("hmask", 32), Field("qs", 64), Field("scales", 12), half_field("d"))
    columns, zero, group = 256, 4, 16

    def codes(self, quad: int) -> Value:
        low = bits_of_bytes(self.word("qs", self.slice // 4 * 8 + quad), self.slice % 4 * 2, 2)
        return low | bits_of_bytes(self.word("hmask", quad), self.slice, 1, to=2)

    def factor(self, group: int) -> Value:
        word, byte = divmod(2 * self.slice + group, 4)
        low = bits_of_bytes(self.unit("scales", word % 2), word // 2 * 4, 4)
        six_bits = byte_of(low | bits_of_bytes(self.unit("scales", 2), 2 * word, 2, to=4), byte)
        return six_bits - 32


class IQ4_NL(Q4_0):
    zero, signed = 0, True
    _CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def codes(self, quad: int) -> Value:
        return self.isa.look_up(constants(I8, self._CODEBOOK), super().codes(quad))


class IQ4_XS(IQ4_NL):
    fields = (half_field("d"), half_field("scales_h"), Field("scales_l", 4), Field("qs", 128))
    columns = 256

    def factor(self, group: int) -> Value:
        low: Value = self.unit("scales_l") >> 4 * self.slice & 15
        high: Value = self.unit("scales_h").to(I32) >> 2 * self.slice & 3
        return (low | high << 4) - 32


class MXFP4(Q4_0):
    """Codes are twice the 4-bit floats, which makes them whole. The scale is a power of two."""

    fields: ClassVar[tuple[Field, ...]] = (Field("e", 1, unit=1), Field("qs", 16))
    zero = 12
    _CODEBOOK = constants(
        I8, [12 + sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12)]
    )

    def codes(self, quad: int) -> Value:
        return self.isa.look_up(self._CODEBOOK, super().codes(quad))

    def block_scale(self) -> Value:
        return (self.unit("e").to(I32, unsigned=True) << 23).view(F32) * 0.5


class NVFP4(MXFP4):
    """Each group's scale is an 8-bit float, whose NaN counts as 0."""

    fields = (Field("scales", 4), Field("qs", 32))
    columns, group = 64, 16

    def codes(self, quad: int) -> Value:
        word = self.word("qs", 4 * self.slice + quad // 4 * 2 + quad % 2)
        return self.isa.look_up(self._CODEBOOK, bits_of_bytes(word, quad // 2 % 2 * 4, 4))

    def scale(self, group: int) -> Value:
        byte = byte_of(self.unit("scales"), 2 * self.slice + group)
        return self.isa.from_half(select(byte == 127, 0, (byte & 127) << 7).to(I16)) * 128.0


class Q1_0(Quantized):
    fields = (half_field("d"), Field("qs", 16, unit=1))
    columns, zero = 128, 1

    def codes(self, quad: int) -> Value:
        bits = self.word("qs", 4 * self.slice + quad // 2).to(I32) >> quad % 2 * 4 & 15
        return bits * 0x408102 & 2 * ONES  # the product has bit i at place 8 * i + 1


class Q2_0(Quantized):
    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 16, spread_bits=2))
    columns, zero = 64, 1

    def codes(self, quad: int) -> Value:
        return bits_of_bytes(self.word("qs", 2 * self.slice + quad // 4), quad % 4 * 2, 2)


class Q2_0_G128(Q2_0):
    fields = (half_field("d"), Field("qs", 32, spread_bits=2))
    columns = 128


class TQ2_0(Quantized):
    fields = (Field("qs", 64), half_field("d"))
    columns, zero = 256, 1
    codes = Q2_K.codes


class TQ1_0(Quantized):
    """A byte is a fraction of 256, whose first digits in base 3 are codes."""

    fields: ClassVar[tuple[Field, ...]] = (Field("qs", 48), Field("qh", 4), half_field("d"))
    columns, zero = 256, 1
    # `qs` has two runs of bytes. Columns take a run's first digits, then its second, up to five.
    _FIRST_RUN: ClassVar[int] = 32

    def codes(self, quad: int) -> Value:
        column, run = self.slice * SLICE + 4 * quad, self._FIRST_RUN
        if column < 5 * run:
            digit, byte = divmod(column, run)
        elif column < 15 * run // 2:
            digit, byte = divmod(column - 5 * run, run // 2)
            byte += run
        else:  # the last columns have four digits of each byte of `qh`
            size, first = self.fields[1].size, column - 15 * run // 2
            word = pick_bytes([self.word("qh").to(I32)], [i % size for i in range(4)])
            return self._digits(word, [(first + i) // size for i in range(4)])
        return self._digits(self.word("qs", byte // 4), [digit] * 4)

    def _digits(self, word: Value, places: list[int]) -> Value:
        powers = constants(I8, [3**place for place in places] * self.isa.lanes)
        fractions = word.view(I8) * powers ^ 128  # as signed bytes, from -128
        first, second = ((fractions >= third).to(I8, unsigned=True) for third in (-42, 43))
        return (first + second).view(I32)


class PTQ1_0(TQ1_0):
    fields = (Field("qs", 24), half_field("qh"), half_field("d"))
    columns, _FIRST_RUN = 128, 16


BLOCKS = (
    *(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4),
    *(Q1_0, Q2_0, Q2_0_G128, TQ2_0, TQ1_0, PTQ1_0),
)
