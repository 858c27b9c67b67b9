"""Storage types: their sizes, and conversion to and from float32.

The `gguf` package converts the types that are not written out here. It is slow to import, so the
common types do without it.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class _BlockFormat(NamedTuple):
    type_id: int  # in a GGUF file
    values: int  # in a block
    size: int  # of a block, in bytes


_FORMATS = {
    "F32": _BlockFormat(0, 1, 4),
    "F16": _BlockFormat(1, 1, 2),
    "Q4_0": _BlockFormat(2, 32, 18),
    "Q4_1": _BlockFormat(3, 32, 20),
    "Q5_0": _BlockFormat(6, 32, 22),
    "Q5_1": _BlockFormat(7, 32, 24),
    "Q8_0": _BlockFormat(8, 32, 34),
    "Q8_1": _BlockFormat(9, 32, 36),
    "Q2_K": _BlockFormat(10, 256, 84),
    "Q3_K": _BlockFormat(11, 256, 110),
    "Q4_K": _BlockFormat(12, 256, 144),
    "Q5_K": _BlockFormat(13, 256, 176),
    "Q6_K": _BlockFormat(14, 256, 210),
    "Q8_K": _BlockFormat(15, 256, 292),
    "IQ2_XXS": _BlockFormat(16, 256, 66),
    "IQ2_XS": _BlockFormat(17, 256, 74),
    "IQ3_XXS": _BlockFormat(18, 256, 98),
    "IQ1_S": _BlockFormat(19, 256, 50),
    "IQ4_NL": _BlockFormat(20, 32, 18),
    "IQ3_S": _BlockFormat(21, 256, 110),
    "IQ2_S": _BlockFormat(22, 256, 82),
    "IQ4_XS": _BlockFormat(23, 256, 136),
    "I8": _BlockFormat(24, 1, 1),
    "I16": _BlockFormat(25, 1, 2),
    "I32": _BlockFormat(26, 1, 4),
    "I64": _BlockFormat(27, 1, 8),
    "F64": _BlockFormat(28, 1, 8),
    "IQ1_M": _BlockFormat(29, 256, 56),
    "BF16": _BlockFormat(30, 1, 2),
    "TQ1_0": _BlockFormat(34, 256, 54),
    "TQ2_0": _BlockFormat(35, 256, 66),
    "MXFP4": _BlockFormat(39, 32, 17),
    "NVFP4": _BlockFormat(40, 64, 36),
    "Q1_0": _BlockFormat(41, 128, 18),
    "Q2_0": _BlockFormat(42, 64, 18),
    "F8_E4M3": _BlockFormat(43, 1, 1),
    "Q2_0_G128": _BlockFormat(142, 128, 34),  # PrismML's PQ2_0; its first files call it type 42
    "TQ2_0_G128": _BlockFormat(42, 128, 34),
    "PTQ1_0": _BlockFormat(143, 128, 28),  # PrismML's TQ1_0, with half as many values in a block
}
# Safetensors types with no GGUF name, and their bytes. Checkpoints hold masks and ids in them.
_OTHER_SIZES = {"BOOL": 1, "U8": 1, "U16": 2, "U32": 4, "U64": 8, "F8_E5M2": 1}
_NOT_WEIGHTS = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}

PRECISIONS = ("auto", "f32", "bf16", "q8_0", "q4_0")  # what a model can be converted to at load
FP8 = frozenset({"F8_E4M3", "F8_E5M2"})
DECODABLE = FP8.union(_FORMATS.keys() - _NOT_WEIGHTS)
# Type 42 is listed as llama.cpp means it; `ternary.py` finds out what a file means.
GGUF_KINDS = {entry.type_id: kind for kind, entry in reversed(_FORMATS.items())}
SAFETENSORS_KINDS = frozenset({k for k, v in _FORMATS.items() if v.values == 1} | {*_OTHER_SIZES})


def type_id(kind: str) -> int:
    return _FORMATS[kind].type_id


def block_size(kind: str) -> tuple[int, int]:
    """Values and bytes in one block of `kind`."""
    return (1, _OTHER_SIZES[kind]) if kind in _OTHER_SIZES else _FORMATS[kind][1:]


def row_bytes(kind: str, columns: int) -> int:
    values, size = block_size(kind)
    return columns // values * size


def bits_per_value(kind: str) -> float:
    values, size = block_size(kind)
    return 8 * size / values


def decode(rows: Bytes, kind: str) -> Floats:
    """[rows, row bytes] -> [rows, columns]"""
    rows = np.ascontiguousarray(rows)
    if kind == "F32":
        return rows.view(np.float32)
    if kind == "F16":
        return rows.view(np.float16).astype(np.float32)
    if kind == "BF16":
        return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    values, size = block_size(kind)
    with np.errstate(all="ignore"):  # a damaged scale shows in the logits, not as a warning
        if kind in _DECODERS:
            decoded = _DECODERS[kind](rows.reshape(-1, size))
            return decoded.reshape(*rows.shape[:-1], rows.shape[-1] // size * values)
        import gguf

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def encode(rows: Floats, kind: str) -> Bytes:
    """[rows, columns] -> [rows, row bytes], rounded as llama.cpp rounds."""
    rows = np.ascontiguousarray(rows, np.float32)
    with np.errstate(all="ignore"):
        if kind == "F32":
            return rows.view(np.uint8)
        if kind == "F16":
            return rows.astype(np.float16).view(np.uint8)
        if kind == "BF16":
            return _encode_bf16(rows).view(np.uint8)
        if kind in _ENCODERS:
            scales, codes = _ENCODERS[kind](rows.reshape(-1, block_size(kind)[0]))
            blocks = np.concatenate([scales.astype(np.float16).view(np.uint8), codes], axis=1)
            return blocks.reshape(*rows.shape[:-1], row_bytes(kind, rows.shape[-1]))
        import gguf

        return gguf.quantize(rows, gguf.GGMLQuantizationType[kind]).view(np.uint8)


# Below, blocks are [blocks, bytes] or [blocks, values], and scales are [blocks, 1].


def _scales(pairs: Bytes) -> Floats:
    return np.ascontiguousarray(pairs).view(np.float16).astype(np.float32)


def _levels(codes: Bytes, levels: tuple[int, ...]) -> Floats:
    """The level that each code names. A byte holds its codes lowest bits first."""
    bits = len(levels).bit_length() - 1
    by_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % len(levels)
    table = np.array(levels, np.float32)[by_byte]
    return table.take(codes, axis=0).reshape(len(codes), codes.shape[1] * 8 // bits)


def _trits(codes: Bytes, digits: int) -> Floats:
    """Each byte is a fraction of 256 in base 3. The first digit of every byte comes first."""
    shifted = codes[:, None] * 3 ** np.arange(digits, dtype=np.uint8)[:, None]  # which wraps
    trits = shifted.astype(np.int16) * 3 // 256 - 1
    return trits.reshape(len(codes), digits * codes.shape[1]).astype(np.float32)


def _decode_ptq1_0(blocks: Bytes) -> Floats:
    runs = _trits(blocks[:, :16], 5), _trits(blocks[:, 16:24], 5), _trits(blocks[:, 24:26], 4)
    return _scales(blocks[:, 26:]) * np.hstack(runs)


def _e4m3_values() -> Floats:
    """What each byte means: a sign, an exponent of four bits with a bias of 7, and a fraction."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, (8 + fractions) * 2.0 ** (exponents - 10), fractions * 2.0**-9)
    sizes[127] = np.nan  # there is no infinity
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "F8_E4M3": _e4m3_values().take,
    "F8_E5M2": lambda b: _scales(np.pad(b, ((0, 0), (1, 0)))),  # the upper half of a float16
    "Q8_0": lambda b: _scales(b[:, :2]) * b[:, 2:].view(np.int8),
    "Q1_0": lambda b: _scales(b[:, :2]) * _levels(b[:, 2:], (-1, 1)),
    "Q2_0": lambda b: _scales(b[:, :2]) * _levels(b[:, 2:], (-1, 0, 1, 2)),
    "Q2_0_G128": lambda b: _scales(b[:, :2]) * _levels(b[:, 2:], (-1, 0, 1, 2)),
    "TQ2_0_G128": lambda b: _scales(b[:, 32:]) * _levels(b[:, :32], (-1, 0, 1, 0)),
    "PTQ1_0": _decode_ptq1_0,
}


def _encode_bf16(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1  # ties go to the even neighbour
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    halves = rounded.astype(np.uint16)
    halves[np.isnan(values)] = 0x7FC0
    return halves


def _extremes(blocks: Floats) -> Floats:
    """Each block's first value of the largest magnitude."""
    return np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)


def _divided(blocks: Floats, scales: Floats) -> Floats:
    return blocks * np.where(scales == 0, np.float32(0), np.float32(1) / scales)


def _rounded(values: Floats) -> NDArray[np.int8]:
    """C's `roundf`: halves go away from zero. Overwrites `values`."""
    values += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), values)
    return values.astype(np.int8)


def _encode_q8_0(blocks: Floats) -> tuple[Floats, Bytes]:
    scales = np.abs(_extremes(blocks))
    scales /= 127
    return scales, _rounded(_divided(blocks, scales)).view(np.uint8)


def _encode_q4_0(blocks: Floats) -> tuple[Floats, Bytes]:
    scales = _extremes(blocks) / np.float32(-8)
    codes = np.minimum((_divided(blocks, scales) + np.float32(8.5)).astype(np.uint8), 15)
    return scales, codes[:, :16] | codes[:, 16:] << 4


def _encode_q2_0(blocks: Floats) -> tuple[Floats, Bytes]:
    scales = np.abs(_extremes(blocks))
    codes = (_rounded(_divided(blocks, scales)) + 1).view(np.uint8)
    packed: Bytes = codes.reshape(len(codes), 16, 4) @ np.array([1, 4, 16, 64], np.uint8)
    return scales, packed


def _encode_q1_0(blocks: Floats) -> tuple[Floats, Bytes]:
    scales = np.abs(blocks).mean(axis=1, keepdims=True)
    return scales, np.packbits(blocks >= 0, axis=1, bitorder="little")


_ENCODERS = {"Q8_0": _encode_q8_0, "Q4_0": _encode_q4_0, "Q2_0": _encode_q2_0, "Q1_0": _encode_q1_0}


@cache
def grid(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """For IQ1, IQ2 or IQ3: the levels, and which of them each entry's 4 or 8 values have."""
    import gguf  # which is slow, and needed only by kernels

    form = getattr(gguf.quants, kind)
    form.init_grid()
    levels = np.array(form.grid_map)
    return levels, levels.searchsorted(form.grid.reshape(form.grid_shape))
