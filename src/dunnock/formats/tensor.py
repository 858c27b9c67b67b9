"""A tensor that stays in its file until someone reads its rows."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.checks import ceil_div
from dunnock.formats import quants

Bytes = quants.Bytes
Floats = quants.Floats

_PIECE_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows of values, stored as `kind`. The last axis of `shape` is a row.

    With three axes it is a stack of matrices, such as a layer's experts.

    Tensors compare by identity: a backend that meets the same object twice, as with tied
    embeddings, holds one copy.
    """

    name: str
    kind: str  # GGUF's name for the storage type, such as "BF16" or "Q4_K"
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]  # (start, stop) -> [stop - start, row_bytes]; thread-safe
    file_kind: str | None = None  # the type in the file, if `read` decodes that and scales it

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return quants.row_bytes(self.kind, self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges of a few megabytes that cover the tensor, each starting at a `multiple`."""
        step = max(1, _PIECE_VALUES // (self.columns * multiple)) * multiple
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def floats(self) -> Floats:
        """All values, in `shape`."""
        out = np.empty((self.rows, self.columns), np.float32)
        for start, stop in self.pieces():
            out[start:stop] = quants.decode(self.read(start, stop), self.kind)
        return out.reshape(self.shape)

    def converted(self, kind: str) -> "Tensor":
        """The same values, stored as `kind` when they are read."""
        if kind == self.kind:
            return self
        return replace(self, kind=kind, read=_Conversion(self, kind))

    def unconverted(self) -> "Tensor":
        """The tensor that `converted` made this one from, or else this one."""
        if not isinstance(self.read, _Conversion):
            return self
        return replace(self, kind=self.read.source.kind, read=self.read.source.read)

    def picked(self, order: np.ndarray) -> "Tensor":
        """These rows of a matrix, or of each matrix in a stack."""

        def read(start: int, stop: int) -> Bytes:
            matrices, places = np.divmod(np.arange(start, stop), len(order))
            rows = matrices * self.shape[-2] + order[places]
            first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
            runs = np.flatnonzero(np.diff(rows) != 1) + 1
            if last - first > 4 * len(rows):  # most of the span between them is not wanted
                return np.concatenate([self.read(r[0], r[-1] + 1) for r in np.split(rows, runs)])
            span = self.read(first, last + 1)
            return span[rows - first] if len(runs) else span

        return replace(self, shape=(*self.shape[:-2], len(order), self.columns), read=read)

    def picked_columns(self, order: np.ndarray) -> "Tensor":
        """These columns of a tensor that is not quantized."""

        def read(start: int, stop: int) -> Bytes:
            return self._raw_values(start, stop).take(order, axis=1).view(np.uint8)

        return replace(self, shape=(*self.shape[:-1], len(order)), read=read)

    def transposed(self) -> "Tensor":
        """The transpose of a matrix that is not quantized, or of each matrix in a stack.

        Any row of it needs the whole matrix, which is kept until as many rows have been read as
        there are.
        """
        if len(self.shape) == 3:
            return Tensor.stacked(self.name, [each.transposed() for each in self.unstacked()])
        lock, kept, unread = threading.Lock(), list[np.ndarray](), 0

        def read(start: int, stop: int) -> Bytes:
            nonlocal kept, unread
            with lock:
                if not kept:
                    kept = [self._raw_values(*piece) for piece in self.pieces()]
                    unread = self.columns
                pieces, unread = kept, unread - (stop - start)
                if unread <= 0:
                    kept = []
            columns = np.concatenate([piece[:, start:stop] for piece in pieces])
            return np.ascontiguousarray(columns.T).view(np.uint8)

        return replace(self, shape=(self.columns, self.rows), read=read)

    def unstacked(self) -> list["Tensor"]:
        """The tensor at each index of the first axis, which is not the only one."""
        rows = math.prod(self.shape[1:-1])

        def starting_at(first: int) -> Callable[[int, int], Bytes]:
            return lambda start, stop: self.read(first + start, first + stop)

        reads = (starting_at(index * rows) for index in range(self.shape[0]))
        return [replace(self, shape=self.shape[1:], read=read) for read in reads]

    @staticmethod
    def stacked(name: str, matrices: Sequence["Tensor"]) -> "Tensor":
        """A stack of matrices that have one shape and type."""
        first = matrices[0]
        rows = first.rows

        def read(start: int, stop: int) -> Bytes:
            parts = [
                matrices[index].read(max(start - index * rows, 0), min(stop - index * rows, rows))
                for index in range(start // rows, ceil_div(stop, rows))
            ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts or [first.read(0, 0)])

        return replace(first, name=name, shape=(len(matrices), *first.shape), read=read)

    def _raw_values(self, start: int, stop: int) -> np.ndarray:
        values, size = quants.block_size(self.kind)
        assert values == 1
        return np.ascontiguousarray(self.read(start, stop)).view(f"u{size}")

    @staticmethod
    def of(name: str, values: Floats) -> "Tensor":
        """A tensor over values in memory."""
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return Tensor(name, "F32", values.shape, lambda i, j: rows[i:j].view(np.uint8))


class _Conversion:
    """It is no dataclass, or a network would count `source` among its own tensors."""

    def __init__(self, source: Tensor, kind: str) -> None:
        self.source, self.kind = source, kind

    def __call__(self, start: int, stop: int) -> Bytes:
        values = quants.decode(self.source.read(start, stop), self.source.kind)
        return quants.encode(values, self.kind)
