"""The reference operations against their definitions, one number at a time."""

import math

import numpy as np
import pytest

from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import PAGE_TOKENS, Step
from dunnock.models.ops import Heads, Norm, Rope

LENGTHS = (40, 3)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ops_for(heads=None, dtype=np.float32):
    positions = np.concatenate([np.arange(length) for length in LENGTHS])
    pages = np.array([[2, 0], [1, 0]])
    step = Step(positions, positions, positions, np.array([0, 40, 43]), pages, positions[:0], 0)
    return NumpyOps(step, {}, {heads: np.full((3, 2, PAGE_TOKENS, 2, 8), np.nan, dtype)})


def prepared(vector, position, norm, rope):
    vector = vector.astype(np.float64)
    if norm:
        vector *= norm.weight / math.sqrt(np.mean(vector**2) + norm.epsilon)
    if rope:
        turned = (vector[:3] + 1j * vector[3:6]) * np.exp(1j * position * rope.frequencies)
        vector[:6] = rope.magnitude * np.concatenate([turned.real, turned.imag])
    return vector


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 5},
        {"causal": False},
        {"causal": False, "window": 5, "distance_bias": normal(4, 7)},
        {
            "rope": Rope(np.float32([1, 0.3, 0.01]), 1.2),
            "query_norm": Norm(normal(8, seed=4), 1e-5),
            "key_norm": Norm(normal(8, seed=5), 1e-5),
        },
    ],
)
def test_attention(options):
    heads = Heads(count=4, kv_count=2, size=8, scale=0.3, **options)
    queries, keys, values = normal(43, 4, 8), normal(43, 2, 8, seed=1), normal(43, 2, 8, seed=2)
    got = ops_for(heads).attention(*(x.reshape(43, -1) for x in (queries, keys, values)), heads)
    for start, length in zip((0, 40), LENGTHS, strict=True):
        for own, head in np.ndindex(length, 4):
            query = prepared(queries[start + own, head], own, heads.query_norm, heads.rope)
            total, mixed = 0, 0
            for other in range(own + 1 if heads.causal else length):
                if heads.window and abs(own - other) >= heads.window:
                    continue
                key = prepared(keys[start + other, head // 2], other, heads.key_norm, heads.rope)
                score = 0.3 * query @ key
                if heads.distance_bias is not None:
                    score += heads.distance_bias[head, 3 + max(-3, min(other - own, 3))]
                total += math.exp(score)
                mixed += math.exp(score) * values[start + other, head // 2]
            row = got[start + own].reshape(4, 8)[head]
            np.testing.assert_allclose(row, mixed / total, atol=2e-5)


def test_attention_sees_values_as_stored():
    heads = Heads(count=2, kv_count=2, size=8, scale=1)
    zeros, values = np.zeros((43, 16), np.float32), np.zeros((43, 16), np.float32)
    values[0, :3] = 1e9, -1e9, 1 + 2**-12
    got = ops_for(heads, np.float16).attention(zeros, zeros, values, heads)
    assert got[0, :3].tolist() == [65504, -65504, 1]


@pytest.mark.parametrize(
    ("name", "at_minus_one", "at_two"),
    [
        ("silu", -0.268941, 1.761594),
        ("gelu", -0.158655, 1.954500),
        ("gelu_tanh", -0.158808, 1.954598),
        ("relu", 0, 2),
    ],
)
def test_activations(name, at_minus_one, at_two):
    x = np.float32([[-1, 2, -1e4, 1e4]])
    got = ops_for().activate(x, name, times=np.float32([[1, 1, 1, 1e-4]]))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got[0], [at_minus_one, at_two, 0, 1], atol=2e-6)


def test_layer_norm():
    norm = Norm(np.float32([2, 3]), epsilon=5, bias=np.float32([1, 0]), centered=True)
    np.testing.assert_allclose(ops_for().norm(np.float32([[3, 7]]), norm), [[-1 / 3, 2]], atol=1e-6)
