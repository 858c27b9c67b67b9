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

    def experts(
        self, x: Value, logits: Value, experts: Experts, residual: Value | None = None
    ) -> Value:
        chosen, weights = self._route(logits.float(), experts.routing)
        y, chosen = torch.zeros_like(x, dtype=torch.float32), chosen.cpu()
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero().to(x.device).unbind(1)
            y[rows] += weights[rows, ranks, None] * self._expert(x[rows], experts, expert)
        return y if residual is None else y + residual

    def hadamard(self, x: Value, hadamard: Hadamard, dtype: torch.dtype = torch.float32) -> Value:
        block, signs = hadamard.block, self.weights.vector(hadamard.signs)
        y = (x.float() if hadamard.inverse else x * signs).reshape(-1, block)
        for _ in range(block.bit_length() - 1):
            even, odd = y[:, ::2], y[:, 1::2]
            y = torch.cat([even + odd, even - odd], 1)
        y = y.view(x.shape) * block**-0.5
        return (y * signs if hadamard.inverse else y).to(dtype)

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
                ahead = self.inputs.horizons[piece, None] - self.inputs.positions[piece, None]
                attended[piece] = self._attend(queries[piece], seen, distance, ahead, heads)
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
        x, split = x.float(), 2 * rule.key_count * rule.key_size
        normalized = x[:, :split].reshape(len(x), 2, rule.key_count, 1, rule.key_size)
        normalized = normalized * (normalized.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        heads = torch.arange(rule.count, device=x.device)
        sources = heads % rule.key_count if rule.tiled else heads // (rule.count // rule.key_count)
        queries, keys = normalized[:, :, sources].unbind(1)
        queries = queries * rule.key_size**-0.5
        values = x[:, split:].reshape(len(x), rule.count, 1, rule.value_size)
        _, kept = self._time_steps(decays, rule)
        strengths = strengths.float().sigmoid()[..., None, None]
        y = self.device.empty(*values.shape)
        for segment in self._segments:
            state = self._state(rule, segment)
            for t in range(segment.rows.start, segment.rows.stop):
                state *= kept[t]
                state.addcmul_(keys[t].mT, strengths[t] * (values[t] - keys[t] @ state))
                y[t] = queries[t] @ state
        return self.norm(y, rule.norm).flatten(1)

    def scan(self, x: Value, decays: Value, space: StateSpace) -> Value:
        x, split = x.float(), space.count * space.value_size
        values = x[:, :split].reshape(len(x), space.count, 1, space.value_size)
        both = x[:, split:].reshape(len(x), 2, space.key_count, 1, space.key_size)
        keys, queries = both.repeat_interleave(space.count // space.key_count, 2).unbind(1)
        (steps, kept), skips = self._time_steps(decays, space), self.weights.vector(space.skips)
        assert skips is not None
        y = values * skips[:, None, None]
        for segment in self._segments:
            state = self._state(space, segment)
            for t in range(segment.rows.start, segment.rows.stop):
                state.mul_(kept[t]).addcmul_(keys[t].mT, steps[t] * values[t])
                y[t] += queries[t] @ state
        return y.flatten(1)

    def _time_steps(self, decays: Value, layer: Recurrence) -> tuple[torch.Tensor, torch.Tensor]:
        """The steps, and the share of the state that outlasts each: both [tokens, count, 1, 1]."""
        steps = functional.softplus(decays + self.weights.vector(layer.decay_bias))
        kept = (self.weights.vector(layer.rates) * steps).exp()
        return steps[..., None, None], kept[..., None, None]

    def _route(self, logits: Value, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts and their weights, both [tokens, active]."""
        scores = logits.softmax(1) if routing.scores == "softmax" else logits.sigmoid()
        merits = logits if routing.bias is None else scores + self.weights.vector(routing.bias)
        chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.active]
        weights = scores.gather(1, chosen)
        if routing.normalized:
            weights /= weights.sum(1, keepdim=True) + routing.epsilon
        return chosen, weights * routing.scale

    def _expert(self, x: Value, experts: Experts, expert: int) -> Value:
        matmul, activation = partial(self.dense_matmul, expert=expert), experts.activation
        gate, up = (self.result(m, partial(matmul, x)).float() for m in (experts.gate, experts.up))
        if isinstance(activation, ClampedSwiglu):
            gate, up = (
                gate.clamp(max=activation.limit),
                up.clamp(-activation.limit, activation.limit),
            )
            inner = gate * (activation.slope * gate).sigmoid() * (up + 1)
        else:
            inner = self.activate(gate, activation, up)
        return self.result(experts.down, partial(matmul, inner))

    @cached_property
    def _segments(self) -> list[_Segment]:
        inputs = self.inputs
        positions, bounds = inputs.positions.tolist(), pairwise(inputs.offsets.tolist())
        return [
            _Segment(slice(start, stop), positions[start], slot)
            for (start, stop), slot in zip(bounds, inputs.slots.tolist(), strict=True)
        ]

    def _state(self, layer: Convolution | Recurrence, segment: _Segment) -> torch.Tensor:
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
        self,
        queries: torch.Tensor,
        seen: torch.Tensor,
        distance: torch.Tensor,
        ahead: torch.Tensor,
        heads: Heads,
    ) -> torch.Tensor:
        """`distance` is [queries, keys]: each key's position less each query's."""
        mask = torch.zeros_like(distance, dtype=torch.float32)
        if heads.causal:
            mask.masked_fill_(distance > ahead * heads.looks_ahead, -torch.inf)
        if heads.window is not None:
            mask.masked_fill_(
                (-distance if heads.causal else distance.abs()) >= heads.window, -torch.inf
            )
        if (bias := self.weights.vector(heads.distance_bias)) is not None:
            reach = bias.shape[1] // 2
            mask = (mask + bias[:, reach + distance.clamp(-reach, reach)])[None]
        keys, values = seen.permute(1, 2, 0, 3)[:, None]
        cap, sinks = heads.score_cap, self.weights.vector(heads.sinks)
        if cap is not None or sinks is not None:  # PyTorch's attention has neither
            group = heads.count // heads.kv_count
            keys, values = (each[0].repeat_interleave(group, 0) for each in (keys, values))
            scores = queries.transpose(0, 1) @ keys.mT * heads.scale
            scores = (scores if cap is None else cap * (scores / cap).tanh()) + mask.squeeze(0)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], -1)
            return (scores.softmax(-1)[..., : len(seen)] @ values).transpose(0, 1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, mask, scale=heads.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


def _pieces(rows: slice) -> Iterator[slice]:
    for start in range(rows.start, rows.stop, _QUERIES):
        yield slice(start, min(start + _QUERIES, rows.stop))
