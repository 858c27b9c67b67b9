"""What a matrix's inputs say about how to round it."""

from dataclasses import dataclass, field

import numpy as np

from dunnock.export.blocks.feedback import Factor, factorize
from dunnock.export.workers import Workers, slices
from dunnock.formats.tensor import Floats

_TILE = 512
_MOST_ENERGY = 8.0  # a token's inputs count for at most so many times the median token's


def token_weights(inputs: Floats, residual: Floats | None = None) -> Floats:
    """[tokens, 1]: a factor for each token's inputs and errors.

    A few tokens, such as each sequence's first, have activations a thousand times the others'.
    The next norm divides by them, so their errors count only in proportion.
    """
    excess = np.maximum(_relative_energy(inputs) / _MOST_ENERGY, 1)
    if residual is not None:
        excess = np.maximum(excess, _relative_energy(residual))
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
            share = 0.01 + len(diagonal) / self.tokens
            damping = share * np.sqrt(np.maximum(diagonal, usual / 100)) * np.sqrt(usual)
            damping += 1e-3 * diagonal + self.floor * diagonal.mean()
            self._factors[size] = factorize(self.sums, damping, size, self.workers)
        return self._factors[size]


def correction(weighted: Floats, shortfall: Floats, factor: Factor, workers: Workers) -> Floats:
    """[columns, rows]: the pull on a matrix that makes up for a `shortfall` in its outputs.

    It is a regression of that on the `weighted` inputs. Each half of the text gives an estimate,
    and each direction is kept only as far as the two agree, so that noise is not fitted.
    """
    halves = slice(len(weighted) // 2), slice(len(weighted) // 2, None)
    sums = [matmul(weighted[at].T, shortfall[at], workers) for at in halves]

    def whiten(columns: Floats) -> None:
        columns[:] = factor.whitened(columns)

    workers.run(whiten, [half[:, at] for half in sums for at in slices(half.shape[1], _TILE)])
    total, difference = sums[0] + sums[1], sums[0] - sums[1]
    noise, energy = (np.square(x).sum(axis=1, dtype=np.float64) for x in (difference, total))
    total *= np.maximum(1 - noise / np.maximum(energy, 1e-30), 0).astype(np.float32)[:, None]
    return total
