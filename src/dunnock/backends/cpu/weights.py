"""A network's matrices, repacked into panels as `kernels.layouts` describes them."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit import compiler
from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa, supported
from dunnock.backends.cpu.kernels.layouts import (
    BLOCKS,
    BFloat16,
    BlockLayout,
    Float16,
    Float32,
    Int16,
)
from dunnock.backends.cpu.kernels.layouts_grid import GRIDS
from dunnock.backends.cpu.kernels.matmul import Matmul, microkernel_for
from dunnock.backends.cpu.kernels.microkernels_rotated import RotatedInt8
from dunnock.backends.cpu.kernels.packing import Pack
from dunnock.checks import ceil_div
from dunnock.errors import ModelLoaderError
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Floats, Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Linear
from dunnock.progress import track

LAYOUTS: dict[str, type[BlockLayout]] = {"F32": Float32, "F16": Float16, "BF16": BFloat16}
LAYOUTS |= {layout.__name__: layout for layout in (*BLOCKS, *GRIDS)}
_LOSSLESS = {"TQ2_0_G128": "Q2_0"}
_JOBS = 4096  # at most: a large model has too many pieces to queue them one by one
_READERS = 4  # threads, at most: each holds a few megabytes
_log = logging.getLogger("dunnock")


@dataclass(frozen=True)
class PackedMatrix:
    """A tensor as the kernels hold it. Rows and columns are padded with zeros.

    A stack of experts is their panels, one expert after another.
    """

    tensor: Tensor
    layout: type[BlockLayout]
    panel_rows: int
    planes: int

    @property
    def rows(self) -> int:
        """Of one expert, if the tensor is a stack."""
        return self.tensor.shape[-2]

    @property
    def count(self) -> int:
        return self.tensor.rows // self.rows

    @property
    def panels(self) -> int:
        return ceil_div(self.rows, self.panel_rows)

    @property
    def blocks(self) -> int:
        return ceil_div(self.tensor.columns, self.layout.columns)

    @property
    def size(self) -> int:
        return self.count * self.panels * self.panel_rows * self.blocks * self.layout.size()

    @property
    def packer(self) -> Pack:
        return Pack(supported()[0], self.layout.fields, self.panel_rows, self.planes)

    def pieces(self) -> list[tuple[int, int, int]]:
        """An expert, and a range of its rows that begins a panel."""
        one = replace(self.tensor, shape=self.tensor.shape[-2:])
        return [(i, *rows) for i in range(self.count) for rows in one.pieces(self.panel_rows)]

    def pack(self, memory: Bytes, expert: int, start: int, stop: int) -> None:
        """Fill in one of the pieces of the matrix at `memory`."""
        height, size = self.panel_rows, self.layout.size()
        tensor = self.tensor.unconverted() if self.layout is RotatedInt8 else self.tensor
        rows = tensor.read(expert * self.rows + start, expert * self.rows + stop)
        if self.layout is Int16:
            rows = _as_int16(quants.decode(rows, self.tensor.kind))
        elif self.layout is RotatedInt8:
            rows = RotatedInt8.encode(quants.decode(rows, tensor.kind))
        padding = (0, -len(rows) % height), (0, self.blocks * size - rows.shape[1])
        if any(after for _, after in padding):
            rows = np.pad(rows, padding)
        source = np.ascontiguousarray(rows).reshape(-1, height, self.blocks * size)
        first, panels = expert * self.panels + start // height, self.count * self.panels
        assert first + len(source) <= panels  # the kernel trusts this
        words = np.array([source.ctypes.data, memory.ctypes.data, first, panels, self.blocks])
        [address] = compiler.load([self.packer]).values()
        compiler.Native(address)(words.ctypes.data, len(source), None)


class PackedWeights:
    """One copy of each tensor, in one piece of memory, in the order of their use."""

    def __init__(self, network: Network, isa: Isa, exact: bool) -> None:
        self.isa = isa
        self.matmul = cache(lambda layout: Matmul(microkernel_for(isa, layout, exact), layout))
        matrices = _matrices(network, isa, exact)
        _report_conversions(matrices)

        sizes = [ceil_div(x.size, CACHE_LINE) * CACHE_LINE for x in matrices.values()]
        ends = np.cumsum([0, *sizes])
        try:
            memory = np.split(machine.allocate(int(ends[-1])), ends[1:])[:-1]
        except OSError as error:
            size = ends[-1] / 1e9
            raise ModelLoaderError(f"there is no memory for {size:.1f} GB of weights") from error
        self._packed = dict(zip(matrices, zip(matrices.values(), memory, strict=True), strict=True))
        self._pack()

    def __getitem__(self, tensor: Tensor) -> tuple[PackedMatrix, Bytes]:
        return self._packed[tensor]

    def _pack(self) -> None:
        pieces = [
            (matrix, memory, piece)
            for matrix, memory in self._packed.values()
            for piece in matrix.pieces()
        ]
        compiler.load(matrix.packer for matrix, _ in self._packed.values())
        step = ceil_div(len(pieces), _JOBS) or 1

        def pack(first: int) -> None:
            for matrix, memory, piece in pieces[first : first + step]:
                matrix.pack(memory, *piece)

        readers = ThreadPoolExecutor(min(machine.usable_cores(), _READERS))
        try:
            jobs = [readers.submit(pack, first) for first in range(0, len(pieces), step)]
            for job in track(jobs, "Loading weights"):
                job.result()
        finally:
            readers.shutdown(cancel_futures=True)


def packed_size(network: Network, isa: Isa, exact: bool) -> int:
    """The bytes that `PackedWeights` would take."""
    return sum(matrix.size for matrix in _matrices(network, isa, exact).values())


def _matrices(network: Network, isa: Isa, exact: bool) -> dict[Tensor, PackedMatrix]:
    multiplied = {linear.weight for linear in network.parts(Linear)}
    as_words = []  # the types that run as 16-bit integers
    if isa.fast_words and not exact:
        # An encoder or a vision tower never decodes, so its speed is that of its dot products.
        halves = [] if network.is_causal else ["F16"] if isa.fast_bfloat else ["F16", "BF16"]
        as_words = ["F32", *halves]
    rotates = bool(as_words) and not (network.is_causal or isa.narrow_sums)

    def matrix(tensor: Tensor, is_multiplied: bool) -> PackedMatrix:
        if tensor.kind not in LAYOUTS:
            tensor = tensor.converted(_LOSSLESS.get(tensor.kind, "F32" if exact else "Q8_0"))
        layout = LAYOUTS[tensor.kind]
        if not is_multiplied:
            return PackedMatrix(tensor, layout, 1, 1)  # a row is quickest to look up in one piece
        if tensor.kind in as_words:
            layout = Int16
        elif rotates and tensor.kind == "Q8_0" and tensor.unconverted() is not tensor:
            layout = RotatedInt8  # but a file's own codes are kept
        planes = Matmul(microkernel_for(isa, layout, exact), layout).planes
        return PackedMatrix(tensor, layout, planes.rows, len(planes.sizes))

    return {tensor: matrix(tensor, tensor in multiplied) for tensor in network.tensors}


def _report_conversions(matrices: dict[Tensor, PackedMatrix]) -> None:
    changed = {old: new.tensor for old, new in matrices.items() if new.tensor is not old}
    if changed:
        _log.warning(
            "There are no kernels for %s: those tensors run as %s, which takes %.0f MB more memory",
            ", ".join(sorted({tensor.kind for tensor in changed})),
            ", ".join(sorted({tensor.kind for tensor in changed.values()})),
            sum(new.nbytes - old.nbytes for old, new in changed.items()) / 1e6,
        )


def _as_int16(values: Floats) -> Bytes:
    blocks = np.pad(values, ((0, 0), (0, -values.shape[1] % Int16.columns)))
    blocks, tiny = blocks.reshape(-1, Int16.columns), np.finfo(np.float32).tiny
    with np.errstate(all="ignore"):  # if a value is not finite, neither is its scale
        lengths = np.sqrt(np.einsum("ij,ij->i", blocks, blocks, dtype=np.float64))
        scales = np.maximum(np.abs(blocks).max(axis=1) / Int16.limit, lengths / Int16.length)
        scales = scales.astype(np.float32)[:, None]
        codes = np.rint(blocks / np.maximum(scales, tiny)).astype(np.int16)
    return np.hstack([scales.view(np.uint8), codes.view(np.uint8)]).reshape(len(values), -1)
