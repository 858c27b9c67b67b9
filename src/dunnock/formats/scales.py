"""Matrices in FP8, and others whose values are multiplied by a scale in another tensor."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from dunnock.checks import ceil_div
from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Tensor

# A scale has its matrix's name, with one of these in place of ".weight". All of them multiply, even
# the one called "inv". The last is GGUF's.
_SCALES = (".weight_scale_inv", ".weight_scale", ".scale")
# These say how a GPU rounds activations and the KV cache to FP8, which we do not do.
_UNUSED = re.compile(r"\.(input|activation|q|k|v|kv|prob)_scale(_ub)?$")


def with_scales_applied(
    source: str, tensors: Mapping[str, Tensor], block: Sequence[int] = ()
) -> dict[str, Tensor]:
    """The tensors, with each such matrix read as its true values in F32, and its scale gone.

    `block` is the rows and columns that share a scale, if the settings give them.
    """
    result = {name: tensor for name, tensor in tensors.items() if not _UNUSED.search(name)}
    for name, tensor in tensors.items():
        names = (name.removesuffix(".weight") + ending for ending in _SCALES)
        found = [each for each in names if name.endswith(".weight") and _is_scale(tensors, each)]
        if found and len(tensor.shape) == 2 and tensor.kind in quants.DECODABLE:
            result[name] = _scaled(source, tensor, result.pop(found[0]), block)
        elif tensor.kind in quants.FP8 and name in result:
            result[name] = _scaled(source, tensor, Tensor.of("", np.ones(1, np.float32)), ())
    return result


def _is_scale(tensors: Mapping[str, Tensor], name: str) -> bool:
    """GGUF's scale is one number. A vector of that name, as in Gemma 4's router, scales inputs."""
    return name in tensors and (not name.endswith(".scale") or tensors[name].shape == (1,))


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
        raise BadModel(
            f"{source}: the scale {scale.name!r} has shape {list(scale.shape)}, "
            f"which does not fit a matrix of {list(matrix.shape)}"
        )
    columns = np.arange(matrix.columns) // steps[1] if grid[1] > 1 else [0]

    def read(start: int, stop: int) -> Bytes:
        factors = scale.floats().reshape(grid)[np.arange(start, stop) // steps[0]][:, columns]
        with np.errstate(all="ignore"):  # a damaged scale shows in the logits
            values = quants.decode(matrix.read(start, stop), matrix.kind) * factors
        return np.ascontiguousarray(values).view(np.uint8)

    return Tensor(matrix.name, "F32", matrix.shape, read, file_kind=matrix.kind)


def _step(size: int, scales: int, block: int) -> int:
    """How many values along an axis share a scale, or 0 if so many `scales` cannot fit."""
    if block and scales == ceil_div(size, block):
        return block
    return size // scales if scales and size % scales == 0 else 0
