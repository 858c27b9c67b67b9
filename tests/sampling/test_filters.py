import numpy as np
import pytest

from dunnock.sampling.filters import top_k, top_p


def rows(size):
    noise = np.random.default_rng(size).standard_normal(size).astype(np.float32)
    crowded = noise.copy()
    crowded[5::2048] += 20  # the best all share one column
    masked = np.where(noise > 2.5, noise, -np.inf)
    masked[0] = 0
    return [noise * 6, noise, noise.round(), np.sort(noise), noise * 0, crowded, masked]


@pytest.mark.parametrize("size", [1, 7, 4096, 4097, 50_257])
def test_top_k_equals_a_stable_sort(size):
    for values in rows(size):
        order = np.argsort(-values, kind="stable")
        for k in (1, 2, 40, 700, 20_000, size, size + 1):
            assert np.array_equal(top_k(values, k), np.sort(order[:k]))


@pytest.mark.parametrize("size", [1, 7, 4097, 50_257])
def test_top_p_equals_a_stable_sort(size):
    for values in rows(size):
        weights = np.exp(values - values.max())
        order = np.argsort(-weights, kind="stable")
        shares = np.cumsum(weights[order], dtype=np.float64) / weights.sum(dtype=np.float64)
        for p in (0, 0.1, 0.5, 0.9, 0.999):
            kept = top_p(weights, p)
            assert np.array_equal(kept, np.sort(order[: len(kept)]))
            rounding = 1e-6  # of a float32 sum
            assert shares[len(kept) - 1] >= p - rounding
            assert len(kept) == 1 or shares[len(kept) - 2] < p + rounding
