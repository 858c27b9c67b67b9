"""Lays out levels and scales as the bytes of GGUF's blocks.

Every array here has the matrix's rows on its last axis, so that NumPy's loops are long.
"""

from dataclasses import dataclass

import numpy as np

from dunnock.export.blocks.grids import GRIDS, NONLINEAR_LEVELS, SUPERBLOCK
from dunnock.formats import quants
from dunnock.formats.tensor import Floats

Bytes = np.ndarray  # of uint8, which NumPy's annotations lose in a shift

_NONLINEAR_CODES = np.zeros(256, np.uint8)
_NONLINEAR_CODES[np.array(NONLINEAR_LEVELS)] = np.arange(16)


@dataclass(frozen=True)
class Rounded:
    """The first axis of `scales` and `units` has an entry for the scale, and one for the offset."""

    levels: np.ndarray  # [blocks, size, rows], int8
    scales: Floats  # [2, blocks, rows]: multiples of `units`
    units: Floats  # [2, blocks, rows]: alike throughout a superblock, or 1 if there is none


def pack(rounded: Rounded, kind: str) -> Bytes:
    """[rows, row bytes]"""
    grid, rows = GRIDS[kind], rounded.levels.shape[-1]
    codes = rounded.levels.view(np.uint8).reshape(-1, quants.block_size(kind)[0], rows)
    if grid.is_nonlinear:
        codes = _NONLINEAR_CODES[codes]
    elif kind != "Q8_0":  # which alone stores signed levels
        codes = codes + np.uint8(-grid.low)
    if grid.multiples is None:
        scale, offset = map(_halves, rounded.scales)
        fields = [scale, *[offset] * grid.has_offset, *_code_fields(codes, kind)]
    else:
        blocks = SUPERBLOCK // grid.size
        scales, offsets = rounded.scales.astype(np.int8).view(np.uint8).reshape(2, -1, blocks, rows)
        units = _halves(rounded.units[0, ::blocks]), _halves(0 - rounded.units[1, ::blocks])
        fields = _superblock_fields(kind, codes, scales, offsets, *units)
    return np.ascontiguousarray(np.concatenate(fields, axis=1).reshape(-1, rows).T)


def _code_fields(codes: Bytes, kind: str) -> list[Bytes]:
    if kind == "Q8_0":
        return [codes]
    fifth_bits = [_bits(codes >> 4, 1, 1)] if kind in ("Q5_0", "Q5_1") else []
    return [*fifth_bits, _bits(codes, 4, 16)]


def _superblock_fields(
    kind: str, codes: Bytes, scales: Bytes, offsets: Bytes, unit: Bytes, offset_unit: Bytes
) -> list[Bytes]:
    if kind == "Q2_K":
        return [scales | offsets << 4, _bits(codes, 2, 32), unit, offset_unit]
    if kind == "Q6_K":
        return [_bits(codes, 4, 64), _bits(codes >> 4, 2, 32), scales, unit]
    if kind == "Q3_K":
        scales = scales + np.uint8(32)
        six_bits = _bits(scales, 4, 8), _bits(scales >> 4, 2, 4)
        return [_bits(codes >> 2, 1, 32), _bits(codes, 2, 32), *six_bits, unit]
    if kind == "IQ4_XS":
        scales = scales + np.uint8(32)
        return [unit, _bits(scales >> 4, 2, 1), _bits(scales, 4, 1), _bits(codes, 4, 16)]
    # The last four scales and offsets keep their top two bits in the bytes of the first four.
    heads = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    tails = scales[:, 4:] & 15 | offsets[:, 4:] << 4
    fifth_bits = [_bits(codes >> 4, 1, 32)] if kind == "Q5_K" else []
    return [unit, offset_unit, *heads, tails, *fifth_bits, _bits(codes, 4, 32)]


def _bits(codes: Bytes, bits: int, run: int) -> Bytes:
    """The low `bits` of each code. A byte holds codes that are `run` apart, lowest bits first."""
    count, _, rows = codes.shape
    parts = (codes & (1 << bits) - 1).reshape(-1, 8 // bits, run, rows)
    packed: Bytes = parts[:, 0].copy()
    for index in range(1, 8 // bits):
        packed |= parts[:, index] * np.uint8(1 << index * bits)
    return packed.reshape(count, -1, rows)


def _halves(values: Floats) -> Bytes:
    """[count, rows] -> [count, 2, rows]"""
    return values.astype("<f2")[..., None].view(np.uint8).swapaxes(1, 2)
