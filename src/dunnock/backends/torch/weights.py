"""A network's weights on a device. Linear layers with one input are fused into one matmul."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.planes import FORMATS, Planes, bytes_per_weight, codebook, unpack
from dunnock.errors import ModelLoaderError
from dunnock.formats import quants
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Index, Linear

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
    matrix: DeviceMatrix
    bias: torch.Tensor | None  # float32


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
    def __init__(self, network: Network, device: Device) -> None:
        self._device = device
        uses = _MatrixUses()
        hidden = network.body(uses)
        if network.head is not None:
            uses.linear(hidden, network.head, residual=hidden)
        self._vectors = {
            id(array): device.upload(array.astype(np.float32))
            for array in network.parts(np.ndarray)
        }
        self.tables = {table: self._matrix([table]) for table in uses.tables}
        self.linears: dict[Linear, FusedColumns] = {}
        for linears in uses.groups():
            self._fuse(linears)

    def vector(self, array: Floats | None) -> torch.Tensor | None:
        """The device's copy of one of the network's arrays."""
        return None if array is None else self._vectors[id(array)]

    def _fuse(self, linears: list[Linear]) -> None:
        tensors = [linear.weight for linear in linears]
        if len(tensors) > 1:
            matrix = self._matrix(tensors)
        else:  # it may be a table too, as tied embeddings are
            matrix = self.tables[tensors[0]] = self.tables.get(tensors[0]) or self._matrix(tensors)
        bias = None
        if any(linear.bias is not None for linear in linears):
            biases = [np.zeros(x.weight.rows) if x.bias is None else x.bias for x in linears]
            bias = self._device.upload(np.concatenate(biases, dtype=np.float32))
        fused, start = FusedLinear(matrix, bias), 0
        for linear in linears:
            self.linears[linear] = FusedColumns(
                fused, slice(start, start := start + linear.weight.rows)
            )

    def _matrix(self, tensors: Sequence[Tensor]) -> DeviceMatrix:
        """The tensors' rows, concatenated. They have one kind, and are read a piece at a time."""
        rows, first = sum(tensor.rows for tensor in tensors), tensors[0]
        whole: list[torch.Tensor | None] = []
        row = 0
        for tensor in tensors:
            for start, stop in tensor.pieces():
                piece = self._piece(tensor, start, stop)
                whole = whole or [p if p is None else p.new_empty(rows, p.shape[1]) for p in piece]
                for plane, part in zip(whole, piece, strict=True):
                    if plane is not None:
                        plane[row + start : row + stop] = part
            row += tensor.rows
        kind = first.kind if _stays_quantized(first, self._device) else None
        book = self._device.upload(codebook(kind)) if kind and FORMATS[kind].levels else None
        return DeviceMatrix(rows, first.columns, kind, Planes(*whole), book)

    def _piece(self, tensor: Tensor, start: int, stop: int) -> Planes:
        device, stored = self._device, tensor.read(start, stop)
        if _stays_quantized(tensor, device):
            blocks = device.upload(stored).view(-1, quants.block_size(tensor.kind)[1])
            return unpack(blocks, FORMATS[tensor.kind], stop - start)
        if tensor.kind in _DENSE:
            values = torch.from_numpy(np.array(stored, order="C")).view(_DENSE[tensor.kind])
            return Planes(values.to(device.place).to(device.dtype))
        return Planes(device.upload(quants.decode(stored, tensor.kind)).to(device.dtype))


class _MatrixUses:
    """Operations that compute nothing, to learn which matrices are used with which inputs."""

    def __init__(self) -> None:
        self.counts: Counter[Tensor] = Counter()
        self.tables: dict[Tensor, None] = {}
        self._by_input: dict[object, list[Linear]] = defaultdict(list)

    def embed(self, table: Tensor, index: Index) -> object:
        self.counts[table] += 1
        self.tables[table] = None
        return object()

    def linear(self, x: object, linear: Linear, residual: object = None) -> object:
        self.counts[linear.weight] += 1
        self._by_input[(x, linear.weight.kind) if residual is None else object()].append(linear)
        return object()

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *arguments, **options: object()

    def groups(self) -> list[list[Linear]]:
        """A matrix with several uses stays alone, so that there is one copy of it."""
        groups = []
        for linears in self._by_input.values():
            groups.append([linear for linear in linears if self.counts[linear.weight] == 1])
            groups += [[linear] for linear in linears if self.counts[linear.weight] > 1]
        return [group for group in groups if group]
