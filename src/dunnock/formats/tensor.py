"""A tensor that stays in its file until someone reads its rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats import quants

Bytes = quants.Bytes
Floats = quants.Floats

_PIECE_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows of values, stored as `kind`. The last axis of `shape` is a row.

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

        def read(start: int, stop: int) -> Bytes:
            return quants.encode(quants.decode(self.read(start, stop), self.kind), kind)

        return replace(self, kind=kind, read=read)

    def picked(self, order: np.ndarray) -> "Tensor":
        """These rows of a matrix. A read costs the span from its lowest row to its highest."""

        def read(start: int, stop: int) -> Bytes:
            rows = order[start:stop]
            first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
            span = self.read(first, last + 1)
            return span if (np.diff(rows) == 1).all() else span[rows - first]

        return replace(self, shape=(len(order), self.columns), read=read)

    def picked_columns(self, order: np.ndarray) -> "Tensor":
        """These columns of a matrix that is not quantized."""

        def read(start: int, stop: int) -> Bytes:
            return self._raw_values(start, stop).take(order, axis=1).view(np.uint8)

        return replace(self, shape=(self.rows, len(order)), read=read)

    def transposed(self) -> "Tensor":
        """The transpose of a matrix that is not quantized. Each read goes through all of it."""

        def read(start: int, stop: int) -> Bytes:
            parts = [self._raw_values(*piece)[:, start:stop].copy() for piece in self.pieces()]
            return np.ascontiguousarray(np.concatenate(parts).T).view(np.uint8)

        return replace(self, shape=(self.columns, self.rows), read=read)

    def _raw_values(self, start: int, stop: int) -> np.ndarray:
        values, size = quants.block_size(self.kind)
        assert values == 1
        return np.ascontiguousarray(self.read(start, stop)).view(f"u{size}")

    @staticmethod
    def of(name: str, values: Floats) -> "Tensor":
        """A tensor over values in memory."""
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return Tensor(name, "F32", values.shape, lambda i, j: rows[i:j].view(np.uint8))
