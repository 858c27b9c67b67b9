"""`Ops` in PyTorch's own operations, for devices without Triton."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

from dunnock.backends.torch.memory import Cache
from dunnock.backends.torch.ops import StepOps, Value
from dunnock.core.executor import PAGE_TOKENS
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Activation, Convolution, DeltaRule, Heads, Index, Linear, Norm, Rope

_ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}
_QUERIES = 512  # queries at a time, which bounds the memory of the scores


class _Segment(NamedTuple):
    """One sequence's rows in the step."""

    rows: slice
    start: int  # its first position
    slot: int


class PlainOps(StepOps):
    def embed(self, table: Tensor, index: Index) -> Value:
        rows = getattr(self.inputs, index)
        return self.weights.tables[table].planes.low.index_select(0, rows).float()

    def norm(self, x: Value, norm: Norm) -> Value:
        x, weight = x.float(), self.weights.vector(norm.weight)
        normed = functional.layer_norm if norm.centered else functional.rms_norm
        y = normed(x, x.shape[-1:], weight, eps=norm.epsilon)
        return y if norm.bias is None else y + self.weights.vector(norm.bias)

    def logits(self, hidden: Value, head: Linear) -> Value:
        return self.linear(hidden, head).float()

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        y = _ACTIVATIONS[activation](x.float())
        return y if times is None else y * times

    def attention(
        self, queries: Value, keys: Value | None, values: Value | None, heads: Heads
    ) -> Value:
        queries = self._heads(queries, heads.size, heads.query_norm, heads.rope)
        if (scales := self.weights.vector(heads.query_scales)) is not None:
            queries = queries * scales[self.inputs.positions, None, None]
        new = None
        if keys is not None and values is not None:
            keys = self._heads(keys, heads.size, heads.key_norm, heads.rope)
            new = torch.stack([keys, self._heads(values, heads.size, heads.value_norm, None)], 1)
        attended = torch.empty_like(queries)
        for sequence, (rows, start, _) in enumerate(self._segments):
            stop = start + rows.stop - rows.start
            first = max(0, start - heads.window + 1) if heads.window else 0
            positions = torch.arange(first, stop, device=queries.device)
            if heads.causal:
                cache = self.memory.caches[heads.source or heads]
                cells = self._cells(cache, sequence, positions)
                if new is not None:
                    cache.store(cells[start - first :], new[rows])
                seen = cache.load(cells)
            else:
                assert new is not None
                seen = new[rows]
            for piece in _pieces(rows):
                distance = positions - self.inputs.positions[piece, None]
                attended[piece] = self._attend(queries[piece], seen, distance, heads)
        return attended.flatten(1)

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        weight, y = self.weights.vector(convolution.weight), self.device.empty(*x.shape)
        assert weight is not None
        for segment in self._segments:
            state, count = self._state(convolution, segment), segment.rows.stop - segment.rows.start
            inputs = torch.cat([state, x[segment.rows].float()])
            y[segment.rows] = sum(w * inputs[tap : tap + count] for tap, w in enumerate(weight))
            state.copy_(inputs[count:])
        if convolution.bias is not None:
            y += self.weights.vector(convolution.bias)
        return self.activate(y, convolution.activation)

    def delta(self, x: Value, decays: Value, strengths: Value, rule: DeltaRule) -> Value:
        x, split, vector = x.float(), 2 * rule.key_count * rule.key_size, self.weights.vector
        normalized = x[:, :split].reshape(len(x), 2, rule.key_count, 1, rule.key_size)
        normalized = normalized * (normalized.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        heads = torch.arange(rule.count, device=x.device)
        sources = heads % rule.key_count if rule.tiled else heads // (rule.count // rule.key_count)
        queries, keys = normalized[:, :, sources].unbind(1)
        queries = queries * rule.key_size**-0.5
        values = x[:, split:].reshape(len(x), rule.count, 1, rule.value_size)
        decay = vector(rule.rates) * functional.softplus(decays + vector(rule.decay_bias))
        decay = decay.exp()[..., None, None]
        strengths = strengths.float().sigmoid()[..., None, None]
        y = self.device.empty(*values.shape)
        for segment in self._segments:
            state = self._state(rule, segment)
            for t in range(segment.rows.start, segment.rows.stop):
                state *= decay[t]
                state.addcmul_(keys[t].mT, strengths[t] * (values[t] - keys[t] @ state))
                y[t] = queries[t] @ state
        return self.norm(y, rule.norm).flatten(1)

    @cached_property
    def _segments(self) -> list[_Segment]:
        inputs = self.inputs
        positions, bounds = inputs.positions.tolist(), pairwise(inputs.offsets.tolist())
        return [
            _Segment(slice(start, stop), positions[start], slot)
            for (start, stop), slot in zip(bounds, inputs.slots.tolist(), strict=True)
        ]

    def _state(self, layer: Convolution | DeltaRule, segment: _Segment) -> torch.Tensor:
        state = self.memory.states[layer][segment.slot]
        return state if segment.start else state.zero_()

    def _cells(self, cache: Cache, sequence: int, positions: torch.Tensor) -> torch.Tensor:
        if cache.ring:
            return self._segments[sequence].slot * cache.ring + positions % cache.ring
        pages = self.inputs.pages[positions // PAGE_TOKENS, sequence]
        return pages.long() * PAGE_TOKENS + positions % PAGE_TOKENS

    def _heads(self, x: Value, size: int, norm: Norm | None, rope: Rope | None) -> torch.Tensor:
        """[tokens, heads, size], normed and rotated."""
        x = x.float().unflatten(1, (-1, size))
        if norm is not None:
            x = self.norm(x, norm)
        if rope is None:
            return x
        cos, sin = self.rope_table(rope).chunk(2, 1)
        pairs = len(rope.frequencies)
        first, second, rest = x.split([pairs, pairs, size - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _attend(
        self, queries: torch.Tensor, seen: torch.Tensor, distance: torch.Tensor, heads: Heads
    ) -> torch.Tensor:
        """`distance` is [queries, keys]: each key's position less each query's."""
        mask = torch.zeros_like(distance, dtype=torch.float32)
        if heads.causal:
            mask.masked_fill_(distance > 0, -torch.inf)
        if heads.window is not None:
            mask.masked_fill_(distance.abs() >= heads.window, -torch.inf)
        if (bias := self.weights.vector(heads.distance_bias)) is not None:
            reach = bias.shape[1] // 2
            mask = (mask + bias[:, reach + distance.clamp(-reach, reach)])[None]
        keys, values = seen.permute(1, 2, 0, 3)[:, None]
        if (cap := heads.score_cap) is not None:  # PyTorch's attention cannot cap scores
            group = heads.count // heads.kv_count
            keys, values = (each[0].repeat_interleave(group, 0) for each in (keys, values))
            scores = cap * (queries.transpose(0, 1) @ keys.mT * (heads.scale / cap)).tanh()
            return ((scores + mask.squeeze(0)).softmax(-1) @ values).transpose(0, 1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, mask, scale=heads.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


def _pieces(rows: slice) -> Iterator[slice]:
    for start in range(rows.start, rows.stop, _QUERIES):
        yield slice(start, min(start + _QUERIES, rows.stop))
