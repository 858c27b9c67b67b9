"""Rounds a matrix so that its outputs change least, and not its weights.

With `H` the second moments of the inputs and `e` a row's error, the cost is `e @ H @ e`. Factor
`H = L.T @ L` with `L` lower triangular, and that is the sum of squares of `L @ e`, whose term `k`
depends on columns up to `k` alone. So each column in turn is rounded to cancel what the earlier
ones left in its term, as in GPTQ and LDLQ.

A scale that was chosen beforehand would no longer suit the values once they have moved. So each
block is rounded in full under every candidate scale, and the cheapest result stays.
"""

from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.jit.isa import choose
from dunnock.export.blocks.encoding import choose_units, fit_scales, transposed
from dunnock.export.blocks.grids import GRIDS
from dunnock.export.blocks.kernels import Launcher, RoundBlocks
from dunnock.export.blocks.packing import Rounded, pack
from dunnock.export.workers import Workers, slices
from dunnock.formats.tensor import Bytes, Floats

_PANEL = 128  # columns that a step of the Cholesky factorization takes


@dataclass(frozen=True)
class Factor:
    """`L`, with its rows and columns in the order of rounding."""

    order: np.ndarray  # [blocks, size]: columns, with each block's together
    lower: Floats  # [columns, columns]
    inverses: Floats  # [blocks, size, size]: of the blocks on the diagonal
    feedback: Floats  # [blocks, size, size]: those blocks, with each row over its diagonal entry
    costs: Floats  # [blocks, size]: the squares of the diagonal

    def whitened(self, columns: Floats) -> Floats:
        """The `z` for which `L.T @ z` equals `columns` in the order of rounding."""
        z: Floats = columns[self.order.ravel()]
        size = self.order.shape[1]
        for block, at in reversed([*enumerate(slices(len(z), size))]):
            z[at] = self.inverses[block].T @ (z[at] - self.lower[at.stop :, at].T @ z[at.stop :])
        return z


def factorize(moments: Floats, damping: Floats, size: int, workers: Workers) -> Factor:
    """Factor `moments + diag(damping)`, for blocks of `size`.

    Columns with large inputs go first, while there are many others to make up for their errors.
    """
    diagonal = (moments.diagonal() + damping).reshape(-1, size)
    blocks = np.argsort(-diagonal.sum(axis=1), kind="stable")
    order = blocks[:, None] * size + np.argsort(-diagonal[blocks], axis=1, kind="stable")
    backwards = order.ravel()[::-1]
    matrix = moments[backwards].take(backwards, axis=1)
    np.fill_diagonal(matrix, diagonal.ravel()[backwards])
    _cholesky(matrix, workers)
    lower = np.ascontiguousarray(matrix[::-1, ::-1].T)
    squares = np.stack([lower[at, at] for at in slices(len(lower), size)])
    pivots = squares.diagonal(axis1=1, axis2=2)
    costs = np.ascontiguousarray(np.square(pivots / pivots.mean()))
    return Factor(order, lower, np.linalg.inv(squares), squares / pivots[..., None], costs)


def encode(rows: Floats, kind: str, factor: Factor, pull: Floats | None = None) -> Bytes:
    """[rows, columns] -> [rows, row bytes], for the least sum of squares of `L @ e + pull`."""
    grid, order, weights = GRIDS[kind], factor.order, transposed(rows)
    shape = len(order), grid.size, weights.shape[1]
    rounded = Rounded(np.empty(shape, np.int8), *np.ones((2, 2, len(order), shape[2]), np.float32))
    if grid.multiples:
        importance = np.empty(order.size, np.float32)
        importance[order] = factor.costs
        fitted = fit_scales(weights.reshape(shape), grid, importance, 0.0)
        rounded.units[:] = choose_units(fitted, grid)
    errors = weights[order.ravel()]  # a block's weights turn into its errors once it is rounded
    search = Launcher(RoundBlocks(choose(), grid, 0.0, feeds_back=True))
    levels, scales = np.empty(shape[1:], np.int8), np.zeros((2, shape[2]), np.float32)
    for step, at in enumerate(slices(order.size, grid.size)):
        block = order[step, 0] // grid.size
        left = factor.lower[at, : at.start] @ errors[: at.start]
        if pull is not None:
            left[:, : len(rows)] += pull[at]
        units = np.ascontiguousarray(rounded.units[:, block])
        search(
            (errors[at] + factor.inverses[step] @ left)[None],
            importance=factor.costs[step],
            feedback=factor.feedback[step],
            units=units,
            scales=scales,
            levels=levels,
        )
        scale, offset = scales * units
        errors[at] -= levels * scale + offset
        rounded.scales[:, block], rounded.levels[block, order[step] % grid.size] = scales, levels
    return pack(rounded, kind)[: len(rows)]


def _cholesky(matrix: Floats, workers: Workers) -> None:
    """Overwrite `matrix` with its lower factor. NumPy's own would need copies in float64."""

    def eliminate(panel: slice) -> None:
        done = matrix[panel, : panel.start]
        square = np.linalg.cholesky(matrix[panel, panel] - done @ done.T)
        inverse, below = np.linalg.inv(square).T, matrix[panel.stop :]

        def solve(rows: slice) -> None:
            rest = below[rows, panel] - below[rows, : panel.start] @ done.T
            below[rows, panel] = rest @ inverse

        workers.run(solve, slices(len(below), 4 * _PANEL))
        matrix[panel, panel], matrix[panel, panel.stop :] = square, 0

    for panel in slices(len(matrix), _PANEL):
        eliminate(panel)
