"""The reference operations against their definitions, one number at a time."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.reference.memory import ReferenceMemory
from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import Capacity, Step
from dunnock.formats import quants
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, DeltaRule, Heads, Norm, Rope

LENGTHS = (40, 3)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def step_of(*spans):
    """One sequence for each range of positions."""
    positions, offsets = np.concatenate(spans), np.cumsum([0, *map(len, spans)])
    pages, slots = np.array([[2, 0], [1, 0]]), np.array([1, 0])
    return Step(positions, positions, positions, offsets, pages, slots, positions[:0], 0)


def ops_for(*layers, kv_type="f32"):
    memory = ReferenceMemory(Network("test", layers, None, 1, 1, 64), Capacity(43, 2, 3, kv_type))
    return NumpyOps(step_of(*map(range, LENGTHS)), {}, memory)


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
        {"score_cap": 0.7},
        {"causal": False, "window": 5, "distance_bias": normal(4, 7)},
        {
            "rope": Rope(np.float32([1, 0.3, 0.01]), 1.2),
            "query_norm": Norm(normal(8, seed=4), 1e-5),
            "key_norm": Norm(normal(8, seed=5), 1e-5),
        },
        {"value_norm": Norm(normal(8, seed=6), 1e-5), "query_scales": normal(64, seed=7)},
    ],
)
def test_attention(options):
    heads = Heads(count=4, kv_count=2, size=8, scale=0.3, **options)
    queries, keys, values = normal(43, 4, 8), normal(43, 2, 8, seed=1), normal(43, 2, 8, seed=2)
    got = ops_for(heads).attention(*(x.reshape(43, -1) for x in (queries, keys, values)), heads)
    for start, length in zip((0, 40), LENGTHS, strict=True):
        for own, head in np.ndindex(length, 4):
            query = prepared(queries[start + own, head], own, heads.query_norm, heads.rope)
            query *= 1 if heads.query_scales is None else heads.query_scales[own]
            total, mixed = 0, 0
            for other in range(own + 1 if heads.causal else length):
                if heads.window and abs(own - other) >= heads.window:
                    continue
                key = prepared(keys[start + other, head // 2], other, heads.key_norm, heads.rope)
                score = 0.3 * query @ key
                if heads.score_cap:
                    score = heads.score_cap * math.tanh(score / heads.score_cap)
                if heads.distance_bias is not None:
                    score += heads.distance_bias[head, 3 + max(-3, min(other - own, 3))]
                total += math.exp(score)
                value = prepared(values[start + other, head // 2], other, heads.value_norm, None)
                mixed += math.exp(score) * value
            row = got[start + own].reshape(4, 8)[head]
            np.testing.assert_allclose(row, mixed / total, atol=2e-5)


def test_attention_sees_values_as_stored():
    heads = Heads(count=2, kv_count=2, size=8, scale=1)
    zeros, values = np.zeros((43, 16), np.float32), np.zeros((43, 16), np.float32)
    values[0, :3] = 1e9, -1e9, 1 + 2**-12
    got = ops_for(heads, kv_type="f16").attention(zeros, zeros, values, heads)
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


def test_a_q8_0_cache_rounds_as_gguf_does():
    heads, values = Heads(count=1, kv_count=1, size=32, scale=1), normal(43, 32)
    got = ops_for(heads, kv_type="q8_0").attention(values, values, values, heads)
    assert got[0].tolist() == quants.decode(quants.encode(values, "Q8_0"), "Q8_0")[0].tolist()


@pytest.mark.parametrize("window", [None, 5])
def test_a_layer_with_a_source_reads_its_keys_and_values(window):
    first = Heads(count=4, kv_count=2, size=8, scale=0.3, window=window)
    second = Heads(count=4, kv_count=2, size=8, scale=0.3, window=window, source=first)
    ops, queries = ops_for(first, second), normal(43, 32)
    expected = ops.attention(queries, normal(43, 16, seed=1), normal(43, 16, seed=2), first)
    np.testing.assert_array_equal(ops.attention(queries, None, None, second), expected)


CONVOLUTION = Convolution(normal(4, 32, seed=1), normal(32, seed=2), "relu")
RULE = DeltaRule(4, 2, 3, 5, -abs(normal(4)), normal(4, seed=1), Norm(normal(5, seed=2), 1e-5))
WINDOW = Heads(count=2, kv_count=1, size=8, scale=0.3, window=6)


def test_convolution():
    x = normal(43, 32)
    got = ops_for().convolve(x, CONVOLUTION)
    for rows, column in ((slice(0, 40), 3), (slice(40, 43), 31)):
        full = np.convolve(x[rows, column], CONVOLUTION.weight[::-1, column])[:-3]
        expected = np.maximum(full + CONVOLUTION.bias[column], 0)
        np.testing.assert_allclose(got[rows, column], expected, atol=1e-5)


@pytest.mark.parametrize(("tiled", "key_heads"), [(False, [0, 0, 1, 1]), (True, [0, 1, 0, 1])])
def test_delta_rule(tiled, key_heads):
    x, decays, strengths = normal(43, 32), normal(43, 4, seed=1), normal(43, 4, seed=2)
    got = ops_for().delta(x, decays, strengths, replace(RULE, tiled=tiled)).reshape(43, 4, 5)
    for head, key in enumerate(key_heads):
        for t in range(43):
            if t in (0, 40):
                state = np.zeros((3, 5))
            q, k = (u / math.sqrt(u @ u + 1e-6) for u in x[t, :12].reshape(2, 2, 3)[:, key])
            state *= (1 + math.exp(decays[t, head] + RULE.decay_bias[head])) ** RULE.rates[head]
            error = x[t, 12:].reshape(4, 5)[head] - k @ state
            state += np.outer(k, error) / (1 + math.exp(-strengths[t, head]))
            expected = prepared(q @ state / math.sqrt(3), t, RULE.norm, None)
            np.testing.assert_allclose(got[t, head], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape", "run"),
    [
        (CONVOLUTION, (3, 32), lambda ops, x: ops.convolve(x, CONVOLUTION)),
        (RULE, (4, 3, 5), lambda ops, x: ops.delta(x, x[:, :4], x[:, 4:8], RULE)),
        (
            WINDOW,
            (2, 5, 1, 8),
            lambda ops, x: ops.attention(x[:, :16], x[:, :8], x[:, -8:], WINDOW),
        ),
    ],
)
def test_a_state_carries_a_sequence_from_step_to_step(layer, shape, run):
    x, memory = normal(40, 32), ops_for(layer).memory
    whole = run(NumpyOps(step_of(range(40)), {}, memory), x)
    spans = (range(2), range(2, 3), range(3, 30), range(30, 40))
    parts = [run(NumpyOps(step_of(span), {}, memory), x[span]) for span in spans]
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-5)
    kept = (
        memory.rings[layer][1][:, memory.seen(layer, 40)]
        if layer is WINDOW
        else memory.states[layer, 1]
    )
    assert kept.shape == shape
