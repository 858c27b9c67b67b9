"""Pooling methods, which reduce a text's rows as its chunks are computed."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dunnock.formats.tensor import Floats

# Only a model's files can ask for this method, so it is not in `SEQ_POOLING_TYPES`.
MEAN_SQRT = "MEAN_SQRT"


class Gatherer(Protocol):
    """Collects a sequence's rows. How they are split among calls of `add` changes no bit."""

    positions: Sequence[int]  # ascending

    def add(self, rows: Floats) -> None:
        """Take the rows of the next positions. They are valid only during the call."""

    def result(self) -> Floats:
        """Called once every position has its row, and never if there are no positions."""


class TokenRows:
    """Keeps each row, or its `columns`: [positions, columns]."""

    def __init__(self, positions: Sequence[int], columns: Sequence[int] | None = None) -> None:
        self.positions = positions
        self._columns = columns
        self._parts: list[Floats] = []

    def add(self, rows: Floats) -> None:
        self._parts.append(rows.copy() if self._columns is None else rows.take(self._columns, 1))

    def result(self) -> Floats:
        return np.concatenate(self._parts)


class Pool:
    """Pools the positions from `start` to `stop` by each method, and concatenates the vectors."""

    def __init__(self, methods: Sequence[str], start: int, stop: int) -> None:
        self.positions: Sequence[int] = range(start, stop)
        if len(methods) == 1 and methods[0] in ("CLS", "LAST"):
            self.positions = self.positions[:1] if methods[0] == "CLS" else self.positions[-1:]
        self._methods = methods
        self._next = start
        self._kept: dict[str, np.ndarray] = {}

    def add(self, rows: Floats) -> None:
        first, self._next = self._next, self._next + len(rows)
        for method in dict.fromkeys(self._methods):
            kept = self._kept.get(method)
            values: np.ndarray = rows
            if method == "WEIGHTED_MEAN":
                values = rows * np.arange(first + 1, self._next + 1, dtype=np.float64)[:, None]
            if kept is not None:
                values = np.concatenate([kept[None], values])
            if method in ("CLS", "LAST"):
                self._kept[method] = values[0 if method == "CLS" else -1].copy()
            elif method == "MAX":
                self._kept[method] = values.max(axis=0)
            else:  # NumPy adds whole rows one after another, so the order is that of the positions
                self._kept[method] = np.add.reduce(values, axis=0, dtype=np.float64)

    def result(self) -> Floats:
        count = len(self.positions)
        weights = count * (self.positions[0] + self.positions[-1] + 2) / 2
        divisors = {"MEAN": count, MEAN_SQRT: count**0.5, "WEIGHTED_MEAN": weights}
        parts = [self._kept[method] / divisors.get(method, 1) for method in self._methods]
        return np.concatenate(parts, dtype=np.float32)
