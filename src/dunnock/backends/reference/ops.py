"""Each operation of `dunnock.models.ops.Ops`, computed at once on [tokens, width] arrays."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from dunnock.backends.reference.memory import ReferenceMemory
from dunnock.core.executor import Ints, Step
from dunnock.core.kv_blocks import hadamard_matrix
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import (
    Activation,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Hadamard,
    Heads,
    Index,
    Linear,
    Norm,
    Recurrence,
    Rope,
    Routing,
    StateSpace,
)

_erf = np.vectorize(math.erf, otypes=[np.float32])

_ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),  # x * sigmoid(x), without overflow
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class NumpyOps:
    """The operations of one step."""

    step: Step
    weights: Mapping[Tensor, Floats]
    memory: ReferenceMemory
    _seen: dict[tuple[Heads, int], Floats] = field(default_factory=dict)  # by layer and sequence

    def embed(self, table: Tensor, index: Index) -> Floats:
        step, ranks = self.step, self.memory.network.ranks
        rows: Ints = ranks(step.tokens, step.offsets) if index == "ranks" else getattr(step, index)
        return self.weights[table][rows]

    def given(self, start: int, stop: int) -> Floats:
        assert self.step.embeddings is not None
        return self.step.embeddings[:, start:stop]

    def splice(self, x: Floats, start: int, adds: bool) -> Floats:
        if (rows := self.step.embedded) is not None:
            given = self.given(start, start + x.shape[1])
            x[rows] = x[rows] + given if adds else given
        return x

    def norm(self, x: Floats, norm: Norm) -> Floats:
        if norm.centered:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(norm.epsilon))
        y: Floats = x * norm.weight
        return y if norm.bias is None else y + norm.bias

    def linear(self, x: Floats, linear: Linear, residual: Floats | None = None) -> Floats:
        y = self._matmul(self.hadamard(x, linear.rotation) if linear.rotation else x, linear)
        return y if residual is None else y + residual

    def activate(self, x: Floats, activation: Activation, times: Floats | None = None) -> Floats:
        y = _ACTIVATIONS[activation](x)
        return y if times is None else y * times

    def experts(
        self, x: Floats, logits: Floats, experts: Experts, residual: Floats | None = None
    ) -> Floats:
        chosen, weights = route(logits, experts.routing)
        y, activation = np.zeros_like(x), experts.activation
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            gate, up = (self._matmul(x[rows], m, expert) for m in (experts.gate, experts.up))
            if isinstance(activation, ClampedSwiglu):
                gate, limit = np.minimum(gate, activation.limit), activation.limit
                times = gate * (np.clip(up, -limit, limit) + 1)
                inner = self.activate(activation.slope * gate, "sigmoid", times)
            else:
                inner = self.activate(gate, activation, up)
            y[rows] += weights[rows, ranks, None] * self._matmul(inner, experts.down, expert)
        return y if residual is None else y + residual

    def hadamard(self, x: Floats, hadamard: Hadamard) -> Floats:
        matrix = hadamard_matrix(hadamard.block)
        x = x if hadamard.inverse else x * hadamard.signs
        y: Floats = (x.reshape(-1, hadamard.block) @ matrix).reshape(x.shape)
        return y * hadamard.signs if hadamard.inverse else y

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def scale(self, x: Floats, factor: float) -> Floats:
        return x * np.float32(factor)

    def clip(self, x: Floats, low: float, high: float) -> Floats:
        return np.clip(x, np.float32(low), np.float32(high))

    def columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]

    def attention(
        self, queries: Floats, keys: Floats | None, values: Floats | None, heads: Heads
    ) -> Floats:
        queries = self._heads(queries, heads.size, heads.query_norm, heads.rope)
        if heads.query_scales is not None:
            queries = queries * heads.query_scales[self.step.positions, None, None]
        if keys is not None and values is not None:
            self._store(keys, values, heads)
        mixed, positions = np.empty_like(queries), self.step.positions
        horizons = self.step.horizons
        if horizons is None or not heads.looks_ahead:
            horizons = positions
        for sequence, rows in self._sequences():
            source, step = heads.source or heads, self.step
            if (seen := self._seen.get((source, sequence))) is None:  # as in a draft head
                pages, slot = step.pages[sequence], step.slots[sequence]
                seen = self.memory.load(source, pages, slot, positions[rows])
            mixed[rows] = _attend(queries[rows], positions[rows], horizons[rows], seen, heads)
        return mixed.reshape(len(mixed), -1)

    def convolve(self, x: Floats, convolution: Convolution) -> Floats:
        y, (taps, width) = np.empty_like(x), convolution.weight.shape
        for sequence, rows in self._sequences():
            inputs = np.concatenate([self._state(convolution, sequence, taps - 1, width), x[rows]])
            count = rows.stop - rows.start
            y[rows] = sum(w * inputs[tap : tap + count] for tap, w in enumerate(convolution.weight))
            self.memory.states[convolution, self.step.slots[sequence]] = inputs[count:].copy()
        if convolution.bias is not None:
            y += convolution.bias
        return self.activate(y, convolution.activation)

    def delta(self, x: Floats, decays: Floats, strengths: Floats, rule: DeltaRule) -> Floats:
        split = 2 * rule.key_count * rule.key_size
        units = x[:, :split].reshape(len(x), 2, rule.key_count, 1, rule.key_size)
        units = units / np.sqrt(np.square(units).sum(axis=-1, keepdims=True) + np.float32(1e-6))
        heads = np.arange(rule.count)
        sources = heads % rule.key_count if rule.tiled else heads // (rule.count // rule.key_count)
        queries, keys = units[:, :, sources].swapaxes(0, 1)
        queries = queries * np.float32(rule.key_size**-0.5)
        values = x[:, split:].reshape(len(x), rule.count, 1, rule.value_size)
        kept = np.exp(rule.rates * np.logaddexp(0, decays + rule.decay_bias))[..., None, None]
        strengths = self.activate(strengths, "sigmoid")[..., None, None]
        y = np.empty_like(values)
        for sequence, rows in self._sequences():
            state = self._state(rule, sequence, rule.count, rule.key_size, rule.value_size)
            for t in range(rows.start, rows.stop):
                state = state * kept[t]
                state += keys[t].swapaxes(1, 2) * (strengths[t] * (values[t] - keys[t] @ state))
                y[t] = queries[t] @ state
            self.memory.states[rule, self.step.slots[sequence]] = state
        return self.norm(y, rule.norm).reshape(len(x), -1)

    def scan(self, x: Floats, decays: Floats, space: StateSpace) -> Floats:
        split, group = space.count * space.value_size, space.count // space.key_count
        values = x[:, :split].reshape(len(x), space.count, 1, space.value_size)
        both = x[:, split:].reshape(len(x), 2, space.key_count, 1, space.key_size)
        keys, queries = np.repeat(both, group, axis=2).swapaxes(0, 1)
        steps = np.logaddexp(0, decays + space.decay_bias)[..., None, None]
        kept = np.exp(space.rates[:, None, None] * steps)
        y: Floats = values * space.skips[:, None, None]
        for sequence, rows in self._sequences():
            state = self._state(space, sequence, space.count, space.key_size, space.value_size)
            for t in range(rows.start, rows.stop):
                state = state * kept[t] + keys[t].swapaxes(1, 2) * (steps[t] * values[t])
                y[t] += queries[t] @ state
            self.memory.states[space, self.step.slots[sequence]] = state
        return y.reshape(len(x), -1)

    def outputs(self, x: Floats) -> Floats:
        return x[self.step.outputs]

    def _matmul(self, x: Floats, linear: Linear, *expert: int) -> Floats:
        y: Floats = x @ self.weights[linear.weight][expert].T
        if linear.scale is not None:
            y *= linear.scale[expert]
        if linear.bias is not None:
            y += linear.bias[expert]
        return y

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        return enumerate(slice(start, stop) for start, stop in pairwise(self.step.offsets))

    def _state(self, layer: Convolution | Recurrence, sequence: int, *shape: int) -> Floats:
        if self.step.positions[self.step.offsets[sequence]] == 0:
            return np.zeros(shape, np.float32)
        return self.memory.states[layer, self.step.slots[sequence]]

    def _store(self, keys: Floats, values: Floats, heads: Heads) -> None:
        keys = self._heads(keys, heads.size, heads.key_norm, heads.rope)
        new = np.stack([keys, self._heads(values, heads.size, heads.value_norm, None)], axis=1)
        for sequence, rows in self._sequences():
            seen, positions = new[rows], self.step.positions[rows]
            if heads.causal and heads.window is None:
                seen = self.memory.store_pages(heads, self.step.pages[sequence], positions, seen)
            elif heads.causal:
                seen = self.memory.store_window(heads, self.step.slots[sequence], positions, seen)
            self._seen[heads, sequence] = seen

    def _heads(self, x: Floats, size: int, norm: Norm | None, rope: Rope | None) -> Floats:
        """[tokens, heads, size], normed and rotated."""
        x = x.reshape(len(x), -1, size)
        if norm is not None:
            x = self.norm(x, norm)
        if rope is None:
            return x
        own = self.step.rope_positions
        table = rope.table(self.step.positions if own is None or rope.axes is None else own)
        cos, sin = table[:, :1], table[:, 1:]
        first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def route(logits: Floats, routing: Routing) -> tuple[np.ndarray, Floats]:
    """Each token's experts and their weights, both [tokens, active]."""
    scores = _softmax(logits) if routing.scores == "softmax" else _ACTIVATIONS["sigmoid"](logits)
    merits = logits if routing.bias is None else scores + routing.bias
    chosen = np.argsort(-merits, axis=1, kind="stable")[:, : routing.active]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if routing.normalized:
        weights /= weights.sum(axis=1, keepdims=True) + routing.epsilon
    return chosen, weights * np.float32(routing.scale)


def _softmax(x: Floats) -> Floats:
    shares: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    return shares


def _attend(queries: Floats, positions: Ints, horizons: Ints, seen: Floats, heads: Heads) -> Floats:
    """One sequence's attention. `seen` holds its keys and values up to its last position."""
    keys, values = np.repeat(seen, heads.count // heads.kv_count, axis=2).transpose(1, 2, 0, 3)
    scores = queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1)  # [heads, queries, keys]
    scores *= np.float32(heads.scale)
    if heads.score_cap is not None:
        scores = np.float32(heads.score_cap) * np.tanh(scores / np.float32(heads.score_cap))
    distance = np.arange(positions[-1] + 1 - len(seen), positions[-1] + 1) - positions[:, None]
    if heads.distance_bias is not None:
        reach = heads.distance_bias.shape[1] // 2
        scores += heads.distance_bias[:, reach + np.clip(distance, -reach, reach)]
    if heads.causal:
        scores[:, distance > (horizons - positions)[:, None]] = -np.inf
    if heads.window is not None:
        scores[:, (-distance if heads.causal else np.abs(distance)) >= heads.window] = -np.inf
    if heads.sinks is not None:
        scores = np.insert(scores, len(seen), heads.sinks[:, None], axis=-1)
    shares = _softmax(scores)[..., : len(seen)]
    mixed: Floats = (shares @ values).transpose(1, 0, 2)
    return mixed
