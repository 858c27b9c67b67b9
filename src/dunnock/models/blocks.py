"""The blocks that families build their networks from."""

from dataclasses import dataclass

from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Activation, Heads, Linear, Norm, Ops, T


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: Heads

    def __call__(self, ops: Ops[T], x: T, residual: T) -> T:
        queries, keys, values = (ops.linear(x, w) for w in (self.query, self.key, self.value))
        mixed = ops.attention(queries, keys, values, self.heads)
        return ops.linear(mixed, self.output, residual)


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops[T], x: T, residual: T) -> T:
        gate, up = ops.linear(x, self.gate), ops.linear(x, self.up)
        return ops.linear(ops.activate(gate, self.activation, times=up), self.down, residual)


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp

    def __call__(self, ops: Ops[T], x: T, last: bool) -> T:
        x = self.attention(ops, ops.norm(x, self.attention_norm), residual=x)
        if last:
            x = ops.outputs(x)
        return self.mlp(ops, ops.norm(x, self.mlp_norm), residual=x)


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [vocabulary, width]
    layers: tuple[DecoderLayer, ...]
    norm: Norm

    def __call__(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding, "tokens")
        for layer in self.layers:
            x = layer(ops, x, last=layer is self.layers[-1])
        return ops.norm(x, self.norm)
