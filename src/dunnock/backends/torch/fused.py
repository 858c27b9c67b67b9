"""`Ops` in Triton kernels. Nothing here waits for the device, so a graph can record it all."""

from functools import partial

import torch

from dunnock.backends.torch.kernels import attention, matmul, recurrent, rows
from dunnock.backends.torch.kernels.heads import rotate_and_store
from dunnock.backends.torch.kernels.routing import Routes, route
from dunnock.backends.torch.memory import Cache
from dunnock.backends.torch.ops import StepOps, Value
from dunnock.backends.torch.weights import FusedLinear
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    Hadamard,
    Heads,
    Index,
    Linear,
    Norm,
    StateSpace,
)


class FusedOps(StepOps):
    """Results that usually feed a matmul are in the device's type, which saves a conversion."""

    def embed(self, table: Tensor, index: Index) -> Value:
        return matmul.embed(self.weights.tables[table], getattr(self.inputs, index))

    def norm(self, x: Value, norm: Norm) -> Value:
        # In the encoders, a LayerNorm's result is the residual stream itself.
        dtype = torch.float32 if norm.centered else self.device.dtype
        weight, bias = self.weights.vector(norm.weight), self.weights.vector(norm.bias)
        return rows.norm(x, weight, bias, norm.epsilon, norm.centered, dtype)

    def matmul(self, x: Value, fused: FusedLinear, residual: Value | None) -> Value:
        if fused.matrix.kind is None:  # cuBLAS is tuned for each card and shape
            return super().matmul(x, fused, residual)
        return self._matmul(x, fused, residual)

    def logits(self, hidden: Value, head: Linear) -> Value:
        """This avoids cuBLAS, whose bfloat16 result would round large logits to eighths."""
        return self._matmul(self.rotated(hidden, head.rotation), self.weights.linears[head].fused)

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        return rows.activate(x, activation, times, self.device.dtype)

    def experts(
        self, x: Value, logits: Value, experts: Experts, residual: Value | None = None
    ) -> Value:
        if not len(x):
            return x.float()
        routes = route(logits, experts.routing, self.weights.vector(experts.routing.bias))
        grouped = partial(self._matmul, routes=routes)
        gate, up = (self.result(m, partial(grouped, x)) for m in (experts.gate, experts.up))
        inner = rows.activate(gate, experts.activation, up, self.device.dtype)
        each = self.result(experts.down, partial(grouped, inner)).unflatten(0, (len(x), -1))
        y = torch.bmm(routes.weights[:, None], each)[:, 0]
        return y if residual is None else y + residual

    def hadamard(self, x: Value, hadamard: Hadamard, dtype: torch.dtype = torch.float32) -> Value:
        return rows.hadamard(x, hadamard, self.weights.vector(hadamard.signs), dtype)

    def attention(
        self, queries: Value, keys: Value | None, values: Value | None, heads: Heads
    ) -> Value:
        device, weights, inputs = self.device, self.weights, self.inputs
        if heads.causal:
            cache = self.memory.caches[heads.source or heads]
        else:
            shape = (len(queries), 2, heads.kv_count, heads.size)
            cache = Cache(device.empty(*shape, dtype=device.dtype))
        as_stored = cache.scales is None and device.dtype != torch.float32
        dtype = cache.values.dtype if as_stored else device.dtype
        cos_sin = None if heads.rope is None else self.rope_table(heads.rope)
        queries = rotate_and_store(
            (queries, keys, values), heads, weights, cos_sin, inputs, cache, dtype
        )
        return attention.attend(
            queries, heads, weights, inputs, cache, device.dtype, device.processors
        )

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        states = self.memory.states[convolution]
        return recurrent.convolve(x, convolution, self.weights, states, self.inputs)

    def delta(self, x: Value, decays: Value, strengths: Value, rule: DeltaRule) -> Value:
        states, size = self.memory.states[rule], rule.key_count * rule.key_size
        sources = x, x[:, size:], x[:, 2 * size :], decays, strengths
        y = recurrent.recur(sources, rule, self.weights, states, self.inputs)
        return self.norm(y, rule.norm).view(len(x), -1)

    def scan(self, x: Value, decays: Value, space: StateSpace) -> Value:
        states, size = self.memory.states[space], space.key_count * space.key_size
        sources = x[:, -size:], x[:, -2 * size :], x, decays, None
        return recurrent.recur(sources, space, self.weights, states, self.inputs).view(len(x), -1)

    def _matmul(
        self,
        x: Value,
        fused: FusedLinear,
        residual: Value | None = None,
        routes: Routes | None = None,
    ) -> Value:
        return matmul.matmul(x, fused, residual, routes, self.device.dtype, self.device.processors)
