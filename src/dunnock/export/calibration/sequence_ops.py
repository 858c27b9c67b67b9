"""The reference backend's operations on one whole sequence, which needs no KV cache.

Those that would take longer than the matmuls have faster forms here.
"""

from typing import cast

import numpy as np

from dunnock.backends.reference.memory import ReferenceMemory
from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import Ints, Step
from dunnock.export.workers import slices
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network
from dunnock.models.ops import Activation, ClampedSwiglu, Heads

_QUERIES = 128  # that attend at once
_LATER = np.triu(np.full((_QUERIES, _QUERIES), -np.inf, np.float32), 1)
_EXP_FLOOR = np.float32(-60)  # keeps subnormals, which are slow, out of later matmuls
# Abramowitz and Stegun 7.1.26, which gives erfc within 2e-7.
_ERFC_TERMS = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], "f")


class _NoMemory:
    """Stands in for `ReferenceMemory`, since no later step reads what this one would store."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def states(self) -> dict[object, Floats]:
        return {}

    def store_pages(self, heads: Heads, place: object, positions: Ints, new: Floats) -> Floats:
        return new

    store_window = store_pages


class SequenceOps(NumpyOps):
    @staticmethod
    def of(network: Network, tokens: Ints) -> "SequenceOps":
        positions, zero = np.arange(len(tokens), dtype=np.int32), np.zeros(1, np.int32)
        offsets = np.array([0, len(tokens)], np.int32)
        step = Step(tokens, positions, 0 * positions, offsets, zero[None], zero, positions, 0)
        return SequenceOps(step, {}, cast(ReferenceMemory, _NoMemory(network)))

    def activate(self, x: Floats, activation: Activation, times: Floats | None = None) -> Floats:
        y: np.ndarray
        if activation in ("silu", "gelu_tanh"):
            y = x * np.float32(0.5)
            gate = np.tanh(y if activation == "silu" else x * (0.0356774 * x * x + 0.7978846))
            gate += 1
            y *= gate
        elif activation == "gelu":
            size = np.abs(x)
            tail = np.polyval(_ERFC_TERMS, 1 / (1 + 0.2316419 * size))
            y = np.maximum(x, 0) - size / 2 * tail * np.exp(np.maximum(x * x / -2, _EXP_FLOOR))
        else:
            return super().activate(x, activation, times)
        return y if times is None else y * times

    def gated(self, gate: Floats, up: Floats, activation: Activation | ClampedSwiglu) -> Floats:
        """The inputs of an expert's last matrix."""
        if not isinstance(activation, ClampedSwiglu):
            return self.activate(gate, activation, up)
        gate, limit = np.minimum(gate, activation.limit), activation.limit
        times = (np.clip(up, -limit, limit) + 1) / activation.slope
        return self.activate(activation.slope * gate, "silu", times)

    def attention(
        self, queries: Floats, keys: Floats | None, values: Floats | None, heads: Heads
    ) -> Floats:
        extras = heads.score_cap, heads.distance_bias, heads.sinks, heads.query_scales, heads.source
        is_plain = heads.causal and (heads.window or len(queries)) >= len(queries)
        if is_plain and keys is not None and values is not None and all(x is None for x in extras):
            self._store(keys, values, heads)
            mixed = self._attend_causally(queries, self._seen[heads, 0], heads)
        else:
            mixed = super().attention(queries, keys, values, heads)
        if all(other.source is not heads for other in self.memory.network.parts(Heads)):
            self._seen.pop((heads, 0), None)
        return mixed

    def _attend_causally(self, queries: Floats, seen: Floats, heads: Heads) -> Floats:
        queries = self._heads(queries, heads.size, heads.query_norm, heads.rope)
        grouped = queries.reshape(len(queries), heads.kv_count, -1, heads.size)
        grouped, mixed = grouped * np.float32(heads.scale), np.empty_like(grouped)
        for head in range(heads.kv_count):
            keys, values = np.ascontiguousarray(seen[:, :, head].swapaxes(0, 1))
            for rows in slices(len(queries), _QUERIES):
                count = rows.stop - rows.start
                scores = grouped[rows, head].swapaxes(0, 1) @ keys[: rows.stop].T
                scores[..., rows] += _LATER[:count, :count]
                scores -= scores.max(axis=-1, keepdims=True)
                np.exp(np.maximum(scores, _EXP_FLOOR, out=scores), out=scores)
                sums = scores @ values[: rows.stop] / scores.sum(axis=-1, keepdims=True)
                mixed[rows, head] = sums.swapaxes(0, 1)
        return mixed.reshape(len(mixed), -1)
