"""Quantized blocks, unpacked without loss into the planes that one kernel reads.

    weight = scale * group scale * (code - zero) - minimum * group minimum

Each factor is an array of its own, with a row for each row of the matrix, so that a tile of it is
adjacent in memory. A format leaves out those that it has no use for.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

# The values of IQ4's codes.
CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Planes(NamedTuple):
    low: torch.Tensor  # int32: the codes' low bits in column order, from each word's lowest bit
    high: torch.Tensor | None = None  # int32: their other bits, likewise
    scales: torch.Tensor | None = None  # float16, one for each block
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
    zero: int
    group: int = 32  # columns that share every factor
    codebook: bool = False


def unpack(blocks: torch.Tensor, form: Format, rows: int) -> Planes:
    """`blocks` is [blocks, bytes], and holds whole rows."""
    codes, *factors = form.fields(blocks)
    low = _packed(codes & (1 << form.low) - 1, form.low)
    high = _packed(codes >> form.low, form.high) if form.high else None
    types = (torch.int32, torch.int32, torch.float16, torch.int8, torch.float16, torch.int8)
    return Planes(
        *(
            None if plane is None else plane.flatten().clone().view(dtype).view(rows, -1)
            for plane, dtype in zip((low, high, *factors), types, strict=True)
        )
    )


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


FORMATS = {
    "Q8_0": Format(lambda b: _Fields(b[:, 2:] ^ 0x80, b[:, :2]), 8, 0, zero=128),
    "Q4_0": Format(_q4_0, 4, 0, zero=8),
    "Q4_1": Format(_q4_1, 4, 0, zero=0),
    "Q5_0": Format(lambda b: _Fields(_five_bits(b[:, 2:]), b[:, :2]), 4, 1, zero=16),
    "Q5_1": Format(_q5_1, 4, 1, zero=0),
    "Q2_K": Format(_q2_k, 2, 0, zero=0, group=16),
    "Q3_K": Format(_q3_k, 2, 1, zero=4, group=16),
    "Q4_K": Format(lambda b: _k_fields(b, _split(b[:, 16:], 4, 32)), 4, 0, zero=0),
    "Q5_K": Format(_q5_k, 4, 1, zero=0),
    "Q6_K": Format(_q6_k, 4, 2, zero=32, group=16),
    "IQ4_NL": Format(_q4_0, 4, 0, zero=0, codebook=True),
    "IQ4_XS": Format(_iq4_xs, 4, 0, zero=0, codebook=True),
    # Its codes stand for -1 and 1, which the kernel knows from their having one bit.
    "Q1_0": Format(lambda b: _Fields(_split(b[:, 2:], 1), b[:, :2]), 1, 0, zero=1, group=128),
    "Q2_0": Format(_q2_0, 2, 0, zero=1, group=64),
    "Q2_0_G128": Format(_q2_0, 2, 0, zero=1, group=128),
    "TQ2_0": Format(lambda b: _Fields(_split(b[:, :64], 2, 32), b[:, 64:]), 2, 0, 1, group=128),
    "TQ2_0_G128": Format(_tq2_0_g128, 2, 0, zero=1, group=128),
}
