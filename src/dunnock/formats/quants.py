"""Storage types: their sizes, and conversion to and from float32."""

import gguf
import numpy as np
from numpy.typing import NDArray


def block_size(kind: str) -> tuple[int, int]:
    """Values and bytes in one block of `kind`."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def row_bytes(kind: str, columns: int) -> int:
    values, size = block_size(kind)
    return columns // values * size


def decode(rows: NDArray[np.uint8], kind: str) -> NDArray[np.float32]:
    """[rows, row bytes] -> [rows, columns]"""
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def encode(rows: NDArray[np.float32], kind: str) -> NDArray[np.uint8]:
    """[rows, columns] -> [rows, row bytes]"""
    return gguf.quantize(rows, gguf.GGMLQuantizationType[kind]).view(np.uint8)
