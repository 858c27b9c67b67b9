"""Networks that between them take every path of every operation."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import Mamba, Mixture, Mlp
from dunnock.models.network import Network
from dunnock.models.ops import (
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Hadamard,
    Heads,
    Linear,
    Norm,
    Rope,
    Routing,
    StateSpace,
)
from tests.backends.cpu.harness import Body, attention_network, network, normal, random_tensor

QUANTIZED = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "Q1_0", "Q2_0", "Q2_0_G128", "TQ2_0", "TQ2_0_G128"),
    *("MXFP4", "NVFP4"),
)
# The bits that a weight takes on the device, for types that grow there.
WIDENED = {"IQ1_S": 2.32, "IQ1_M": 3.07, "IQ2_XXS": 3.32, "IQ2_XS": 3.57, "IQ2_S": 3.57}
WIDENED |= {"IQ3_XXS": 4.32, "IQ3_S": 4.32, "TQ1_0": 2.07, "PTQ1_0": 2.13}
TOKENS = 150
_RANDOM = np.random.default_rng(0)


def weight(kind, rows, columns):
    if kind not in (*WIDENED, "TQ2_0_G128", "MXFP4", "NVFP4"):
        return random_tensor(_RANDOM, kind, rows, columns)
    values, size = quants.block_size(kind)
    # Random bits make scales of any size, so only the blocks with moderate values are kept.
    blocks = _RANDOM.integers(0, 256, (2**18 // values, size), np.uint8)
    largest = np.abs(quants.decode(blocks, kind)).max(axis=1)
    moderate = blocks[(largest > 0.5) & (largest < 16)]
    stored = _RANDOM.choice(moderate, rows * columns // values).reshape(rows, -1)
    return Tensor(kind, kind, (rows, columns), lambda start, stop: stored[start:stop])


def matmuls(kind, columns, rows=40):
    """Two matmuls that are joined, and one with a residual, of rows that are looked up."""

    def body(ops, x, first, second, third):
        both = ops.add(ops.linear(x, first), ops.linear(x, second))
        return ops.linear(x, third, residual=both)

    biases = (None, normal(_RANDOM, rows), normal(_RANDOM, rows))
    linears = [Linear(weight(kind, rows, columns), bias) for bias in biases]
    return network(weight(kind, TOKENS, columns), rows, body, *linears)


def rotation(block, width, inverse=False):
    return Hadamard(block, np.sign(normal(_RANDOM, width)), inverse)


def rotated(kind, block, width):
    """Scaled matmuls of one input, with two rotations and with none. Some are fused."""

    def body(ops, x, undo, *linears):
        x = ops.hadamard(x, undo)
        *parts, last = linears
        return ops.linear(x, last, reduce(ops.add, [ops.linear(x, linear) for linear in parts]))

    one, other = rotation(block, width), rotation(32, width)
    options = [(one, 0.5), (None, 3.0), (other, None), (one, None), (one, -2.0), (one, 0.25)]
    linears = [
        Linear(weight(kind, 8, width), normal(_RANDOM, 8), scale and np.float32([scale]), turn)
        for turn, scale in options
    ]
    table = normal(_RANDOM, TOKENS, width)
    return network(table, 8, body, rotation(block, width, inverse=True), *linears)


def experts(count, routing, kinds=("F32",) * 3, width=40, inner=24, activation="silu", full=False):
    """If `full`, the matrices have biases and scales. No read may cross from expert to expert."""

    def linear(kind, rows, columns):
        whole = weight(kind, count * rows, columns)

        def read(start, stop):
            assert start // rows == (stop - 1) // rows or (start, stop) == (0, whole.rows)
            return whole.read(start, stop)

        tensor = replace(whole, shape=(count, rows, columns), read=read)
        scales = (1 + normal(_RANDOM, count) / 4) / whole.floats().std() / columns**0.5
        return Linear(tensor, normal(_RANDOM, count, rows), scales) if full else Linear(tensor)

    gate, up = (linear(kind, inner, width) for kind in kinds[:2])
    return Experts(gate, up, linear(kinds[2], width, inner), activation, routing)


def routed(layer, logits=None):
    """Each token has its own input and logits. Whole numbers make ties between experts."""

    def body(ops, x, logits, layer):
        return ops.experts(x, ops.embed(logits, "tokens"), layer)

    if logits is None:
        logits = np.round(2 * normal(_RANDOM, TOKENS, layer.count))
    width = layer.gate.weight.columns
    return network(normal(_RANDOM, TOKENS, width), width, body, Tensor.of("logits", logits), layer)


def rowwise(activation, centered):
    def body(ops, x, norm):
        first, second = ops.columns(x, 3, 1103), ops.columns(x, 50, 1150)
        gated = ops.activate(ops.scale(first, 3.0), activation, times=second)
        return ops.add(ops.norm(gated, norm), ops.activate(second, activation))

    norm = Norm(normal(_RANDOM, 1100), 0.1, normal(_RANDOM, 1100) if centered else None, centered)
    return network(normal(_RANDOM, TOKENS, 1150), 1100, body, norm)


def heads(count, kv_count, size, pairs=None, normed=False, centered=False, **others):
    pairs = size // 2 if pairs is None else pairs
    rope = Rope(np.float32(1e4 ** -(np.arange(pairs) / pairs)), 1.1) if pairs else None
    bias = normal(_RANDOM, size) if centered else None
    norms = [Norm(normal(_RANDOM, size), 0.1, bias, centered) for _ in range(2 * normed)]
    return Heads(count, kv_count, size, size**-0.5, rope, *norms, **others)


def attention(*shape, **options):
    return attention_network(_RANDOM, heads(*shape, **options), TOKENS)


def borrowing(window):
    def twice(ops, x, first, second):
        mixed = ops.attention(x, ops.columns(x, 3, 35), ops.columns(x, 32, 64), first)
        return ops.attention(ops.scale(mixed, 3.0), None, None, second)

    first = heads(2, 1, 32, window=window)
    return network(normal(_RANDOM, TOKENS, 64), 64, twice, first, replace(first, source=first))


def convolution(taps, width, activation, biased=True):
    bias = normal(_RANDOM, width) if biased else None
    layer = Convolution(normal(_RANDOM, taps, width), bias, activation)
    return network(normal(_RANDOM, TOKENS, width), width, lambda ops, *a: ops.convolve(*a), layer)


def _rule(count, key_count, key_size, value_size):
    norm, rates = Norm(normal(_RANDOM, value_size), 1e-3), -np.exp(normal(_RANDOM, count) - 2)
    return DeltaRule(count, key_count, key_size, value_size, rates, normal(_RANDOM, count), norm)


def delta(count, key_count, key_size, value_size, tiled=False):
    def body(ops, x, rule):
        return ops.delta(
            x, ops.scale(ops.columns(x, 1, 1 + count), 4.0), ops.columns(x, 9, 9 + count), rule
        )

    table = normal(_RANDOM, TOKENS, 2 * key_count * key_size + count * value_size)
    rule = replace(_rule(count, key_count, key_size, value_size), tiled=tiled)
    return network(table, count * value_size, body, rule)


def _space(count, key_count, key_size, value_size):
    rates, others = -np.exp(normal(_RANDOM, count) - 2), normal(_RANDOM, 2, count)
    return StateSpace(count, key_count, key_size, value_size, rates, *others)


def scan(count, key_count, key_size, value_size):
    def body(ops, x, space):
        return ops.scan(x, ops.scale(ops.columns(x, 1, 1 + count), 4.0), space)

    table = normal(_RANDOM, TOKENS, 2 * key_count * key_size + count * value_size)
    return network(table, count * value_size, body, _space(count, key_count, key_size, value_size))


def dense(rows, columns, **options):
    return Linear(Tensor.of("linear", normal(_RANDOM, rows, columns) / 8), **options)


def sparse_hybrid():
    """Mamba-2, experts beside a shared one, and a rotated, scaled head."""

    def body(ops, x, mamba, mixture):
        x = ops.outputs(mamba(ops, x, x))
        return mixture(ops, x, x)

    turn, short = rotation(32, 32), Convolution(normal(_RANDOM, 3, 48) / 2)
    inputs = (dense(rows, 32, rotation=turn) for rows in (32, 48, 1))
    norm = Norm(normal(_RANDOM, 32), 1e-3)
    mamba = Mamba(*inputs, short, _space(1, 1, 8, 32), norm, dense(32, 32))
    shared = Mlp(dense(16, 32), dense(16, 32), dense(32, 16), "silu", share=dense(1, 32))
    mixture = Mixture(dense(3, 32), experts(3, Routing(2), width=32, inner=16, full=True), shared)
    table = Tensor.of("table", normal(_RANDOM, TOKENS, 32))
    head = dense(TOKENS, 32, scale=np.float32([0.5]), rotation=turn)
    return Network("sparse", _Sparse(table, body, (mamba, mixture)), head, 32, TOKENS, 128)


class _Sparse(Body):
    """Its function chooses where `outputs` comes."""

    def __call__(self, ops):
        return self.function(ops, ops.embed(self.table, "tokens"), *self.parts)


@dataclass(frozen=True)
class _Hybrid:
    table: Tensor
    norm: Norm
    projections: tuple
    layers: tuple

    def __call__(self, ops):
        paged, windowed, short, rule = self.layers
        x = ops.embed(self.table, "tokens")
        normed = ops.norm(x, self.norm)
        q, k, v = (ops.linear(normed, linear) for linear in self.projections)
        x = ops.add(ops.attention(q, k, v, paged), ops.attention(x, v, k, windowed))
        x = ops.add(x, ops.convolve(x, short))
        mixed = ops.delta(x, ops.columns(x, 0, 1), ops.columns(x, 1, 2), rule)
        return ops.outputs(ops.activate(ops.columns(x, 0, 32), "silu", times=mixed))


def hybrid(**options):
    """A layer with each kind of memory, and a head."""
    short = Convolution(normal(_RANDOM, 3, 64) / 2)
    windowed = heads(2, 1, 32, window=3, sinks=np.float32([1, -1]))
    layers = (heads(2, 1, 32, normed=True), windowed, short, _rule(1, 1, 16, 32))
    table, norm = Tensor.of("table", normal(_RANDOM, TOKENS, 64)), Norm(np.ones(64, "f4"), 1e-6)
    body = _Hybrid(table, norm, (dense(64, 64), dense(32, 64), dense(32, 64)), layers)
    return Network("hybrid", body, dense(TOKENS, 32), 32, TOKENS, 128, **options)


ROWWISE = {
    name: rowwise(name, centered=name.startswith("gelu"))
    for name in ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity")
}
_SCALED = {"query_scales": np.linspace(1, 2, 1024), "value_norm": Norm(np.ones(32, "f4"), 0.1)}
CAUSAL = {
    "grouped": attention(6, 2, 64),
    "normed": attention(16, 1, 128, normed=True),
    "odd": attention(7, 1, 40, pairs=6, normed=True, centered=True),
    "smallest": attention(2, 2, 8, pairs=0),
    "window": attention(2, 1, 96, window=9),
    "window of one": attention(1, 1, 8, window=1),
    "scaled": attention(2, 1, 32, **_SCALED),
    "capped": attention(4, 2, 16, window=9, score_cap=1.5),
    "sinks": attention(4, 1, 16, score_cap=4.0, sinks=np.float32([3, -np.inf, 0, 200])),
    "borrowed": borrowing(None),
    "borrowed window": borrowing(20),
}
BIDIRECTIONAL = {
    "plain": attention(2, 2, 32, pairs=0, causal=False),
    "window": attention(2, 2, 16, window=11, causal=False),
    "biased": attention(4, 2, 16, pairs=0, causal=False, distance_bias=normal(_RANDOM, 4, 41)),
}
RECURRENT = {
    "short convolution": convolution(3, 70, "identity", biased=False),
    "wide convolution": convolution(4, 150, "silu"),
    "delta": delta(1, 1, 64, 64),
    "grouped delta": delta(4, 2, 12, 24),
    "tiled delta": delta(4, 2, 12, 24, tiled=True),
    "scan": scan(4, 2, 12, 40),
}
_BIASED = Routing(2, "sigmoid", epsilon=0.5, bias=normal(_RANDOM, 5) / 4, scale=2.5)
EXPERTS = {
    "softmax": routed(experts(6, Routing(3))),
    "one unnormalized": routed(experts(4, Routing(1, normalized=False), activation="gelu_tanh")),
    "biased sigmoid": routed(experts(5, _BIASED, ("Q8_0", "BF16", "F16"), width=32, full=True)),
    "clamped": routed(
        experts(3, Routing(2), ("MXFP4",) * 3, 32, 32, ClampedSwiglu(1.702, 0.7), full=True)
    ),
}
