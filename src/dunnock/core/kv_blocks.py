"""Keys and values in a quantized cache: GGUF's blocks, which a backend may rotate first.

The rotation is by a Hadamard matrix. It spreads an outlier, such as Qwen2's bias on keys, over all
of a head's dimensions. Left in place, an outlier sets its block's scale and erases its neighbours.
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
    return np.asarray(signs * size**-0.5, np.float32)


def rotated_blocks(stored: Bytes, kv_type: str) -> Bytes:
    """Heads' blocks, rotated and rounded again. That also undoes a rotation."""
    heads = quants.decode(stored, BLOCK_TYPES[kv_type])
    size = rotation_size(heads.shape[-1])
    heads = (heads.reshape(-1, size) @ hadamard_matrix(size)).reshape(heads.shape)
    return quants.encode(np.clip(heads, -_LARGEST_HALF, _LARGEST_HALF), BLOCK_TYPES[kv_type])
