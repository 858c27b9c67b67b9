"""Experts that a file stores as one tensor each."""

import re
from collections import defaultdict
from collections.abc import Mapping

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Tensor

# A pattern for an expert's name, whose second group is its number, and the name of its stack.
_NAMES = (
    (re.compile(r"(.*\.experts)\.([0-9]{1,8})\.(\w+\.weight)"), "{0}.*.{2}"),
    (re.compile(r"(blk\.\d+\.ffn_[a-z]+)\.([0-9]{1,8})\.weight"), "{0}_exps.weight"),  # early GGUF
)


def with_experts_stacked(source: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with one stack in place of each layer's experts."""
    result, stacks = dict(tensors), defaultdict[str, dict[int, Tensor]](dict)
    for name in tensors:
        for pattern, template in _NAMES:
            if match := pattern.fullmatch(name):
                stacks[template.format(*match.groups())][int(match[2])] = result.pop(name)
    return result | {name: _stacked(source, name, each) for name, each in stacks.items()}


def _stacked(source: str, name: str, experts: Mapping[int, Tensor]) -> Tensor:
    if missing := set(range(len(experts))) - experts.keys():
        raise BadModel(f"{source} lacks expert {min(missing)} of tensor {name!r}")
    matrices = [experts[index] for index in range(len(experts))]
    for matrix in matrices:
        where = f"{source}: tensor {matrix.name!r}"
        if matrix.kind not in quants.DECODABLE:
            raise UnsupportedModel(f"{where} has type {matrix.kind}, which is not supported")
        if matrix.shape != matrices[0].shape:
            raise BadModel(
                f"{where} has shape {list(matrix.shape)}, "
                f"but the first expert has {list(matrices[0].shape)}"
            )
    if len({matrix.kind for matrix in matrices}) > 1:
        matrices = [matrix.converted("F32") for matrix in matrices]
    return Tensor.stacked(name, matrices)
