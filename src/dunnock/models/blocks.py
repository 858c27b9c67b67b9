"""The blocks that families build their networks from."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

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
    Ops,
    StateSpace,
    T,
)


class Block(Protocol):
    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        """The block's output plus `residual`, which its last matmul can add at no cost."""


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear | None  # None if the layer reads an earlier layer's keys and values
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
        linears = self.first_gate, self.second_gate, self.input
        first, second, x = (ops.linear(x, linear) for linear in linears)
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
class Mamba:
    gate: Linear
    input: Linear  # values, keys and queries
    decay: Linear
    convolution: Convolution
    space: StateSpace
    norm: Norm
    output: Linear

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        gate, x, decays = (ops.linear(x, linear) for linear in (self.gate, self.input, self.decay))
        x = ops.scan(ops.convolve(x, self.convolution), decays, self.space)
        x = ops.norm(ops.activate(gate, "silu", times=x), self.norm)
        return ops.linear(x, self.output, residual)


@dataclass(frozen=True)
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation
    share: Linear | None = None  # has one output, whose sigmoid multiplies the input of `down`

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        active = ops.linear(x, self.gate or self.up)
        times = ops.linear(x, self.up) if self.gate else None
        inner = ops.activate(active, self.activation, times)
        if self.share:
            inner = ops.activate(ops.linear(x, self.share), "sigmoid", times=inner)
        return ops.linear(inner, self.down, residual)


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, with or without one that all tokens share."""

    router: Linear
    experts: Experts
    shared: Mlp | None = None

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        if self.shared:
            residual = self.shared(ops, x, residual)
        return ops.experts(x, ops.linear(x, self.router), self.experts, residual)


@dataclass(frozen=True)
class ParallelMixture:
    """An MLP beside a mixture of experts. Both, and the router, norm the input for themselves."""

    mlp: Mlp
    mlp_norms: tuple[Norm | None, Norm]  # before and after
    router: Linear
    router_norm: Norm
    experts: Experts
    expert_norms: tuple[Norm, Norm]

    def __call__(self, ops: Ops[T], x: T, residual: T | None) -> T:
        dense = self.mlp(ops, _normed(ops, x, self.mlp_norms[0]), None)
        logits = ops.linear(ops.norm(x, self.router_norm), self.router)
        routed = ops.experts(ops.norm(x, self.expert_norms[0]), logits, self.experts)
        y = ops.add(ops.norm(dense, self.mlp_norms[1]), ops.norm(routed, self.expert_norms[1]))
        return y if residual is None else ops.add(residual, y)


@dataclass(frozen=True)
class Branch:
    """`sum_norm(x + scale * output_norm(block(input_norm(x))))`"""

    input_norm: Norm | None
    block: Block
    output_norm: Norm | None = None
    scale: float = 1.0
    sum_norm: Norm | None = None

    def __call__(self, ops: Ops[T], x: T) -> T:
        inputs = _normed(ops, x, self.input_norm)
        if self.output_norm is None and self.scale == 1:
            return _normed(ops, self.block(ops, inputs, x), self.sum_norm)
        y = _normed(ops, self.block(ops, inputs, None), self.output_norm)
        return _normed(ops, ops.add(x, _scaled(ops, y, self.scale)), self.sum_norm)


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
    rotation: Hadamard | None = None  # undoes the one in which `tokens` are stored

    def __call__(self, ops: Ops[T]) -> T:
        x = ops.splice(self.look_up(ops), 0, False)
        for table, index in self.added:
            x = ops.add(x, ops.embed(table, index))
        return _normed(ops, x, self.norm)

    def look_up(self, ops: Ops[T]) -> T:
        x = ops.embed(self.tokens, "tokens")
        return _scaled(ops, ops.hadamard(x, self.rotation) if self.rotation else x, self.scale)


@dataclass(frozen=True)
class Stack:
    embedding: Embedding
    layers: tuple[Layer, ...]
    norm: Norm | None
    deepstack: int = 0  # after each of so many layers, an image's rows gain another embedding

    def __call__(self, ops: Ops[T]) -> T:
        return deque(self.hidden_states(ops), maxlen=1).pop()

    def hidden_states(self, ops: Ops[T]) -> Iterator[T]:
        """Each layer's input, and then the final states of the rows that the step wants."""
        x, depth = self.embedding(ops), len(self.layers)
        for count, layer in enumerate(self.layers, 1):
            yield x
            x = layer(ops, x, last=count == depth > self.deepstack)
            if count <= self.deepstack:
                x = ops.splice(x, count * self.embedding.tokens.columns, True)
        yield _normed(ops, x if depth > self.deepstack else ops.outputs(x), self.norm)


@dataclass(frozen=True)
class PerLayerGate:
    """Gates one layer's per-layer embedding by the hidden state, and adds the result to it."""

    gate: Linear
    activation: Activation
    output: Linear
    norm: Norm

    def __call__(self, ops: Ops[T], x: T, own: T) -> T:
        y = ops.activate(ops.linear(x, self.gate), self.activation, times=own)
        return ops.add(x, ops.norm(ops.linear(y, self.output), self.norm))


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Each layer gets an embedding of its own for the token."""

    table: Tensor  # [vocabulary, layers * size]
    projection: Linear  # from the token's ordinary embedding to as many columns
    norm: Norm  # over one layer's share of that projection
    gates: tuple[PerLayerGate, ...]


@dataclass(frozen=True)
class PerLayerStack:
    """A stack whose layers each add their per-layer embedding, if any, and scale the sum."""

    stack: Stack
    embeddings: PerLayerEmbeddings | None
    scales: tuple[float, ...]

    def __call__(self, ops: Ops[T]) -> T:
        return deque(self.hidden_states(ops), maxlen=1).pop()

    def hidden_states(self, ops: Ops[T]) -> Iterator[T]:
        x, embeddings = self.stack.embedding(ops), self.embeddings
        if embeddings:
            size = len(embeddings.norm.weight)
            looked_up = ops.scale(ops.embed(embeddings.table, "tokens"), (size / 2) ** 0.5)
            projected = ops.linear(x, embeddings.projection)
        for index, layer in enumerate(self.stack.layers):
            yield x
            last = layer is self.stack.layers[-1]
            x = layer(ops, x, last)
            if embeddings:
                share = index * size, (index + 1) * size
                own = ops.norm(ops.columns(projected, *share), embeddings.norm)
                own = ops.add(own, ops.columns(looked_up, *share))
                x = embeddings.gates[index](ops, x, ops.outputs(own) if last else own)
            x = _scaled(ops, x, self.scales[index])
        yield _normed(ops, x, self.stack.norm)


@dataclass(frozen=True)
class LayerTap:
    """A stack that gives the hidden states after `layer` layers in place of its final ones."""

    stack: Stack | PerLayerStack
    layer: int
    finishes: bool  # the later layers run too, so that what they keep is the same as ever

    def __call__(self, ops: Ops[T]) -> T:
        states = self.stack.hidden_states(ops)
        x = ops.outputs(next(islice(states, self.layer, None)))
        if self.finishes:
            deque(states, maxlen=0)
        return x


def _normed(ops: Ops[T], x: T, norm: Norm | None) -> T:
    return x if norm is None else ops.norm(x, norm)


def _scaled(ops: Ops[T], x: T, factor: float) -> T:
    return x if factor == 1 else ops.scale(x, factor)
