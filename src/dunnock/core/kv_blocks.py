"""Keys and values in a quantized cache: rotated by a Hadamard matrix, then rounded to GGUF's blocks.

The rotation spreads an outlier, such as Qwen2's bias on keys, over all of a head's dimensions. Left
in place, it would set its block's scale and erase its neighbours.
"""

import numpy as np

from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Floats

BLOCK_TYPES = {"q8_0": "Q8_0", "q4_0": "Q4_0"}  # by KV type
_LARGEST_HALF = np.float32(65504)


def rotation_size(head_size: int) -> int:
    """Each run of this many dimensions is rotated: the largest power of two that divides a head."""
    return head_size & -head_size


def hadamard_matrix(size: int) -> Floats:
    """Sylvester's, scaled to be its own inverse."""
    indexes = np.arange(size)
    signs = np.where(np.bitwise_count(indexes & indexes[:, None]) % 2, -1, 1)
    return (signs * size**-0.5).astype(np.float32)


def encode(heads: Floats, kv_type: str) -> Bytes:
    rotated = np.clip(_rotated(heads), -_LARGEST_HALF, _LARGEST_HALF)
    return quants.encode(rotated, BLOCK_TYPES[kv_type])


def decode(stored: Bytes, kv_type: str) -> Floats:
    return _rotated(quants.decode(stored, BLOCK_TYPES[kv_type]))


def _rotated(heads: Floats) -> Floats:
    size = rotation_size(heads.shape[-1])
    return (heads.reshape(-1, size) @ hadamard_matrix(size)).reshape(heads.shape)
