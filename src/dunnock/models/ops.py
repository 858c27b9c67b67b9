"""The inner seam: the few operations that every network is written against.

A backend chooses the type `T` of a value, a matrix with one row for each token of the step. It
may compute each call at once, or record the calls and replay them. So a network makes the same
calls on every step and never looks inside a `T`.

The descriptions below compare by identity, so a backend can key what it prepares on them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from dunnock.formats.tensor import Floats, Tensor

T = TypeVar("T")

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"]
Index = Literal["tokens", "positions", "token_types", "ranks"]
MOST_RANK = 4096  # of an `Update`


@dataclass(frozen=True, eq=False)
class Hadamard:
    """Multiplies each run of `block` columns by Sylvester's Hadamard matrix, over sqrt(block).

    `signs` multiply the columns before that, or if `inverse`, after it. Layers that rotate alike
    share one object.
    """

    block: int  # a power of two, at least 32, that divides the width
    signs: Floats  # [width], each 1 or -1
    inverse: bool = False


class Origin(NamedTuple):
    """Where a linear layer is in its model's files, which is how an adapter finds it."""

    stem: str  # GGUF's name for its matrix, where that is not fused with others
    size: int  # the rows of that matrix
    stored: str  # GGUF's name for the matrix that the file has it in
    from_gguf: bool
    start: int = 0  # the first row of `stem` in `stored`
    rows: np.ndarray | None = None  # its outputs among the rows of `stem`; by default, all
    is_paired: bool = False  # GGUF puts the rows of each of RoPE's pairs side by side


@dataclass(frozen=True, eq=False)
class Linear:
    """`scale * (rotation(x) @ weight.T) + bias`

    In `Experts`, each of the three has one more axis in front, with an entry for each expert.
    """

    weight: Tensor  # [outputs, inputs]
    bias: Floats | None = None  # [outputs]
    scale: Floats | None = None  # one number: of shape [1], or in `Experts`, [count]
    rotation: Hadamard | None = None  # never in `Experts`
    origin: Origin | None = None  # no adapter can change a layer that has none


@dataclass(frozen=True, eq=False)
class Update:
    """What an adapter adds to a linear layer's `y`: `x @ a.T @ b.T + gain * y + bias`

    That `x` is not rotated, and that `y` has no residual.
    """

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank], times the adapter's scale
    gain: Floats | None = None  # [outputs], for DoRA
    bias: Floats | None = None  # [outputs]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.a, self.b, self.gain, self.bias) if x is not None)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm when `centered`."""

    weight: Floats  # [width]
    epsilon: float
    bias: Floats | None = None  # [width]
    centered: bool = False


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates values `i` and `i + pairs` of a head by the angle `position * frequencies[i]`.

    Values past `2 * pairs` stay as they are. Layers that rotate alike share one object.
    """

    frequencies: Floats  # [pairs]
    magnitude: float = 1.0  # multiplies the cosines and sines, as YaRN asks
    # In M-RoPE, a token has three positions: its time, row and column. Each pair takes one.
    axes: np.ndarray | None = None
    shift: int = 0  # is added to every position

    def table(self, positions: np.ndarray) -> Floats:
        """[tokens, 2, pairs]: cosines, then sines. Angles round as in transformers.

        `positions` is [tokens], or with `axes` it may be [tokens, 3].
        """
        each = positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        angles = ((each + self.shift).astype(np.float32) * self.frequencies).astype(np.float64)
        both = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return np.asarray(both * self.magnitude, np.float32)


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's attention. A causal layer keeps its keys and values.

    Queries and keys are normed head by head, then rotated. Query head `h` reads KV head
    `h // (count // kv_count)`.
    """

    count: int
    kv_count: int
    size: int
    scale: float  # multiplies the scores
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int | None = None  # a token sees only positions less than this far from its own
    causal: bool = True  # if not, a step holds whole sequences and nothing is kept
    value_norm: Norm | None = None
    query_scales: Floats | None = None  # [positions]: multiplies the queries at each
    source: "Heads | None" = None  # an earlier causal layer whose keys and values this one reads
    # [count, 2 * reach + 1]. A scaled score gains the entry of its head at
    # `reach + clip(key position - query position, -reach, reach)`.
    distance_bias: Floats | None = None
    score_cap: float | None = None  # scaled scores become `cap * tanh(score / cap)`, before a bias
    sinks: Floats | None = None  # [count]: one more score in a head's softmax, with a value of 0
    looks_ahead: bool = False  # though causal, a token sees as far as the step's `horizons` say


@dataclass(frozen=True, eq=False)
class Convolution:
    """Each column is mixed with itself at earlier positions, which count as 0 before the first.

    A sequence's state is its last inputs, oldest first: [taps - 1, width].
    """

    weight: Floats  # [taps, width]; the last tap meets the token itself
    bias: Floats | None = None  # [width]
    activation: Activation = "identity"


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Linear attention. A sequence's state is `S`, [count, key_size, value_size], at first 0.

    Head `h` reads query and key head `h // (count // key_count)`. Each token has a time step for
    each head, `softplus(decay + decay_bias)`, and begins with `S *= exp(rate * step)`.
    """

    count: int
    key_count: int
    key_size: int
    value_size: int
    rates: Floats  # [count], negative
    decay_bias: Floats  # [count]


@dataclass(frozen=True, eq=False)
class DeltaRule(Recurrence):
    """Gated DeltaNet. With q and k divided by `sqrt(their sum of squares + 1e-6)`, and q by
    `sqrt(key_size)` too:

        S += outer(k, sigmoid(strength) * (v - k @ S))
        output = norm(q @ S)
    """

    norm: Norm  # over one head's output
    tiled: bool = False  # head `h` reads query and key head `h % key_count` instead


@dataclass(frozen=True, eq=False)
class StateSpace(Recurrence):
    """Mamba-2, whose x, B and C are the values, keys and queries here:

    S += outer(k, step * v)
    output = q @ S + skip * v
    """

    skips: Floats  # [count]


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's logits choose a token's experts, and weigh them.

    Scores are the logits' softmax or sigmoid. The `active` experts with the largest score plus
    bias are chosen, and of two equals the first. Their weights are their scores, times `scale`.
    """

    active: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the weights are first divided by their sum plus `epsilon`
    epsilon: float = 0.0
    bias: Floats | None = None  # [experts]
    scale: float = 1.0


@dataclass(frozen=True)
class ClampedSwiglu:
    """`g * sigmoid(slope * g) * (clip(up, -limit, limit) + 1)`, with `g = min(gate, limit)`"""

    slope: float
    limit: float


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which each token uses a few: `down(activation(gate(x)) * up(x))`."""

    gate: Linear  # [count, inner, width]
    up: Linear  # the same
    down: Linear  # [count, width, inner]
    activation: Activation | ClampedSwiglu
    routing: Routing

    @property
    def count(self) -> int:
        return self.down.weight.shape[0]


class Ops(Protocol[T]):
    """No operation changes its inputs, and a row's result never depends on another sequence."""

    def embed(self, table: Tensor, index: Index) -> T:
        """For each token, the row of `table` that the step's array `index` names.

        "ranks" stands for `Network.ranks` of the step.
        """

    def given(self, start: int, stop: int) -> T:
        """These columns of the step's `embeddings`, which has a row for every token."""

    def splice(self, x: T, start: int, adds: bool) -> T:
        """`x`, with the step's `embeddings` from column `start` put in or added to their rows.

        Unlike the other operations, it may write over `x`.
        """

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, linear: Linear, residual: T | None = None) -> T:
        """The matmul, plus the `Update` that a row's adapter has for it, plus `residual`."""

    def activate(self, x: T, activation: Activation, times: T | None = None) -> T:
        """`activation(x)`, multiplied by `times`. An `x` of one column meets all of theirs."""

    def experts(self, x: T, logits: T, experts: Experts, residual: T | None = None) -> T:
        """The weighted sum of the experts that the router's `logits` choose, plus `residual`."""

    def hadamard(self, x: T, hadamard: Hadamard) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def clip(self, x: T, low: float, high: float) -> T: ...

    def columns(self, x: T, start: int, stop: int) -> T: ...

    def attention(self, queries: T, keys: T | None, values: T | None, heads: Heads) -> T:
        """Store the step's keys and values, then attend to them as stored.

        They are None for heads with a `source`.
        """

    def convolve(self, x: T, convolution: Convolution) -> T: ...

    def delta(self, x: T, decays: T, strengths: T, rule: DeltaRule) -> T:
        """A row of `x` is all queries, all keys, then all values. The others are [count] wide."""

    def scan(self, x: T, decays: T, space: StateSpace) -> T:
        """A row of `x` is all values, all keys, then all queries. `decays` is [count] wide."""

    def outputs(self, x: T) -> T:
        """Only the rows that the step wants. No operation across tokens can follow this."""
