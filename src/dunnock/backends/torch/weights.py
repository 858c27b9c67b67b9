"""A network's weights on a device. Linear layers with one input are fused into one matmul."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.planes import FORMATS, Planes, bytes_per_weight, codebook, unpack
from dunnock.errors import ModelLoaderError
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Floats, Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Experts, Index, Linear

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
MEMORY_ADVICE = "use a smaller model or quantization, or another device"


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    rows: int
    columns: int
    kind: str | None  # one of `FORMATS`; None if `planes.low` holds the values themselves
    planes: Planes
    codebook: torch.Tensor | None


@dataclass(frozen=True, eq=False)
class FusedLinear:
    """For experts, the matrix has all `outputs` rows of the first expert, then of the next."""

    matrix: DeviceMatrix
    outputs: int
    scale: torch.Tensor | None  # float32, one for each row of the matrix
    bias: torch.Tensor | None  # likewise


class FusedColumns(NamedTuple):
    """Where one `Linear`'s outputs are among those of a fused one."""

    fused: FusedLinear
    columns: slice


def check_room(network: Network, device: Device) -> None:
    """Refuse weights that cannot fit. Where memory is committed lazily, loading would not fail."""
    needed = 0.0
    for tensor in network.tensors:
        quantized = _stays_quantized(tensor, device)
        each = bytes_per_weight(tensor.kind) if quantized else device.dtype.itemsize
        needed += tensor.rows * tensor.columns * each
    if needed > (free := device.available_memory()):
        raise ModelLoaderError(
            f"the weights take {needed / 1e9:.2f} GB on {device.place}, "
            f"and {free / 1e9:.2f} GB of its memory is available: {MEMORY_ADVICE}"
        )


def _stays_quantized(tensor: Tensor, device: Device) -> bool:
    return bool(device.processors) and tensor.kind in FORMATS


class DeviceWeights:
    def __init__(
        self, network: Network, device: Device, target: "DeviceWeights | None" = None
    ) -> None:
        """`target` holds the tensors that a draft head has `borrowed`."""
        self._device = device
        uses = _MatrixUses()
        hidden = network.body(uses)
        if network.head is not None:
            uses.linear(hidden, network.head, residual=hidden)
        self._vectors = {
            id(array): device.upload(array.astype(np.float32))
            for array in network.parts(np.ndarray)
        }
        self.tables: dict[Tensor, DeviceMatrix] = dict(target.tables) if target else {}
        self.tables |= {t: self._matrix([t]) for t in uses.tables if t not in self.tables}
        self.linears: dict[Linear, FusedColumns] = {}
        for linears in uses.groups():
            self._fuse(linears, exact=linears[0] in uses.routers)

    def vector(self, array: Floats | None) -> torch.Tensor | None:
        """The device's copy of one of the network's arrays."""
        return None if array is None else self._vectors[id(array)]

    def _fuse(self, linears: list[Linear], exact: bool) -> None:
        tensors = [linear.weight for linear in linears]
        if len(tensors) > 1 or exact:
            matrix = self._matrix(tensors, exact)
        else:  # it may be a table too, as tied embeddings are
            matrix = self.tables[tensors[0]] = self.tables.get(tensors[0]) or self._matrix(tensors)
        shape = (*tensors[0].shape[:-2], 1)  # one scale for all the rows of an expert
        scales = [None if x.scale is None else x.scale.reshape(shape) for x in linears]
        scale = self._by_row(tensors, scales, absent=1)
        bias = self._by_row(tensors, [linear.bias for linear in linears], absent=0)
        bounds = [0, *accumulate(tensor.shape[-2] for tensor in tensors)]
        fused = FusedLinear(matrix, bounds[-1], scale, bias)
        for linear, (start, stop) in zip(linears, pairwise(bounds), strict=True):
            self.linears[linear] = FusedColumns(fused, slice(start, stop))

    def _by_row(
        self, tensors: Sequence[Tensor], arrays: Sequence[Floats | None], absent: float
    ) -> torch.Tensor | None:
        """From an array for each tensor, one value for each row of their fused matrix."""
        if all(array is None for array in arrays):
            return None
        parts = [
            np.broadcast_to(absent if array is None else array, tensor.shape[:-1])
            for tensor, array in zip(tensors, arrays, strict=True)
        ]
        return self._device.upload(np.concatenate(parts, -1, dtype=np.float32).ravel())

    def _matrix(self, tensors: Sequence[Tensor], exact: bool = False) -> DeviceMatrix:
        """The rows of tensors of one kind, concatenated. If `exact`, they are held in float32."""
        rows, first = sum(tensor.rows for tensor in tensors), tensors[0]
        kind = first.kind if _stays_quantized(first, self._device) and not exact else None
        dtype = torch.float32 if exact else self._device.dtype
        whole: list[torch.Tensor | None] = []
        row = 0
        for stored in _pieces(tensors):
            piece = self._unpacked(stored, kind) if kind else self._dense(stored, first.kind, dtype)
            whole = whole or [p if p is None else p.new_empty(rows, p.shape[1]) for p in piece]
            for plane, part in zip(whole, piece, strict=True):
                if plane is not None:
                    plane[row : row + len(stored)] = part
            row += len(stored)
        book = self._device.upload(codebook(kind)) if kind and FORMATS[kind].levels else None
        return DeviceMatrix(rows, first.columns, kind, Planes(*whole), book)

    def _unpacked(self, stored: Bytes, kind: str) -> Planes:
        blocks = self._device.upload(stored).view(-1, quants.block_size(kind)[1])
        return unpack(blocks, FORMATS[kind], len(stored))

    def _dense(self, stored: Bytes, kind: str, dtype: torch.dtype) -> Planes:
        if kind in _DENSE:
            values = torch.from_numpy(np.array(stored, order="C")).view(_DENSE[kind])
            return Planes(values.to(self._device.place).to(dtype))
        return Planes(self._device.upload(quants.decode(stored, kind)).to(dtype))


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Bytes]:
    """The rows of the tensors' fused matrix, a few megabytes of one expert at a time."""
    for expert in range(math.prod(tensors[0].shape[:-2])):
        for tensor in tensors:
            one = replace(tensor, shape=tensor.shape[-2:])
            for start, stop in one.pieces():
                yield tensor.read(expert * one.rows + start, expert * one.rows + stop)


class _MatrixUses:
    """Operations that compute nothing, to learn which matrices are used with which inputs."""

    def __init__(self) -> None:
        self.counts: Counter[Tensor] = Counter()
        self.tables: dict[Tensor, None] = {}
        self.routers: set[Linear] = set()
        self._makers: dict[object, Linear] = {}  # of each result of a matmul
        self._by_input: dict[object, list[Linear]] = defaultdict(list)

    def embed(self, table: Tensor, index: Index) -> object:
        self.counts[table] += 1
        self.tables[table] = None
        return object()

    def linear(self, x: object, linear: Linear, residual: object = None) -> object:
        self.counts[linear.weight] += 1
        shared = (x, linear.weight.kind, linear.rotation)
        self._by_input[shared if residual is None else object()].append(linear)
        self._makers[result := object()] = linear
        return result

    def experts(
        self, x: object, logits: object, experts: Experts, residual: object = None
    ) -> object:
        if logits in self._makers:
            self.routers.add(self._makers[logits])
        routed = object()  # unlike `x`, it has a row for each expert that a token chose
        self.linear(routed, experts.gate)
        self.linear(routed, experts.up)
        return self.linear(object(), experts.down)

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *arguments, **options: object()

    def groups(self) -> list[list[Linear]]:
        """A matrix with several uses stays alone, so that there is one copy of it.

        So does a router, which is held in float32, since near ties decide which experts run.
        """
        groups = []
        for linears in self._by_input.values():
            alone = [x for x in linears if self.counts[x.weight] > 1 or x in self.routers]
            groups += [[x for x in linears if x not in alone], *([x] for x in alone)]
        return [group for group in groups if group]
