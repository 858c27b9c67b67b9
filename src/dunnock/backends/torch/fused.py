"""`Ops` in Triton kernels. Nothing here waits for the device, so a graph can record it all."""

import torch

from dunnock.backends.torch.kernels import attention, recurrent, rows
from dunnock.backends.torch.kernels import matmul as product
from dunnock.backends.torch.kernels.heads import prepare
from dunnock.backends.torch.memory import Cache
from dunnock.backends.torch.ops import StepOps, Value
from dunnock.backends.torch.weights import Product
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Activation, Convolution, DeltaRule, Heads, Index, Linear, Norm


class FusedOps(StepOps):
    """What usually feeds a product is written in the device's type, which saves a conversion."""

    def embed(self, table: Tensor, index: Index) -> Value:
        return product.look_up(self.weights.tables[table], getattr(self.inputs, index))

    def norm(self, x: Value, norm: Norm) -> Value:
        # In the encoders, a LayerNorm's result is the residual stream itself.
        dtype = torch.float32 if norm.centered else self.device.dtype
        weight, bias = self.weights.vector(norm.weight), self.weights.vector(norm.bias)
        return rows.norm(x, weight, bias, norm.epsilon, norm.centered, dtype)

    def multiply(self, x: Value, product: Product, residual: Value | None) -> Value:
        if product.matrix.kind is None:  # cuBLAS is tuned for each card and shape
            return super().multiply(x, product, residual)
        return self._multiply(x, product, residual)

    def logits(self, hidden: Value, head: Linear) -> Value:
        """Not by cuBLAS, whose bfloat16 result would round large logits to eighths."""
        return self._multiply(hidden, self.weights.shares[head].product, None)

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        return rows.activate(x, activation, times, self.device.dtype)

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
        turns = None if heads.rope is None else self.turns(heads.rope)
        queries = prepare((queries, keys, values), heads, weights, turns, inputs, cache, dtype)
        bias = weights.vector(heads.distance_bias)
        return attention.attend(
            queries, heads, bias, inputs, cache, device.dtype, device.processors
        )

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        states = self.memory.states[convolution]
        return recurrent.convolve(x, convolution, self.weights, states, self.inputs)

    def delta(self, x: Value, decays: Value, strengths: Value, rule: DeltaRule) -> Value:
        states = self.memory.states[rule]
        y = recurrent.delta((x, decays, strengths), rule, self.weights, states, self.inputs)
        return self.norm(y, rule.norm).view(len(x), -1)

    def _multiply(self, x: Value, by: Product, residual: Value | None) -> Value:
        device = self.device
        return product.multiply(x, by.matrix, by.bias, residual, device.dtype, device.processors)
