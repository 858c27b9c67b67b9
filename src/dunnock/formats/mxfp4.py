"""MXFP4 in safetensors, which keep codes and exponents in two tensors of bytes."""

from collections.abc import Mapping

import numpy as np

from dunnock.errors import BadModel
from dunnock.formats.tensor import Bytes, Tensor

_LOW_HALVES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


def with_mxfp4_joined(source: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with each `_blocks` read as GGUF's MXFP4, and its `_scales` gone."""
    result = dict(tensors)
    for name, codes in tensors.items():
        scales = name.removesuffix("_blocks") + "_scales"
        if name.endswith("_blocks") and codes.kind == "U8" and scales in tensors:
            result[name] = _joined(source, codes, result.pop(scales))
    return result


def _joined(source: str, codes: Tensor, scales: Tensor) -> Tensor:
    if scales.kind != "U8" or codes.shape != (*scales.shape, 16):
        raise BadModel(
            f"{source}: tensor {scales.name!r} is {scales.kind} of shape {list(scales.shape)}, "
            f"but must have a byte for each 16 bytes of {list(codes.shape)}"
        )
    blocks = scales.columns  # in a row

    def read(start: int, stop: int) -> Bytes:
        # Here byte j of a block holds codes 2j and 2j + 1. In GGUF it holds j and j + 16.
        first, second = codes.read(start * blocks, stop * blocks).view(np.uint64).T
        even = (first & _LOW_HALVES) | (second & _LOW_HALVES) << 4
        odd = (first >> 4 & _LOW_HALVES) | (second & ~_LOW_HALVES)
        pairs = even.view(np.uint8) | np.left_shift(odd.view(np.uint8), 8, dtype=np.uint16)
        fields = scales.read(start, stop).reshape(-1, 1), pairs.view(np.uint8).reshape(-1, 16)
        return np.concatenate(fields, axis=1).reshape(stop - start, blocks * 17)

    return Tensor(codes.name, "MXFP4", (*scales.shape[:-1], blocks * 32), read)
