"""What a matrix's inputs say about how to round it."""

import os
from dataclasses import dataclass, field

import numpy as np

from dunnock.export.blocks.feedback import Factor, factorize
from dunnock.export.workers import Workers, slices
from dunnock.formats.tensor import Floats


def K(n, d):
    return float(os.environ.get(n, d))


_TILE = 512
# A token's inputs count for at most so many times the median token's.
_MOST_ENERGY = K("CLIP", 8.0)


def token_weights(inputs: Floats, residual: Floats | None = None) -> Floats:
    """[tokens, 1]: a factor for each token's inputs and errors.

    A few tokens, such as each sequence's first, have activations a thousand times the others'.
    The next norm divides by them, so their errors count only in proportion.
    """
    excess = np.maximum(_relative_energy(inputs) / _MOST_ENERGY, 1)
    if residual is not None:
        excess = np.maximum(excess, _relative_energy(residual) * K("RES", 1))
    weights: Floats = excess[:, None] ** -0.5
    return weights


def _relative_energy(x: Floats) -> Floats:
    energy: Floats = np.einsum("ij,ij->i", x, x)
    return energy / (np.median(energy) or energy.max() or 1)


def second_moments(x: Floats, workers: Workers) -> Floats:
    """`x.T @ x`"""
    moments = np.empty((x.shape[1], x.shape[1]), np.float32)

    def fill(tile: tuple[slice, slice]) -> None:
        down, across = tile
        moments[down, across] = part = x[:, down].T @ x[:, across]
        moments[across, down] = part.T

    bands = slices(x.shape[1], _TILE)
    workers.run(fill, [(down, across) for i, down in enumerate(bands) for across in bands[i:]])
    return moments


def matmul(a: Floats, b: Floats, workers: Workers, out: Floats | None = None) -> Floats:
    result = np.empty((len(a), b.shape[1]), np.float32) if out is None else out
    workers.run(lambda rows: np.matmul(a[rows], b, out=result[rows]), slices(len(a), _TILE))
    return result


@dataclass
class Moments:
    """The second moments of some inputs, and their factors for each size of block."""

    sums: Floats  # [columns, columns]
    tokens: float  # how many they rest on
    workers: Workers
    floor: float = 0.0  # further damping, as a share of the mean of the diagonal
    _factors: dict[int, Factor] = field(default_factory=dict)

    def factor(self, size: int) -> Factor:
        """Correlations that few tokens show are mostly chance, so those get more damping.

        Each column's damping goes by its own size and the median, since the mean follows outliers.
        """
        if size not in self._factors:
            diagonal = self.sums.diagonal()
            usual = np.median(diagonal) or diagonal.mean() or 1
            share = 0.01 + K("DAMP", 1.0) * len(diagonal) / self.tokens
            p = K("POW", 0.5)
            damping = share * np.maximum(diagonal, usual / 100) ** p * usual ** (1 - p)
            damping += 1e-3 * diagonal + self.floor * diagonal.mean()
            self._factors[size] = factorize(self.sums, damping, size, self.workers)
        return self._factors[size]


class Inputs:
    """One matmul's inputs in the source model, and in the model as rounded so far."""

    def __init__(self, pair: Floats, residual: Floats | None, workers: Workers) -> None:
        """`pair` is [2, tokens, columns]. `residual` is what the source adds the outputs to."""
        self._workers = workers
        self._weights = token_weights(pair[0], residual)
        self._rounded = pair[1] * self._weights
        self.moments = Moments(second_moments(self._rounded, workers), pair.shape[1], workers)
        middle = pair.shape[1] // 2
        self._halves = slice(middle), slice(middle, None)
        self._crosses: list[Floats] = []  # the regression of the inputs' own shortfall

    def pull(self, pair: Floats, matrix: Floats, factor: Factor, drift: Floats | None) -> Floats:
        """[columns, rows]: what moves the matrix's outputs back to those of the source model.

        It is a regression, on the rounded model's inputs, of how far the outputs fall short, plus
        the `drift` of the residual. Each half of the text gives an estimate, and each direction is
        kept only as far as the two agree.
        """
        workers = self._workers
        if drift is None and (self._crosses or 2 * len(matrix) > matrix.shape[1]):
            self._crosses = self._crosses or self._regress(pair[0] - pair[1])
            sums = [matmul(cross, matrix.T, workers) for cross in self._crosses]
        else:
            shortfall = matmul(pair[0] - pair[1], matrix.T, workers)
            sums = self._regress(shortfall if drift is None else shortfall + drift)

        def whiten(columns: Floats) -> None:
            columns[:] = factor.whitened(columns)

        workers.run(whiten, [half[:, at] for half in sums for at in slices(len(matrix), _TILE)])
        total, difference = sums[0] + sums[1], sums[0] - sums[1]
        noise, energy = (np.einsum("ij,ij->i", x, x) for x in (difference, total))
        total *= K("ALPHA", 1) * np.maximum(1 - noise / np.maximum(energy, 1e-30), 0)[:, None]
        return total

    def _regress(self, targets: Floats) -> list[Floats]:
        targets *= self._weights
        return [matmul(self._rounded[at].T, targets[at], self._workers) for at in self._halves]
