"""The IQ1, IQ2 and IQ3 types, which store each run of 4 or 8 columns as an index into a grid.

A grid has 256 to 2,048 entries, and each value of an entry is one of a few levels. A CPU that can
permute bytes across a whole vector looks 64 indexes up at once. Any other loads them one by one,
which is quicker than a gather instruction.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    I8,
    I16,
    I32,
    I64,
    Address,
    Value,
    constants,
    embedded,
    joined,
    on_stack,
    select,
    vector_of,
)
from dunnock.backends.cpu.kernels.layouts import (
    ONES,
    Field,
    Quantized,
    bits_of_bytes,
    half_field,
    pick_bytes,
)
from dunnock.formats import quants

_SEGMENT = 128  # entries in one permute
_ODD_PARITY = [128 * (nibble.bit_count() % 2) for nibble in range(16)]


class _Grid(Quantized):
    columns = 256
    unit_scale: ClassVar[float]  # what a code of 1 stands for, as a share of `d`
    level_step: ClassVar[float] = 1  # codes between two levels that differ by 1

    @classmethod
    def is_slow(cls, isa: Isa) -> bool:
        return not isa.permutes_bytes

    @abstractmethod
    def indexes(self, word: int) -> tuple[Value, Value | None]:
        """Four of the slice's indexes, a byte each: their low 8 bits, and the rest if any."""

    def block_scale(self) -> Value:
        return self.half("d") * self.unit_scale

    def levels(self, quad: int) -> Value:
        """The codes of four columns, as the grid has them."""
        levels, entries = quants.grid(type(self).__name__)
        codes = (levels * self.level_step + self.zero).astype(np.uint8)
        index, part = divmod(quad, entries.shape[1] // 4)
        if self.isa.permutes_bytes:
            bits, pair = 16 // entries.shape[1], self._once(self._entry_pair, index // 2)
            starts = [16 * (index % 2) + bits * (4 * part + i) for i in range(4)]
            table = np.resize(np.resize(codes, 1 << bits), 64)  # so higher bits are ignored
            return self.isa.permute(table.tolist(), self.isa.pick_bits(pair, starts))
        if entries.shape[1] == 4:
            return self._loaded(codes[entries], index)
        nibbles = self._loaded(entries[:, :4] | entries[:, 4:] << 4, index)
        codebook = constants(I8, np.resize(codes, 16).tolist())
        return self.isa.look_up(codebook, bits_of_bytes(nibbles, 4 * part, 4))

    def _negated(self, where: Value, quad: int) -> Value:
        magnitudes = self.levels(quad).view(I8)
        return select(where, 2 * self.zero - magnitudes, magnitudes).view(I32)

    def _loaded(self, table: np.ndarray, index: int) -> Value:
        """In each lane, the four bytes of `table` that one of the slice's indexes names."""
        pair: list[Value] = self._once(self._load_two, table.astype(np.uint8).tobytes(), index // 2)
        return pair[index % 2]

    def _load_two(self, table: bytes, pair: int) -> list[Value]:
        """Loads are what limits the speed, so one of them reads two indexes."""
        # Storing all of the slice's indexes first gives the stores time to finish.
        words = range(8 // quants.grid(type(self).__name__)[1].shape[1])
        stored, order, bits = [self._once(self._stored_indexes, word) for word in words][pair // 2]
        start, firsts, seconds = embedded(table), [], []
        for lane in range(self.isa.lanes):
            place = order.index(4 * lane + pair % 2 * 2) // 2
            both = stored.load(I16 if bits == 8 else I32, place, pinned=True).to(I64, unsigned=True)
            firsts.append(start.load(I32, both & (1 << bits) - 1, pinned=True))
            seconds.append(start.load(I32, both >> bits, pinned=True))
        return [vector_of(firsts), vector_of(seconds)]

    def _stored_indexes(self, word: int) -> tuple[Address, list[int], int]:
        """Where a vector of `indexes` is in memory, their order there, and the bits of each."""
        low, high = self.indexes(word)
        order = list(range(low.type.size))
        if high is None:
            return on_stack(low), order, 8
        order.sort(key=lambda byte: byte // 8 % 2)  # as x86 interleaves bytes, 16 at a time
        places = [byte + half for byte in order for half in (0, len(order))]
        return on_stack(joined(low.view(I8), high.view(I8)).shuffle(places)), order, 16

    def _entry_pair(self, pair: int) -> Value:
        """Two entries of 16 bits each."""
        first = pair % 2 * 2
        places = first, 4 + first, first + 1, 5 + first
        return pick_bytes(self._once(self._entry_bytes, pair // 2), places)

    def _entry_bytes(self, word: int) -> list[Value]:
        """The low bytes of four entries, and their high bytes."""
        _, entries = quants.grid(type(self).__name__)
        packed = entries @ (1 << np.arange(0, 16, 16 // entries.shape[1]))
        low, high = self.indexes(word)
        segments = (
            bits_of_bytes(low, 7, 1) if high is None else high << 1 | bits_of_bytes(low, 7, 1)
        )
        found = [low.view(I8)] * 2
        # Each byte holds its index until the turn of its segment, so that masks do the merging.
        for segment, own in enumerate(packed.reshape(-1, _SEGMENT)):
            is_due = segments.view(I8) == segment
            found = [
                select(is_due, self.isa.permute(table.tolist(), x).view(I8), x)
                for x, table in zip(found, (own & 255, own >> 8), strict=True)
            ]
        return found


class _SignedGrid(_Grid):
    """The grid holds magnitudes, and each column has a sign bit of its own."""

    zero = 43

    @abstractmethod
    def signs(self) -> Value:
        """A bit for each of the slice's columns, set if it is negative."""

    def codes(self, quad: int) -> Value:
        own = pick_bytes([self._once(self.signs)], [quad // 2] * 4).view(I8)
        bits = constants(I8, [1 << quad % 2 * 4 + i for i in range(4)] * self.isa.lanes)
        return self._negated(own & bits != 0, quad)

    def _with_parity(self, signs: Value) -> Value:
        """Each byte has seven signs. The eighth makes the number of negative ones even."""
        signs &= 0x7F * ONES
        folded = (signs ^ signs >> 4) & 15 * ONES
        return signs | self.isa.look_up(constants(I8, _ODD_PARITY), folded)


class IQ2_XXS(_SignedGrid):
    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 64))
    unit_scale = 1 / 8

    def indexes(self, word: int) -> tuple[Value, None]:
        return self.word("qs", 2 * self.slice), None

    def signs(self) -> Value:
        return self._with_parity(self.isa.pick_bits(self._signs_and_factor(), (0, 7, 14, 21)))

    def factor(self, group: int) -> Value:
        return self._signs_and_factor() >> 27 | 1

    def _signs_and_factor(self) -> Value:
        return self.unit("qs", 2 * self.slice + 1)


class IQ3_XXS(IQ2_XXS):
    fields = (*IQ2_XXS.fields, Field("scales", 32))
    zero, level_step, unit_scale = 31, 1 / 2, 1 / 2

    def indexes(self, word: int) -> tuple[Value, None]:
        return self.word("qs", 2 * self.slice + word), None

    def _signs_and_factor(self) -> Value:
        return self.unit("scales", self.slice)


class IQ2_XS(_SignedGrid):
    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 64), Field("scales", 8))
    group, unit_scale = 16, 1 / 8

    def indexes(self, word: int) -> tuple[Value, Value]:
        low, high = self._once(self._bytes)
        return low, high & ONES

    def signs(self) -> Value:
        return self._with_parity(self._once(self._bytes)[1] >> 1)

    def factor(self, group: int) -> Value:
        nibble = 2 * self.slice + group
        return _odd(self.unit("scales", nibble // 8), nibble % 8 * 4, 4)

    def _bytes(self) -> list[Value]:
        """The low and high bytes of four 16-bit fields, which each hold an index and 7 signs."""
        words = [self.word("qs", 2 * self.slice + i) for i in range(2)]
        return [pick_bytes(words, range(which, 8, 2)) for which in range(2)]


class IQ2_S(IQ2_XS):
    fields = (
        half_field("d"),
        Field("qs", 32),
        Field("signs", 32),
        Field("qh", 8, spread_bits=2),
        Field("scales", 8),
    )

    def indexes(self, word: int) -> tuple[Value, Value]:
        high = self.unit("qh", self.slice // 4) >> self.slice % 4 * 2
        return self.word("qs", self.slice), high & 3 * ONES

    def signs(self) -> Value:
        return self.word("signs", self.slice)


class IQ3_S(_Grid):
    fields = (
        half_field("d"),
        Field("qs", 64),
        Field("qh", 8, spread_bits=1),
        Field("signs", 32, spread_bits=1),
        Field("scales", 4),
    )
    zero, unit_scale = 15, 1.0

    def indexes(self, word: int) -> tuple[Value, Value]:
        high = self.unit("qh", self.slice // 4) >> self.slice % 4 * 2 + word
        return self.word("qs", 2 * self.slice + word), high & ONES

    def codes(self, quad: int) -> Value:
        return self._negated((self.word("signs", self.slice) << 7 - quad).view(I8) < 0, quad)

    def factor(self, group: int) -> Value:
        return _odd(self.unit("scales"), 4 * self.slice, 4)


class IQ1_S(_Grid):
    """The levels are -1, 0 and 1, and a run of them is moved up or down by an eighth."""

    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 32), Field("qh", 16))
    zero, level_step, unit_scale = 9, 8, 1 / 8
    _HIGH_STRIDE: ClassVar[int] = 3  # bits from the top of one index to the next, in `qh`

    def indexes(self, word: int) -> tuple[Value, Value]:
        high = self.isa.pick_bits(self._qh(), [self._HIGH_STRIDE * i for i in range(4)])
        return self.word("qs", self.slice), high & 7 * ONES

    def codes(self, quad: int) -> Value:
        move: Value = self._once(self._move, self._down_bit(quad))
        return self.levels(quad) + move

    def factor(self, group: int) -> Value:
        return _odd(self._qh(), 12, 3)

    def _down_bit(self, quad: int) -> int:
        return 15

    def _move(self, bit: int) -> Value:
        return ((self._qh() << 31 - bit).shift_signed(31) & -2 * ONES) + ONES

    def _qh(self) -> Value:
        """The slice's 16 bits of it are at the bottom."""
        start: Value | int = self.slice % 2 * 16
        return self.unit("qh", self.slice // 2) >> start


class IQ1_M(IQ1_S):
    fields = (Field("qs", 32), Field("qh", 16), Field("scales", 8))
    group, _HIGH_STRIDE = 16, 4

    def block_scale(self) -> Value:
        """`d` is in the top nibbles of the four 16-bit fields of `scales`."""
        low, high = (self.unit("scales", i) >> 12 & 0xF000F for i in range(2))
        both = low | high << 8
        return self.isa.from_half((both | both >> 12).to(I16)) * self.unit_scale

    def factor(self, group: int) -> Value:
        start = self.slice // 2 % 2 * 16 + self.slice % 2 * 6 + 3 * group
        return _odd(self.unit("scales", self.slice // 4), start, 3)

    def _down_bit(self, quad: int) -> int:
        return quad // 2 * 4 + 3


def _odd(word: Value, start: Value | int, bits: int) -> Value:
    """Twice a field of the word, plus one."""
    return (word >> start & (1 << bits) - 1) << 1 | 1


GRIDS = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
