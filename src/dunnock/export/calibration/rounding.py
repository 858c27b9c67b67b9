"""Rounds each matrix for the inputs that it gets, and writes it.

A pair is [2, tokens, width]: the source model's values, and then the rounded model's.
"""

import weakref
from collections.abc import Callable, Iterable

import numpy as np

from dunnock.errors import BadModel
from dunnock.export.blocks import feedback
from dunnock.export.blocks.grids import GRIDS
from dunnock.export.calibration.statistics import (
    Moments,
    correction,
    matmul,
    second_moments,
    token_weights,
)
from dunnock.export.draft import Draft
from dunnock.export.workers import Workers, slices
from dunnock.formats.tensor import Floats

_ROWS = 256  # that one thread rounds at once
_TIED_DAMPING = 0.3


class Rounder:
    """Each method leaves alone a tensor that is already written."""

    def __init__(self, draft: Draft, workers: Workers, advance: Callable[[int], None]) -> None:
        """`advance` is told how many weights each step has written."""
        self._draft, self._workers, self._advance = draft, workers, advance
        self._shared: dict[int, Moments] = {}  # by the id of a pair, for as long as that lives

    def is_written(self, name: str) -> bool:
        return not self._draft.unwritten[name]

    def round_matrix(self, name: str, pair: Floats) -> None:
        if not self.is_written(name):
            self._write(name, self._factor(name, self.moments_of(name, pair)))

    def round_onto_residual(self, name: str, pair: Floats, residual: Floats, scale: float) -> None:
        """For a matrix whose outputs, times `scale`, are added to the pair `residual`.

        It aims at the source model's sum, and so makes up for errors in all earlier matrices.
        """
        if self.is_written(name):
            return
        _check_finite(name, pair)
        workers, weights = self._workers, token_weights(pair[0], residual[0])
        matrix = self._draft.floats(name, 0, self._draft.tensors[name].rows)
        shortfall = matmul(pair[0] - pair[1], matrix.T, workers)
        shortfall += (residual[0] - residual[1]) / np.float32(scale)
        shortfall *= weights
        weighted = pair[1] * weights
        moments = Moments(second_moments(weighted, workers), len(weighted), workers)
        factor = self._factor(name, moments)
        self._write(name, factor, pull=correction(weighted, shortfall, factor, workers))

    def round_head(self, name: str, pair: Floats, *, is_tied: bool) -> None:
        """Error feedback makes the weights' own errors larger, which a tied table cannot afford."""
        if not self.is_written(name):
            moments = self.moments_of(name, pair)
            moments.floor = _TIED_DAMPING if is_tied else 0.0
            self._write(name, self._factor(name, moments))

    def round_expert(
        self, names: Iterable[str], expert: int, x: Floats, shares: Floats, layer: Moments | None
    ) -> None:
        """`x` has the rounded model's tokens that chose it. Each counts by its share of the sum.

        Those may be few, so the whole `layer`'s moments stand in for one more token a column.
        """
        if not (names := [name for name in dict.fromkeys(names) if not self.is_written(name)]):
            return
        _check_finite(names[0], x)
        columns = x.shape[1]
        sums, tokens = np.zeros((columns, columns), np.float32), 1.0
        if shares.any():
            weights = np.abs(shares) / np.abs(shares).max()
            sums = second_moments(x * (weights * token_weights(x)), self._workers)
            tokens = float(np.square(weights).sum() ** 2 / (weights**4).sum())  # Kish's count
        if layer and layer.sums.trace():
            sums += layer.sums * (columns / tokens * (sums.trace() or 1) / layer.sums.trace())
            # The variance of a weighted mean of two estimates gives the count that it is worth.
            tokens = (tokens + columns) ** 2 / (tokens + columns**2 / layer.tokens)
        moments = Moments(sums, tokens, self._workers)
        for name in names:
            self._write(name, self._factor(name, moments), expert)

    def moments_of(self, name: str, pair: Floats) -> Moments:
        """Those of the rounded model's inputs to `name`, which other matrices may share."""
        if id(pair) not in self._shared:
            _check_finite(name, pair)
            sums = second_moments(pair[1] * token_weights(pair[1]), self._workers)
            self._shared[id(pair)] = Moments(sums, pair.shape[1], self._workers)
            weakref.finalize(pair, self._shared.pop, id(pair))
        return self._shared[id(pair)]

    def _factor(self, name: str, moments: Moments) -> feedback.Factor:
        return moments.factor(GRIDS[self._draft.kinds[name]].size)

    def _write(
        self, name: str, factor: feedback.Factor, expert: int = 0, pull: Floats | None = None
    ) -> None:
        draft = self._draft
        count, kind = draft.tensors[name].shape[-2], draft.kinds[name]

        def write(at: slice) -> None:
            start = expert * count + at.start
            rows = draft.floats(name, start, expert * count + at.stop)
            own = None if pull is None else pull[:, at]
            draft.write(name, start, feedback.encode(rows, kind, factor, own))
            self._advance(rows.size)

        self._workers.run(write, slices(count, _ROWS))


def _check_finite(name: str, x: Floats) -> None:
    if x.size and not max(x.max(), -x.min()) < 1e15:  # whose squares float32 can still add up
        raise BadModel(
            f"the inputs of tensor {name!r} overflow on the calibration text; "
            "check that the model runs, or quantize it without --calibration"
        )
