"""The values that each block type can hold, and the candidates that a search tries.

A weight is `scale * level + offset`. A *block* shares one scale and offset. In the K types and
IQ4_XS those are small integers, times float16 *units* that a *superblock* of 256 weights shares.
"""

from dataclasses import dataclass

import numpy as np

SUPERBLOCK = 256
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Grid:
    size: int  # weights in a block
    low: int  # the lowest level
    high: int
    has_offset: bool = False
    multiples: tuple[int, int] | None = None  # the range of a scale or offset, in units
    is_nonlinear: bool = False  # its levels are `NONLINEAR_LEVELS`, and not every integer

    def candidates(self) -> np.ndarray:
        """The places among the levels at which to try a block's extremes, as float32.

        With an offset, a row has the places of the smallest and the largest weight. Without one,
        it has the place of the weight that is farthest from zero. A place past the last level
        clips that weight, and rounds all the others more finely.
        """
        if self.has_offset:
            insets = np.linspace(-0.6, min(0.04 * self.high, 0.9), 6)
            places = [(first, self.high - last) for first in insets for last in insets]
            return np.array(places, np.float32)
        step = NONLINEAR_LEVELS[1] - self.low if self.is_nonlinear else 1
        ends = [
            sign * np.linspace(max(0.84 * end, end - 6 * step), end + step, count)
            for sign, end, count in ((-1, -self.low, 16), (1, self.high, 12))
        ]
        return np.concatenate(ends).astype(np.float32)[:, None]


GRIDS = {
    "Q4_0": Grid(32, -8, 7),
    "Q5_0": Grid(32, -16, 15),
    "Q8_0": Grid(32, -127, 127),
    "Q4_1": Grid(32, 0, 15, has_offset=True),
    "Q5_1": Grid(32, 0, 31, has_offset=True),
    "Q2_K": Grid(16, 0, 3, has_offset=True, multiples=(0, 15)),
    "Q3_K": Grid(16, -4, 3, multiples=(-32, 31)),
    "Q4_K": Grid(32, 0, 15, has_offset=True, multiples=(0, 63)),
    "Q5_K": Grid(32, 0, 31, has_offset=True, multiples=(0, 63)),
    "Q6_K": Grid(16, -32, 31, multiples=(-128, 127)),
    "IQ4_NL": Grid(32, -127, 113, is_nonlinear=True),
    "IQ4_XS": Grid(32, -127, 113, multiples=(-32, 31), is_nonlinear=True),
}
