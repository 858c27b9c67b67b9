"""Matrices in FP8, and others whose values are multiplied by a scale in another tensor."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from dunnock.checks import ceil_div
from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Tensor

# These say how a GPU rounds activations and the KV cache to FP8, which we do not do.
_UNUSED = re.compile(r"(\.(q|k|v|kv|prob)|[._](input|activation))_scale(_ub)?$")
# GGUF's names for the matrices whose scale can multiply the result of their matmul.
_LINEAR = re.compile(r"output\.|blk\.\d+\.(?!ffn_gate_inp)")


def with_scales_applied(
    source: str, tensors: Mapping[str, Tensor], block: Sequence[int] = ()
) -> dict[str, Tensor]:
    """The tensors, with each such matrix read as its true values in F32, and its scale gone.

    `block` is the rows and columns that share a scale, if the settings give them. A GGUF's linear
    layers keep their type and their scale, unless they are FP8, which has to be converted anyway.
    """
    result = {name: tensor for name, tensor in tensors.items() if not _UNUSED.search(name)}
    for name, tensor in tensors.items():
        scale = _scale_name(tensors, name)
        if scale in result and tensor.kind in quants.DECODABLE:
            scaled = _scaled if len(tensor.shape) == 2 else _scaled_stack
            result[name] = scaled(source, tensor, result.pop(scale), block)
        elif tensor.kind in quants.FP8 and name in result:
            result[name] = replace(tensor.converted("F32"), file_kind=tensor.kind)
    return result


def _scale_name(tensors: Mapping[str, Tensor], name: str) -> str:
    tensor, in_gguf = tensors[name], name.removesuffix(".weight") + ".scale"
    if len(tensor.shape) not in (2, 3):
        return ""
    for ending in ("_scale_inv", "_scale"):  # both multiply, even the one called "inv"
        if name + ending in tensors:
            return name + ending
    # GGUF's scale is one number. A vector of that name, as in Gemma 4's router, scales inputs.
    is_number = in_gguf in tensors and tensors[in_gguf].shape == (1,)
    return in_gguf if is_number and (tensor.kind in quants.FP8 or not _LINEAR.match(name)) else ""


def _scaled_stack(source: str, stack: Tensor, scale: Tensor, block: Sequence[int]) -> Tensor:
    """The matrices share one number, or the scale has an entry for each of them."""
    count = stack.shape[0]
    if not 0 < count <= stack.nbytes or scale.shape[0] not in (1, count):
        raise _misfit(source, stack, scale)
    if len(scale.shape) == 1 and scale.kind in quants.DECODABLE:
        scale = Tensor.of(scale.name, scale.floats()[:, None])
    pairs = zip(stack.unstacked(), cycle(scale.unstacked()))
    return Tensor.stacked(stack.name, [_scaled(source, *pair, block) for pair in pairs])


def _scaled(source: str, matrix: Tensor, scale: Tensor, block: Sequence[int]) -> Tensor:
    if scale.kind not in ("F32", "F16", "BF16"):
        raise UnsupportedModel(
            f"{source}: the scale {scale.name!r} has type {scale.kind}, which is not supported; "
            "use the original model or a GGUF of it"
        )
    # There is one scale for the matrix, one for each row, or a grid with one for each block.
    # ModelOpt puts an axis of length one after each of the grid's axes.
    counts = scale.shape[::2] if scale.shape[1::2] == (1, 1) else scale.shape
    grid, sizes = (*counts, 1, 1)[:2], (matrix.rows, matrix.columns)
    steps = [_step(*each) for each in zip(sizes, grid, block or (0, 0), strict=True)]
    if len(counts) > 2 or not all(steps):
        raise _misfit(source, matrix, scale)

    def read(start: int, stop: int) -> Bytes:
        columns = np.arange(matrix.columns) // steps[1] if grid[1] > 1 else [0]
        factors = scale.floats().reshape(grid)[np.arange(start, stop) // steps[0]][:, columns]
        with np.errstate(all="ignore"):  # a damaged scale shows in the logits
            values = quants.decode(matrix.read(start, stop), matrix.kind) * factors
        return np.ascontiguousarray(values).view(np.uint8)

    return Tensor(matrix.name, "F32", matrix.shape, read, file_kind=matrix.kind)


def _misfit(source: str, matrix: Tensor, scale: Tensor) -> BadModel:
    return BadModel(
        f"{source}: the scale {scale.name!r} has shape {list(scale.shape)}, "
        f"which does not fit a matrix of {list(matrix.shape)}"
    )


def _step(size: int, scales: int, block: int) -> int:
    """How many values along an axis share a scale, or 0 if so many `scales` cannot fit."""
    if block and scales == ceil_div(size, block):
        return block
    return size // scales if scales and size % scales == 0 else 0
