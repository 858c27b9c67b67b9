"""Rounds each matrix for the inputs that it gets, and writes it."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from dunnock.errors import BadModel
from dunnock.export.blocks import feedback
from dunnock.export.blocks.grids import GRIDS
from dunnock.export.calibration.statistics import Inputs, K, Moments, second_moments, token_weights
from dunnock.export.draft import Draft
from dunnock.export.workers import Workers, slices
from dunnock.formats.tensor import Floats

_ROWS = 256  # that one thread rounds at once
_TIED_DAMPING = K("TIED", 0.3)


class Rounder:
    def __init__(self, draft: Draft, workers: Workers, advance: Callable[[int], None]) -> None:
        """`advance` is told how many weights each step has written."""
        self._draft, self._workers, self._advance = draft, workers, advance
        # Several matrices in a row may take the same inputs. Their statistics last as long.
        self._inputs: dict[int, Inputs] = {}

    def is_written(self, name: str) -> bool:
        return not self._draft.unwritten[name]

    def round_matrix(self, name: str, x: Floats, residual: Floats | None, scale: float) -> None:
        """`x` and `residual` are pairs. The outputs are added to `residual`, times `scale`."""
        if self.is_written(name):
            return
        if residual is not None or id(x) not in self._inputs:
            _check_finite(name, x)
            self._inputs.clear()
            # A view would keep `x` itself alive, so `Inputs` keeps only what it derives from it.
            self._inputs[id(x)] = Inputs(
                x, None if residual is None else residual[0], self._workers
            )
            weakref.finalize(x, self._inputs.pop, id(x), None)
        inputs = self._inputs[id(x)]
        drift = (
            None
            if residual is None or not scale or not K("DRIFT", 1)
            else (residual[0] - residual[1]) / scale
        )
        size, rows = GRIDS[self._draft.kinds[name]].size, self._draft.tensors[name].rows
        factor, pull = inputs.moments.factor(size), None
        if residual is not None or K("ALL", 1):
            pull = inputs.pull(x, self._draft.floats(name, 0, rows), factor, drift)
        self._write(name, 0, rows, factor, pull)

    def round_head(self, name: str, x: Floats, *, is_tied: bool) -> None:
        """Error feedback makes the weights' own errors larger, which a tied table cannot afford."""
        if self.is_written(name):
            return
        _check_finite(name, x)
        sums = second_moments(x[1] * token_weights(x[1]), self._workers)
        moments = Moments(sums, x.shape[1], self._workers, _TIED_DAMPING * is_tied)
        factor = moments.factor(GRIDS[self._draft.kinds[name]].size)
        self._write(name, 0, self._draft.tensors[name].rows, factor)

    def for_experts(self, x: Floats) -> Callable[..., None]:
        """`round_expert` for one layer, all of whose tokens have the inputs `x`."""
        return partial(self._round_expert, second_moments(x * token_weights(x), self._workers))

    def _round_expert(
        self,
        layer: Floats,
        names: Iterable[str],
        expert: int,
        x: Floats,
        shares: Floats,
        *,
        is_first: bool,
    ) -> None:
        """A token counts by its share of the expert's output.

        An expert sees few tokens, so its first matrices lean on those of the whole `layer` too.
        """
        if not (names := [name for name in names if not self.is_written(name)]):
            return
        _check_finite(names[0], x)
        columns = x.shape[1]
        sums, tokens = np.zeros((columns, columns), np.float32), 0.0
        if shares.any():
            weights = np.abs(shares / shares.max()) ** K("SH", 1)
            sums = second_moments(x * (weights * token_weights(x)), self._workers)
            tokens = float(np.square(weights).sum() ** 2 / (weights**4).sum())
        if is_first and layer.any():
            prior = K("PRIOR", 1) * columns
            sums += layer * (prior / max(tokens, 1) * (sums.trace() or 1) / layer.trace())
            tokens += 4 * prior
        moments = Moments(sums, max(tokens, 1), self._workers)
        for name in dict.fromkeys(names):
            rows = self._draft.tensors[name].shape[-2]
            factor = moments.factor(GRIDS[self._draft.kinds[name]].size)
            self._write(name, expert * rows, rows, factor)

    def _write(
        self, name: str, first: int, count: int, factor: feedback.Factor, pull: Floats | None = None
    ) -> None:
        draft = self._draft

        def write(at: slice) -> None:
            rows = draft.floats(name, first + at.start, first + at.stop)
            own = None if pull is None else pull[:, at]
            draft.write(
                name, first + at.start, feedback.encode(rows, draft.kinds[name], factor, own)
            )
            self._advance(rows.size)

        self._workers.run(write, slices(count, _ROWS))


def _check_finite(name: str, x: Floats) -> None:
    if x.size and not max(x.max(), -x.min()) < 1e15:  # whose squares float32 can still add up
        raise BadModel(
            f"the inputs of tensor {name!r} overflow on the calibration text; "
            "check that the model runs, or quantize it without --calibration"
        )
