"""The blocks that families build their networks from."""

from dataclasses import dataclass
from typing import Protocol

from dunnock.formats.tensor import Tensor
from dunnock.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Heads,
    Index,
    Linear,
    Norm,
    Ops,
    T,
)


class Block(Protocol):
    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        """The block's output plus `residual`, which its last product can add at no cost."""


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear | None  # None if the heads have a source
    value: Linear | None  # None if the keys serve as values too
    output: Linear
    heads: Heads
    gate: Linear | None = None

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        queries = ops.linear(x, self.query)
        keys = ops.linear(x, self.key) if self.key else None
        values = ops.linear(x, self.value) if self.value else keys
        gate = ops.linear(x, self.gate) if self.gate else None
        mixed = ops.attention(queries, keys, values, self.heads)
        if gate is not None:
            mixed = ops.activate(gate, "sigmoid", times=mixed)
        return ops.linear(mixed, self.output, residual)


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution with a gate before it and another after it."""

    first_gate: Linear
    second_gate: Linear
    input: Linear
    convolution: Convolution
    output: Linear

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        first, second, x = (
            ops.linear(x, w) for w in (self.first_gate, self.second_gate, self.input)
        )
        x = ops.convolve(ops.activate(first, "identity", times=x), self.convolution)
        return ops.linear(ops.activate(second, "identity", times=x), self.output, residual)


@dataclass(frozen=True)
class DeltaNet:
    input: Linear  # queries, keys and values
    gate: Linear
    strength: Linear
    decay: Linear
    convolution: Convolution
    rule: DeltaRule
    output: Linear

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        linears = self.input, self.gate, self.strength, self.decay
        x, gate, strengths, decays = (ops.linear(x, linear) for linear in linears)
        x = ops.delta(ops.convolve(x, self.convolution), decays, strengths, self.rule)
        return ops.linear(ops.activate(gate, "silu", times=x), self.output, residual)


@dataclass(frozen=True)
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        active = ops.linear(x, self.gate or self.up)
        times = ops.linear(x, self.up) if self.gate else None
        return ops.linear(ops.activate(active, self.activation, times), self.down, residual)


@dataclass(frozen=True)
class Branch:
    """`sum_norm(x + scale * output_norm(block(input_norm(x))))`"""

    input_norm: Norm | None
    block: Block
    output_norm: Norm | None = None
    scale: float = 1.0
    sum_norm: Norm | None = None

    def __call__(self, ops: Ops[T], x: T) -> T:
        inputs = normed(ops, x, self.input_norm)
        if self.output_norm is None and self.scale == 1:
            return normed(ops, self.block(ops, inputs, x), self.sum_norm)
        y = normed(ops, self.block(ops, inputs, None), self.output_norm)
        return normed(ops, ops.add(x, scaled(ops, y, self.scale)), self.sum_norm)


@dataclass(frozen=True)
class Layer:
    mixer: Branch  # the only part that looks at other tokens
    mlp: Branch

    def __call__(self, ops: Ops[T], x: T, last: bool) -> T:
        x = self.mixer(ops, x)
        return self.mlp(ops, ops.outputs(x) if last else x)


@dataclass(frozen=True)
class Embedding:
    tokens: Tensor  # [vocabulary, width]
    scale: float = 1.0
    added: tuple[tuple[Tensor, Index], ...] = ()
    norm: Norm | None = None

    def __call__(self, ops: Ops[T]) -> T:
        x = scaled(ops, ops.embed(self.tokens, "tokens"), self.scale)
        for table, index in self.added:
            x = ops.add(x, ops.embed(table, index))
        return normed(ops, x, self.norm)


@dataclass(frozen=True)
class Stack:
    embedding: Embedding
    layers: tuple[Layer, ...]
    norm: Norm | None

    def __call__(self, ops: Ops[T]) -> T:
        x = self.embedding(ops)
        for layer in self.layers:
            x = layer(ops, x, last=layer is self.layers[-1])
        return normed(ops, x, self.norm)


def normed(ops: Ops[T], x: T, norm: Norm | None) -> T:
    return x if norm is None else ops.norm(x, norm)


def scaled(ops: Ops[T], x: T, factor: float) -> T:
    return x if factor == 1 else ops.scale(x, factor)
