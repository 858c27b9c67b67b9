"""Per-layer embeddings: each layer gets an input of its own from the token."""

from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import Stack, normed, scaled
from dunnock.models.loading.reader import Reader
from dunnock.models.ops import Activation, Linear, Norm, Ops, T


@dataclass(frozen=True)
class Inlet:
    """Where a layer takes in its own input."""

    gate: Linear
    activation: Activation
    output: Linear
    norm: Norm

    def __call__(self, ops: Ops[T], x: T, own: T) -> T:
        y = ops.activate(ops.linear(x, self.gate), self.activation, times=own)
        return ops.add(x, ops.norm(ops.linear(y, self.output), self.norm))


@dataclass(frozen=True)
class LayerInputs:
    table: Tensor  # [vocabulary, layers * size]
    projection: Linear  # of the token's embedding, to as many columns
    norm: Norm  # of one layer's share of that
    inlets: tuple[Inlet, ...]


@dataclass(frozen=True)
class FedStack:
    """A stack whose layers take in their own inputs, if there are any, and then scale their sum."""

    stack: Stack
    inputs: LayerInputs | None
    scales: tuple[float, ...]

    def __call__(self, ops: Ops[T]) -> T:
        x, inputs = self.stack.embedding(ops), self.inputs
        if inputs:
            size = len(inputs.norm.weight)
            looked_up = ops.scale(ops.embed(inputs.table, "tokens"), (size / 2) ** 0.5)
            projected = ops.linear(x, inputs.projection)
        for index, layer in enumerate(self.stack.layers):
            last = layer is self.stack.layers[-1]
            x = layer(ops, x, last)
            if inputs:
                share = index * size, (index + 1) * size
                own = ops.norm(ops.columns(projected, *share), inputs.norm)
                own = ops.add(own, ops.columns(looked_up, *share))
                x = inputs.inlets[index](ops, x, ops.outputs(own) if last else own)
            x = scaled(ops, x, self.scales[index])
        return normed(ops, x, self.stack.norm)


def read_fed_stack(reader: Reader, stack: Stack) -> FedStack:
    weights, width, names = reader.weights, reader.width, [f"blk.{i}." for i in range(reader.depth)]
    scalars = (f"{name}layer_output_scale.weight" for name in names)
    scales = tuple(float(weights.array(n, 1)[0]) if n in weights else 1.0 for n in scalars)
    if not (size := reader.settings.count("embedding_length_per_layer_input", 0, least=0)):
        return FedStack(stack, None, scales)
    total = reader.depth * size
    table = weights.matrix("per_layer_token_embd.weight", stack.embedding.tokens.rows, total)
    projection = weights.linear("per_layer_model_proj", total, width)
    # The model divides the projection by sqrt(width) before this norm, and by sqrt(2) after it.
    norm = reader.norm("per_layer_proj_norm", size)
    norm = replace(norm, weight=norm.weight * np.float32(0.5**0.5), epsilon=norm.epsilon * width)
    inlets = tuple(
        Inlet(
            weights.linear(f"{name}inp_gate", size, width),
            reader.activation,
            weights.linear(f"{name}proj", width, size),
            reader.norm(f"{name}post_norm"),
        )
        for name in names
    )
    return FedStack(stack, LayerInputs(table, projection, norm, inlets), scales)
