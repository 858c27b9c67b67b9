"""Narrowing a vocabulary to candidates without sorting it.

Every function returns indices in ascending order, and keeps the lower index of two equal values.
"""

import numpy as np
from numpy.typing import NDArray

from dunnock.errors import SamplingError

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

_COLUMNS = 1024


def require_finite(value: np.float32) -> None:
    """Refuse a row of logits, given its minimum or maximum. NaN shows in both."""
    if not -np.inf < value < np.inf:
        raise SamplingError("the model's logits are not finite")


def top_k(values: Floats, k: int) -> Indices:
    """The `k` largest values."""
    if k >= len(values):
        return np.arange(len(values))
    columns = max(_COLUMNS, 4 * k)
    rows = len(values) // columns
    if rows < 2:
        return _largest(values, k, _kth(values, k))
    # k columns each hold a value of at least the k-th largest column maximum, so that bounds the
    # k-th largest value from below, and nearly always leaves little more than k candidates.
    maxima = values[: rows * columns].reshape(rows, columns).max(axis=0)
    candidates = (values >= _kth(maxima, k)).nonzero()[0]
    if len(candidates) == k:
        return candidates
    values = values[candidates]
    return candidates[_largest(values, k, _kth(values, k))]


def top_p(weights: Floats, p: float) -> Indices:
    """The fewest of the largest weights, one at least, that hold the share `p` of their sum."""
    if len(weights) <= _COLUMNS:
        return _nucleus(weights, p * weights.sum(dtype=np.float64))
    total = float(weights.sum())
    # Weights below this cannot add up to the share that is dropped, so none of them is needed.
    floor = (1 - p) * total / len(weights)
    candidates = (weights >= min(floor, weights.max())).nonzero()[0]
    return candidates[_nucleus(weights[candidates], p * total)]


def _nucleus(weights: Floats, mass: float) -> Indices:
    descending = np.sort(weights)[::-1]
    count = min(int(descending.cumsum(dtype=np.float64).searchsorted(mass)) + 1, len(weights))
    return _largest(weights, count, descending[count - 1])


def _kth(values: Floats, k: int) -> np.float32:
    return np.float32(np.partition(values, len(values) - k)[-k])


def _largest(values: Floats, count: int, smallest: np.float32) -> Indices:
    """The `count` largest values, given the smallest of them."""
    kept = (values >= smallest).nonzero()[0]
    if extra := len(kept) - count:
        return np.delete(kept, (values[kept] == smallest).nonzero()[0][-extra:])
    return kept
