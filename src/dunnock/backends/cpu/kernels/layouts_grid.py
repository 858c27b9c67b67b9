"""The IQ1, IQ2 and IQ3 types, which store each run of 4 or 8 columns as an index into a grid.

A grid has 256 to 2,048 entries, and each value of an entry is one of a few levels. A CPU that can
permute bytes across a whole vector looks 64 indexes up at once. Any other gathers them one by one.
"""

from abc import abstractmethod
from functools import cache
from typing import ClassVar

import numpy as np

from dunnock.backends.cpu.jit.trace import I8, I16, I32, Value, constants, gather, select
from dunnock.backends.cpu.kernels.layouts import (
    ONES,
    Field,
    Quantized,
    bits_of_bytes,
    byte_of,
    half_field,
    pick_bytes,
)

_SEGMENT = 128  # entries in one permute
_ODD_PARITY = [128 * (nibble.bit_count() % 2) for nibble in range(16)]


@cache
def _grid(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """The levels, and which of them each entry's values have: [entries, 4 or 8]."""
    import gguf  # which is slow, and needed only to compile a kernel

    form = getattr(gguf.quants, kind)
    form.init_grid()
    levels = np.array(form.grid_map)
    return levels, levels.searchsorted(form.grid.reshape(form.grid_shape))


class _Grid(Quantized):
    columns = 256
    unit_scale: ClassVar[float]  # what a code of 1 stands for, as a share of `d`
    level_step: ClassVar[int] = 1  # codes between two levels that differ by 1

    @abstractmethod
    def indexes(self, word: int) -> tuple[Value, Value | None]:
        """Four of the slice's indexes, a byte each: their low 8 bits, and the rest if any."""

    def block_scale(self) -> Value:
        return self.half("d") * self.unit_scale

    def levels(self, quad: int) -> Value:
        """The codes of four columns, as the grid has them."""
        levels, entries = _grid(type(self).__name__)
        codes = np.resize(levels * self.level_step + self.zero, 64).tolist()  # which repeats them
        index, part = divmod(quad, entries.shape[1] // 4)
        if not self.isa.permutes_bytes:
            nibbles = bits_of_bytes(self._once(self._gathered, index), 4 * part, 4)
            return self.isa.look_up(constants(I8, codes[:16]), nibbles)
        bits, pair = 16 // entries.shape[1], self._once(self._entry_pair, index // 2)
        starts = [16 * (index % 2) + bits * (4 * part + i) for i in range(4)]
        table = [codes[byte % (1 << bits)] for byte in range(64)]  # it ignores the bits above
        return self.isa.permute(table, self.isa.pick_bits(pair, starts))

    def _gathered(self, index: int) -> Value:
        """An entry, whose first four values are in the low nibbles and any others in the high."""
        _, entries = _grid(type(self).__name__)
        nibbles = entries[:, :4] | (entries[:, 4:] << 4 if entries.shape[1] > 4 else 0)
        low, high = self._once(self.indexes, index // 4)
        number = byte_of(low, index % 4)
        number = number if high is None else number | byte_of(high, index % 4) << 8
        return gather(nibbles.astype(np.uint8).tobytes(), number)

    def _entry_pair(self, pair: int) -> Value:
        """Two entries of 16 bits each."""
        first = pair % 2 * 2
        places = first, 4 + first, first + 1, 5 + first
        return pick_bytes(self._once(self._entry_bytes, pair // 2), places)

    def _entry_bytes(self, word: int) -> list[Value]:
        """The low bytes of four entries, and their high bytes."""
        _, entries = _grid(type(self).__name__)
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

    signed = True

    @abstractmethod
    def signs(self) -> Value:
        """A bit for each of the slice's columns, set if it is negative."""

    def codes(self, quad: int) -> Value:
        own = pick_bytes([self._once(self.signs)], [quad // 2] * 4).view(I8)
        bits = constants(I8, [1 << quad % 2 * 4 + i for i in range(4)] * self.isa.lanes)
        magnitudes = self.levels(quad).view(I8)
        return select(own & bits != 0, 2 * self.zero - magnitudes, magnitudes).view(I32)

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
    unit_scale = 1 / 4

    def indexes(self, word: int) -> tuple[Value, None]:
        return self.word("qs", 2 * self.slice + word), None

    def _signs_and_factor(self) -> Value:
        return self.unit("scales", self.slice)


class IQ2_XS(_SignedGrid):
    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 64), Field("scales", 8))
    group, unit_scale = 16, 1 / 8

    def indexes(self, word: int) -> tuple[Value, Value]:
        return self._once(self._bytes, 0), self._once(self._bytes, 1) & ONES

    def signs(self) -> Value:
        return self._with_parity(self._once(self._bytes, 1) >> 1)

    def factor(self, group: int) -> Value:
        nibble = 2 * self.slice + group
        return _odd(self.unit("scales", nibble // 8), nibble % 8 * 4, 4)

    def _bytes(self, which: int) -> Value:
        """Of four 16-bit fields, which each hold an index and seven signs."""
        words = [self._once(self.word, "qs", 2 * self.slice + i) for i in range(2)]
        return pick_bytes(words, range(which, 8, 2))


class IQ2_S(IQ2_XS):
    fields = (
        half_field("d"),
        Field("qs", 32),
        Field("signs", 32),
        Field("qh", 8),
        Field("scales", 8),
    )

    def indexes(self, word: int) -> tuple[Value, Value]:
        starts = [self.slice % 4 * 8 + 2 * i for i in range(4)]
        high = self.isa.pick_bits(self.unit("qh", self.slice // 4), starts)
        return self.word("qs", self.slice), high & 3 * ONES

    def signs(self) -> Value:
        return self.word("signs", self.slice)


class IQ3_S(_SignedGrid):
    fields = (
        half_field("d"),
        Field("qs", 64),
        Field("qh", 8),
        Field("signs", 32),
        Field("scales", 4),
    )
    zero, signed, unit_scale = 15, False, 1.0

    def indexes(self, word: int) -> tuple[Value, Value]:
        starts = [self.slice % 4 * 8 + 4 * word + i for i in range(4)]
        high = self.isa.pick_bits(self.unit("qh", self.slice // 4), starts)
        return self.word("qs", 2 * self.slice + word), high & ONES

    def signs(self) -> Value:
        return self.word("signs", self.slice)

    def factor(self, group: int) -> Value:
        return _odd(self.unit("scales"), 4 * self.slice, 4)


class IQ1_S(_Grid):
    """The levels are -1, 0 and 1, and a run of them is moved up or down by an eighth."""

    fields: ClassVar[tuple[Field, ...]] = (half_field("d"), Field("qs", 32), Field("qh", 16))
    zero, level_step, unit_scale = 9, 8, 1 / 8
    _HIGH_STRIDE: ClassVar[int] = 3  # bits from the top of one index to the next, in `qh`

    def indexes(self, word: int) -> tuple[Value, Value]:
        starts = [self.slice % 2 * 16 + self._HIGH_STRIDE * i for i in range(4)]
        high = self.isa.pick_bits(self.unit("qh", self.slice // 2), starts)
        return self.word("qs", self.slice), high & 7 * ONES

    def codes(self, quad: int) -> Value:
        move: Value = self._once(self._move, self._down_bit(quad))
        return self.levels(quad) + move

    def factor(self, group: int) -> Value:
        return _odd(self.unit("qh", self.slice // 2), self.slice % 2 * 16 + 12, 3)

    def _down_bit(self, quad: int) -> int:
        return 15

    def _move(self, bit: int) -> Value:
        down = self.unit("qh", self.slice // 2) << 31 - bit - self.slice % 2 * 16
        return (down.shift_signed(31) & -2 * ONES) + ONES


class IQ1_M(IQ1_S):
    fields = (Field("qs", 32), Field("qh", 16), Field("scales", 8))
    group, _HIGH_STRIDE = 16, 4

    def block_scale(self) -> Value:
        """`d` is in the top nibbles of the four 16-bit fields of `scales`."""
        low, high = (self.unit("scales", i) >> 12 & 0xF000F for i in range(2))
        both = low | high << 8
        return self.isa.from_half((both | both >> 12).to(I16)) * self.unit_scale

    def factor(self, group: int) -> Value:
        half, place = divmod(2 * self.slice + group, 4)
        return _odd(self.unit("scales", half // 2), half % 2 * 16 + 3 * place, 3)

    def _down_bit(self, quad: int) -> int:
        return quad // 2 * 4 + 3


def _odd(word: Value, start: int, bits: int) -> Value:
    """Twice a field of the word, plus one."""
    return (word >> start & (1 << bits) - 1) << 1 | 1


GRIDS = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
