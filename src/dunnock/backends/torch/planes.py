"""Quantized blocks, unpacked without loss into the planes that one kernel reads.

    weight = scale * group scale * level - minimum * group minimum

A code's level is `code - zero`, or its entry in the format's codebook.

Each factor is an array of its own, with a row for each row of the matrix, so that a tile of it is
adjacent in memory. A format leaves out those that it has no use for.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dunnock.formats import quants

FIRST_SCALE = 16  # where a codebook's scales begin, if it has any


class Planes(NamedTuple):
    low: torch.Tensor  # int32: the codes' low bits in column order, from each word's lowest bit
    high: torch.Tensor | None = None  # int32: their other bits, likewise
    scales: torch.Tensor | None = None  # one for each block: float16, or uint8 for the codebook's
    group_scales: torch.Tensor | None = None  # int8, one for each group
    minima: torch.Tensor | None = None  # float16, one for each block
    group_minima: torch.Tensor | None = None  # int8, one for each group


class _Fields(NamedTuple):
    """Bytes, with a row for each block."""

    codes: torch.Tensor  # one for each column
    scales: torch.Tensor
    group_scales: torch.Tensor | None = None
    minima: torch.Tensor | None = None
    group_minima: torch.Tensor | None = None


class Format(NamedTuple):
    fields: Callable[[torch.Tensor], _Fields]  # of [blocks, bytes] as GGUF stores them
    low: int  # bits of a code
    high: int
    zero: int = 0
    group: int = 32  # columns that share every factor
    levels: tuple[float, ...] = ()  # of the codes, if they need a codebook
    byte_scales: bool = False  # a scale is a byte, whose value is in the codebook too


def unpack(blocks: torch.Tensor, form: Format, rows: int) -> Planes:
    """`blocks` is [blocks, bytes], and holds whole rows."""
    codes, *factors = form.fields(blocks)
    low = _packed(codes & (1 << form.low) - 1, form.low)
    high = _packed(codes >> form.low, form.high) if form.high else None
    scale_type = torch.uint8 if form.byte_scales else torch.float16
    types = (torch.int32, torch.int32, scale_type, torch.int8, torch.float16, torch.int8)
    return Planes(
        *(
            None if plane is None else plane.flatten().clone().view(dtype).view(rows, -1)
            for plane, dtype in zip((low, high, *factors), types, strict=True)
        )
    )


@cache
def bytes_per_weight(kind: str) -> float:
    values, size = quants.block_size(kind)
    planes = unpack(torch.zeros((1, size), dtype=torch.uint8), FORMATS[kind], 1)
    return sum(int(plane.nbytes) for plane in planes if plane is not None) / values


def codebook(kind: str) -> quants.Floats:
    """The format's levels, followed by the value of each byte if its scales are bytes."""
    levels = np.array(FORMATS[kind].levels, np.float32)
    if not FORMATS[kind].byte_scales:
        return levels
    # A block starts with a scale, and code 1 has level 1, so these blocks decode to their scales.
    blocks = np.full((256, quants.block_size(kind)[1]), 0x11, np.uint8)
    blocks[:, 0] = np.arange(256)
    return np.concatenate([levels, quants.decode(blocks, kind)[:, 0]])


def _shifts(bits: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes.reshape(-1, 8 // bits) << _shifts(bits, codes)).sum(1, dtype=torch.uint8)


def _split(stored: torch.Tensor, bits: int, run: int = 1) -> torch.Tensor:
    """Codes of `bits`: the lowest of each of `run` bytes, then the next of the same bytes."""
    runs = stored.reshape(len(stored), -1, 1, run)
    return (runs >> _shifts(bits, stored)[:, None] & (1 << bits) - 1).flatten(1)


def _negated(halves: torch.Tensor) -> torch.Tensor:
    return torch.stack([halves[:, 0], halves[:, 1] ^ 0x80], 1)


def _five_bits(b: torch.Tensor) -> torch.Tensor:
    return _split(b[:, 4:], 4, 16) | _split(b[:, :4], 1) << 4


def _k_fields(b: torch.Tensor, codes: torch.Tensor) -> _Fields:
    """Q4_K and Q5_K have eight scales and eight minima of six bits."""
    first, second, third = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1)
    minima = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1)
    return _Fields(codes, b[:, :2], scales, b[:, 2:4], minima)


def _q2_k(b: torch.Tensor) -> _Fields:
    codes = _split(b[:, 16:80], 2, 32)
    return _Fields(codes, b[:, 80:82], b[:, :16] & 15, b[:, 82:], b[:, :16] >> 4)


def _q3_k(b: torch.Tensor) -> _Fields:
    codes = _split(b[:, 32:96], 2, 32) | _split(b[:, :32], 1, 32) << 2
    scales = _split(b[:, 96:104], 4, 8) | _split(b[:, 104:108], 2, 4) << 4
    return _Fields(codes, b[:, 108:], scales - 32)


def _q5_k(b: torch.Tensor) -> _Fields:
    return _k_fields(b, _split(b[:, 48:], 4, 32) | _split(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: torch.Tensor) -> _Fields:
    codes = _split(b[:, :128], 4, 64) | _split(b[:, 128:192], 2, 32) << 4
    return _Fields(codes, b[:, 208:], b[:, 192:208])


def _iq4_xs(b: torch.Tensor) -> _Fields:
    scales = _split(b[:, 4:8], 4) | _split(b[:, 2:4], 2) << 4
    return _Fields(_split(b[:, 8:], 4, 16), b[:, :2], scales - 32)


def _q4_0(b: torch.Tensor) -> _Fields:
    return _Fields(_split(b[:, 2:], 4, 16), b[:, :2])


def _q4_1(b: torch.Tensor) -> _Fields:
    return _Fields(_split(b[:, 4:], 4, 16), b[:, :2], minima=_negated(b[:, 2:4]))


def _q5_1(b: torch.Tensor) -> _Fields:
    return _Fields(_five_bits(b[:, 4:]), b[:, :2], minima=_negated(b[:, 2:4]))


def _q2_0(b: torch.Tensor) -> _Fields:
    return _Fields(_split(b[:, 2:], 2), b[:, :2])


def _tq2_0_g128(b: torch.Tensor) -> _Fields:
    codes = _split(b[:, :32], 2)
    return _Fields(codes.masked_fill(codes == 3, 1), b[:, 32:])


def _trits(b: torch.Tensor, *runs: int) -> _Fields:
    """A byte is a fraction of 256 with five digits in base 3, or four in the last of the `runs`.

    The first digit of each byte of a run comes first.
    """
    *parts, scales = b.split([*runs, 2], 1)
    codes = [
        (part * 3**digit).short() * 3 >> 8  # the first multiplication wraps, as a byte
        for part, digits in zip(parts, (5, 5, 4), strict=True)
        for digit in range(digits)
    ]
    return _Fields(torch.cat(codes, 1).byte(), scales)


def _mxfp4(b: torch.Tensor) -> _Fields:
    return _Fields(_split(b[:, 1:], 4, 16), b[:, :1])


def _nvfp4(b: torch.Tensor) -> _Fields:
    return _Fields(_split(b[:, 4:], 4, 8), b[:, :4])


# IQ1, IQ2 and IQ3 store four or eight weights as the number of a point on a grid. Here each weight
# gets a code of its own: the rank of its value among the grid's, with its sign in the bit above.


@cache
def _grid(kind: str, place: torch.device) -> torch.Tensor:
    return torch.from_numpy(quants.grid(kind)[1]).byte().to(place)


def _points(kind: str, low: torch.Tensor, high: torch.Tensor | None = None) -> torch.Tensor:
    """The codes of the points whose numbers have these `low` bytes and `high` bits."""
    numbers = low.int() if high is None else high.int() << 8 | low
    return _grid(kind, low.device)[numbers].flatten(1)


def _runs(stored: torch.Tensor, size: int, bits: int) -> torch.Tensor:
    """The lowest four runs of `bits` in each number of `size` bytes."""
    numbers = stored.flatten().clone().view({2: torch.int16, 4: torch.int32}[size])
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=stored.device)
    return (numbers[:, None] >> shifts & (1 << bits) - 1).byte().view(len(stored), -1)


def _signs(sevens: torch.Tensor) -> torch.Tensor:
    """Eight signs for every seven bits: the last makes the number of negative ones even."""
    bits = _split(sevens, 1).unflatten(1, (-1, 8))
    bits[..., 7] = bits.sum(2) & 1
    return bits.flatten(1)


def _iq1(
    points: torch.Tensor, lowered: torch.Tensor, scales: torch.Tensor, group_scales: torch.Tensor
) -> _Fields:
    """A group's levels are -1, 0 and 1, all raised by an eighth, or else all `lowered` by one.

    Negating both the points and the scale of a lowered group makes it a raised one.
    """
    points = points.view(*lowered.shape, -1)
    codes, odd = torch.where(lowered[..., None], 2 - points, points), 2 * group_scales + 1
    return _Fields(codes, scales, torch.where(lowered, -odd, odd))


def _iq1_s(b: torch.Tensor) -> _Fields:
    points, top = _points("IQ1_S", b[:, 2:34], _runs(b[:, 34:], 2, 3)), b[:, 35::2] >> 4
    return _iq1(points, top > 7, b[:, :2], top & 7)


def _iq1_m(b: torch.Tensor) -> _Fields:
    high, group_scales = _split(b[:, 32:48], 4), _runs(b[:, 48:], 2, 3).repeat_interleave(2, 1)
    points, scales = _points("IQ1_M", b[:, :32], high & 7), _packed(b[:, 49::2] >> 4, 4)
    return _iq1(points, high > 7, scales, group_scales)


def _iq2_xxs(b: torch.Tensor) -> _Fields:
    points, rest = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    codes = _points("IQ2_XXS", points) | _signs(_runs(rest, 4, 7)) << 2
    return _Fields(codes, b[:, :2], 2 * (rest[..., 3] >> 4) + 1)


def _iq2_xs(b: torch.Tensor) -> _Fields:
    low, rest = b[:, 2:66:2], b[:, 3:66:2]
    codes = _points("IQ2_XS", low, rest & 1) | _signs(rest >> 1) << 2
    return _Fields(codes, b[:, :2], 2 * _split(b[:, 66:], 4) + 1)


def _iq2_s(b: torch.Tensor) -> _Fields:
    codes = _points("IQ2_S", b[:, 2:34], _split(b[:, 66:74], 2)) | _split(b[:, 34:66], 1) << 2
    return _Fields(codes, b[:, :2], 2 * _split(b[:, 74:], 4) + 1)


def _iq3_xxs(b: torch.Tensor) -> _Fields:
    codes = _points("IQ3_XXS", b[:, 2:66]) | _signs(_runs(b[:, 66:], 4, 7)) << 3
    return _Fields(codes, b[:, :2], 2 * (b[:, 69::4] >> 4) + 1)


def _iq3_s(b: torch.Tensor) -> _Fields:
    codes = _points("IQ3_S", b[:, 2:66], _split(b[:, 66:74], 1)) | _split(b[:, 74:106], 1) << 3
    return _Fields(codes, b[:, :2], 2 * _split(b[:, 106:], 4) + 1)


def _signed(*magnitudes: float) -> tuple[float, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


_FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ1 = (-0.875, 0.125, 1.125)
_IQ2 = _signed(1, 3.125, 5.375, 0)  # the fourth code is never used
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

FORMATS = {
    "Q8_0": Format(lambda b: _Fields(b[:, 2:] ^ 0x80, b[:, :2]), 8, 0, zero=128),
    "Q4_0": Format(_q4_0, 4, 0, zero=8),
    "Q4_1": Format(_q4_1, 4, 0),
    "Q5_0": Format(lambda b: _Fields(_five_bits(b[:, 2:]), b[:, :2]), 4, 1, zero=16),
    "Q5_1": Format(_q5_1, 4, 1),
    "Q2_K": Format(_q2_k, 2, 0, group=16),
    "Q3_K": Format(_q3_k, 2, 1, zero=4, group=16),
    "Q4_K": Format(lambda b: _k_fields(b, _split(b[:, 16:], 4, 32)), 4, 0),
    "Q5_K": Format(_q5_k, 4, 1),
    "Q6_K": Format(_q6_k, 4, 2, zero=32, group=16),
    "IQ1_S": Format(_iq1_s, 2, 0, levels=_IQ1),
    "IQ1_M": Format(_iq1_m, 2, 0, group=8, levels=_IQ1),
    "IQ2_XXS": Format(_iq2_xxs, 2, 1, levels=_IQ2),
    "IQ2_XS": Format(_iq2_xs, 2, 1, group=16, levels=_IQ2),
    "IQ2_S": Format(_iq2_s, 2, 1, group=16, levels=_IQ2),
    "IQ3_XXS": Format(_iq3_xxs, 4, 0, levels=_signed(1, 3, 5, 7, 9, 11, 13, 15.5)),
    "IQ3_S": Format(_iq3_s, 4, 0, levels=_signed(1, 3, 5, 7, 9, 11, 13, 15)),
    "IQ4_NL": Format(_q4_0, 4, 0, levels=_IQ4),
    "IQ4_XS": Format(_iq4_xs, 4, 0, levels=_IQ4),
    "MXFP4": Format(_mxfp4, 4, 0, levels=_FP4, byte_scales=True),
    "NVFP4": Format(_nvfp4, 4, 0, group=16, levels=_FP4, byte_scales=True),
    # Its codes stand for -1 and 1, which the kernel knows from their having one bit.
    "Q1_0": Format(lambda b: _Fields(_split(b[:, 2:], 1), b[:, :2]), 1, 0, zero=1, group=128),
    "Q2_0": Format(_q2_0, 2, 0, zero=1, group=64),
    "Q2_0_G128": Format(_q2_0, 2, 0, zero=1, group=128),
    "TQ1_0": Format(lambda b: _trits(b, 32, 16, 4), 2, 0, zero=1, group=128),
    "PTQ1_0": Format(lambda b: _trits(b, 16, 8, 2), 2, 0, zero=1, group=128),
    "TQ2_0": Format(lambda b: _Fields(_split(b[:, :64], 2, 32), b[:, 64:]), 2, 0, 1, group=128),
    "TQ2_0_G128": Format(_tq2_0_g128, 2, 0, zero=1, group=128),
}
