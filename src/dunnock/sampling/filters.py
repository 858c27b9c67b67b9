"""Narrowing a vocabulary to candidates without sorting it.

Every function returns indices in ascending order, and keeps the lower index of two equal values.
"""

import numpy as np
from numpy.typing import NDArray

from dunnock.errors import SamplingError

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_COLUMNS = 2048


def require_finite(value: np.float32 | float) -> None:
    """Refuse a row of logits, given its minimum, maximum or sum. NaN shows in each."""
    if not -np.inf < value < np.inf:
        raise SamplingError("the model's logits are not finite")


def top_k(values: Floats, k: int) -> Indices:
    """The `k` largest values."""
    if k >= len(values):
        return np.arange(len(values))
    columns = max(_COLUMNS, 4 * k)
    whole = len(values) - len(values) % columns
    if whole < 2 * columns:
        return _largest(values, k, _kth(values, k))
    # Seen as a grid, the k largest values lie in the columns with the k largest maxima. So one
    # pass over the vocabulary leaves only those columns to search.
    maxima = values[:whole].reshape(-1, columns).max(axis=0)
    ragged = maxima[: len(values) - whole]
    np.maximum(ragged, values[whole:], out=ragged)
    floor = _kth(maxima, k)
    rows = np.arange(0, len(values), columns)
    cells: Indices = (rows[:, None] + (maxima >= floor).nonzero()[0]).ravel()
    cells = cells[: cells.searchsorted(len(values))]
    cells = cells.compress(values.take(cells) >= floor)
    if len(cells) == k:
        return cells
    values = values[cells]
    return cells[_largest(values, k, _kth(values, k))]


def top_p(weights: Floats, p: float) -> Indices:
    """The fewest of the largest weights, one at least, that hold the share `p` of their sum."""
    if len(weights) <= _COLUMNS:
        return _nucleus(weights, p, 0.0)
    total = float(weights.sum())
    # The weights below `floor` cannot add up to the share that is dropped, so none is needed.
    # A model is mostly sure enough that a far higher floor will do.
    floor = min((1 - p) * total / len(weights), float(weights.max()))
    for factor in (256, 16, 1):
        candidates = (weights >= floor * factor).nonzero()[0]
        kept = weights[candidates]
        if (rest := total - float(kept.sum())) < (1 - p) * total and len(kept):
            break
    return candidates[_nucleus(kept, p, max(rest, 0.0))]


def _nucleus(weights: Floats, p: float, rest: float) -> Indices:
    """`top_p` among the largest weights, given the sum of the others."""
    descending = np.sort(weights)[::-1]
    running = np.add.accumulate(descending, dtype=np.float64)
    count = min(int(running.searchsorted(p * (running[-1] + rest))) + 1, len(weights))
    return _largest(weights, count, descending[count - 1])


def _kth(values: Floats, k: int) -> np.float32:
    values = values.copy()
    values.partition(len(values) - k)
    kth: np.float32 = values[-k]
    return kth


def _largest(values: Floats, count: int, smallest: np.float32) -> Indices:
    """The `count` largest values, given the smallest of them."""
    kept = (values >= smallest).nonzero()[0]
    if extra := len(kept) - count:
        return np.delete(kept, (values[kept] == smallest).nonzero()[0][-extra:])
    return kept
