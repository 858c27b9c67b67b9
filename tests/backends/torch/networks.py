"""Networks that between them take every path of every operation."""

from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, DeltaRule, Heads, Linear, Norm, Rope
from tests.backends.cpu.harness import attention_network, network, normal, random_tensor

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

    def linear(rows, columns):
        return Linear(Tensor.of("linear", normal(_RANDOM, rows, columns) / 8))

    short = Convolution(normal(_RANDOM, 3, 64) / 2)
    layers = (heads(2, 1, 32, normed=True), heads(2, 1, 32, window=3), short, _rule(1, 1, 16, 32))
    table, norm = Tensor.of("table", normal(_RANDOM, TOKENS, 64)), Norm(np.ones(64, "f4"), 1e-6)
    body = _Hybrid(table, norm, (linear(64, 64), linear(32, 64), linear(32, 64)), layers)
    return Network("hybrid", body, linear(TOKENS, 32), 32, TOKENS, 128, **options)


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
}
