"""Each operation of `dunnock.models.ops.Ops`, computed at once on [tokens, width] arrays."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, Ints, Step
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import Activation, Heads, Index, Linear, Norm, Rope

_erf = np.vectorize(math.erf, otypes=[np.float32])

_ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),  # x * sigmoid(x), without overflow
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True)
class NumpyOps:
    """The operations of one step."""

    step: Step
    weights: Mapping[Tensor, Floats]
    caches: Mapping[Heads, np.ndarray]  # [pages, 2, PAGE_TOKENS, KV heads, head size]

    def embed(self, table: Tensor, index: Index) -> Floats:
        rows: Ints = getattr(self.step, index)
        return self.weights[table][rows]

    def norm(self, x: Floats, norm: Norm) -> Floats:
        if norm.centered:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(norm.epsilon))
        y: Floats = x * norm.weight
        return y if norm.bias is None else y + norm.bias

    def linear(self, x: Floats, linear: Linear, residual: Floats | None = None) -> Floats:
        y = x @ self.weights[linear.weight].T
        if linear.bias is not None:
            y += linear.bias
        return y if residual is None else y + residual

    def activate(self, x: Floats, activation: Activation, times: Floats | None = None) -> Floats:
        y = _ACTIVATIONS[activation](x)
        return y if times is None else y * times

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def attention(self, queries: Floats, keys: Floats, values: Floats, heads: Heads) -> Floats:
        queries = self._heads(queries, heads.size, heads.query_norm, heads.rope)
        keys = self._heads(keys, heads.size, heads.key_norm, heads.rope)
        values = self._heads(values, heads.size, None, None)
        mixed = np.empty_like(queries)
        for pages, (start, stop) in zip(self.step.pages, pairwise(self.step.offsets), strict=True):
            positions = self.step.positions[start:stop]
            seen = np.stack([keys[start:stop], values[start:stop]], axis=1)
            if heads.causal:
                seen = _store(self.caches[heads], pages, positions, seen)
            mixed[start:stop] = _attend(queries[start:stop], positions, seen, heads)
        return mixed.reshape(len(mixed), -1)

    def outputs(self, x: Floats) -> Floats:
        return x[self.step.outputs]

    def _heads(self, x: Floats, size: int, norm: Norm | None, rope: Rope | None) -> Floats:
        """[tokens, heads, size], normed and turned."""
        x = x.reshape(len(x), -1, size)
        if norm is not None:
            x = self.norm(x, norm)
        if rope is None:
            return x
        table = rope.table(self.step.positions)
        cos, sin = table[:, :1], table[:, 1:]
        first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _store(cache: np.ndarray, pages: Ints, positions: Ints, new: Floats) -> Floats:
    """Store one sequence's `new` keys and values, and return all of its own as stored.

    Both are [tokens, 2, KV heads, head size].
    """
    largest = np.finfo(cache.dtype).max
    page, slot = np.divmod(np.arange(positions[-1] + 1), PAGE_TOKENS)
    cache[pages[page[positions]], :, slot[positions]] = np.clip(new, -largest, largest)
    stored: Floats = cache[pages[page], :, slot].astype(np.float32)
    return stored


def _attend(queries: Floats, positions: Ints, seen: Floats, heads: Heads) -> Floats:
    """One sequence's attention. `seen` holds its keys and values up to its last position."""
    keys, values = np.repeat(seen, heads.count // heads.kv_count, axis=2).transpose(1, 2, 0, 3)
    scores = queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1)  # [heads, queries, keys]
    scores *= np.float32(heads.scale)
    distance = np.arange(positions[-1] + 1 - len(seen), positions[-1] + 1) - positions[:, None]
    if heads.distance_bias is not None:
        reach = heads.distance_bias.shape[1] // 2
        scores += heads.distance_bias[:, reach + np.clip(distance, -reach, reach)]
    if heads.causal:
        scores[:, distance > 0] = -np.inf
    if heads.window is not None:
        scores[:, np.abs(distance) >= heads.window] = -np.inf
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    mixed: Floats = (shares @ values).transpose(1, 0, 2)
    return mixed
