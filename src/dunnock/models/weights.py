"""A model's tensors, under one set of names for both formats, each checked as it is taken."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.formats.tensor import Bytes, Floats, Tensor
from dunnock.models.ops import Linear, Norm

_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


@dataclass(frozen=True)
class TensorNames:
    """Where a Hugging Face folder keeps each tensor."""

    stems: Mapping[str, str]  # by GGUF's name, both without .weight or .bias; {} is the layer
    prefix: str  # of the body's names; a model saved without its head leaves it out
    buffers: tuple[str, ...] = ()  # endings of tensors that are stored but never read


class Weights:
    """Tensors have GGUF's names. `exported` keeps each one that was taken, as GGUF lays it out."""

    def __init__(
        self, checkpoint: Checkpoint, names: TensorNames, convert: Callable[[Tensor], Tensor]
    ) -> None:
        self.exported: dict[str, Tensor] = {}
        self._source = checkpoint.name
        self._from_gguf = isinstance(checkpoint, GgufCheckpoint)
        self._tensors = checkpoint.tensors
        self._unread = {name for name in self._tensors if not name.endswith(names.buffers)}
        self._names = names
        self._convert = convert
        self.bare = not self._from_gguf and not any(
            name.startswith(names.prefix) for name in self._tensors
        )

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def stored(self, name: str) -> Tensor:
        """The tensor as its file has it, unchecked."""
        stored_name = self._stored_name(name)
        if stored_name not in self._tensors:
            raise BadModel(f"{self._source} lacks tensor {stored_name!r}")
        return self._tensors[stored_name]

    def check(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor as its file has it, if it holds weights in `shape`."""
        tensor = self.stored(name)
        where = f"{self._source}: tensor {tensor.name!r}"
        if tensor.kind not in quants.DECODABLE:
            raise UnsupportedModel(f"{where} has type {tensor.kind}, which is not supported")
        if tensor.shape != shape:
            raise BadModel(
                f"{where} has shape {list(tensor.shape)}, but the settings need {list(shape)}"
            )
        return tensor

    def matrix(self, name: str, rows: int, columns: int, *, paired: int | None = None) -> Tensor:
        """`paired` is the head size, if GGUF stores each head's rows as RoPE's adjacent pairs."""
        return self._convert(self._take(name, (rows, columns), paired))

    def vector(self, name: str, size: int, *, paired: int | None = None) -> Floats:
        return self._take(name, (size,), paired).floats()

    def linear(
        self,
        stem: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool | None = False,
        paired: int | None = None,
    ) -> Linear:
        """With `bias=None` it has a bias if the file has one."""
        weight = self.matrix(f"{stem}.weight", outputs, inputs, paired=paired)
        if bias or (bias is None and f"{stem}.bias" in self):
            return Linear(weight, self.vector(f"{stem}.bias", outputs, paired=paired))
        return Linear(weight)

    def norm(self, stem: str, size: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{stem}.weight", size), epsilon)

    def drop_if_copy(self, name: str, original: str) -> bool:
        """Whether `name` repeats `original` byte for byte, and so need not be taken."""
        a, b = self.stored(name), self.stored(original)
        same = (a.kind, a.shape) == (b.kind, b.shape) and all(
            np.array_equal(a.read(*piece), b.read(*piece)) for piece in b.pieces()
        )
        if same:
            self._unread.discard(a.name)
        return same

    def refuse_unread(self) -> None:
        if self._unread:
            more = f" and {len(self._unread) - 1} more" if len(self._unread) > 1 else ""
            raise UnsupportedModel(
                f"{self._source} has tensor {min(self._unread)!r}{more}, "
                "for which its family and settings have no place"
            )

    def _stored_name(self, name: str) -> str:
        stem, _, ending = name.rpartition(".")
        template = None if self._from_gguf else self._names.stems.get(_LAYER.sub("{}", stem))
        if template is None:
            return name
        stored_name = f"{template.format(*_LAYER.findall(stem))}.{ending}"
        return stored_name.removeprefix(self._names.prefix) if self.bare else stored_name

    def _take(self, name: str, shape: tuple[int, ...], paired: int | None) -> Tensor:
        tensor = self.check(name, shape)
        self._unread.discard(tensor.name)
        self.exported[name] = tensor
        if paired and self._from_gguf:
            return _transposed_groups(tensor, paired // 2, 2)
        if paired:
            self.exported[name] = _transposed_groups(tensor, 2, paired // 2)
        return tensor


def _transposed_groups(tensor: Tensor, outer: int, inner: int) -> Tensor:
    """Within each group of `outer * inner` outputs, swap those two axes."""
    if len(tensor.shape) == 1:
        values = tensor.floats().reshape(-1, outer, inner).swapaxes(1, 2)
        return Tensor.of(tensor.name, values.reshape(-1))
    group = outer * inner

    def read(start: int, stop: int) -> Bytes:
        first = start - start % group
        rows = tensor.read(first, stop + -stop % group)
        swapped = rows.reshape(-1, outer, inner, tensor.row_bytes).swapaxes(1, 2)
        return swapped.reshape(rows.shape)[start - first : stop - first]

    return replace(tensor, read=read)
