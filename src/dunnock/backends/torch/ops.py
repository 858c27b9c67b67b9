"""The operations that need no kernel of ours, and are the same on every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.inputs import Inputs
from dunnock.backends.torch.memory import TorchMemory
from dunnock.backends.torch.weights import DeviceWeights, FusedLinear
from dunnock.models.ops import Hadamard, Linear, Rope

# [tokens, width], in float32 or the device's type. A row's values are adjacent.
Value: TypeAlias = torch.Tensor


class StepOps(ABC):
    """The operations of one step. Sums along the residual stream are always float32."""

    def __init__(
        self, device: Device, weights: DeviceWeights, memory: TorchMemory, inputs: Inputs
    ) -> None:
        self.device, self.weights, self.memory, self.inputs = device, weights, memory, inputs
        self._fused_results: dict[FusedLinear, Value] = {}
        self._rotated = WeakIdKeyDictionary()  # for each value that is alive, its rotations
        self._rope_tables: dict[Rope, torch.Tensor] = {}

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        x = self.rotated(x, linear.rotation)
        return self.result(linear, lambda fused: self.matmul(x, fused, residual))

    def rotated(self, x: Value, rotation: Hadamard | None) -> Value:
        """A matmul's input. It is computed once for all the layers that read `x` in this way."""
        if rotation is None:
            return x
        known = self._rotated.setdefault(x, {})
        if rotation not in known:
            known[rotation] = self.hadamard(x, rotation, self.device.dtype)
        return known[rotation]

    def result(self, linear: Linear, matmul: Callable[[FusedLinear], Value]) -> Value:
        """The layer's columns of a fused `matmul`, which runs for the first of its layers."""
        fused, columns = self.weights.linears[linear]
        if columns.start == 0:
            self._fused_results[fused] = matmul(fused)
        last = columns.stop == fused.outputs
        return (self._fused_results.pop(fused) if last else self._fused_results[fused])[:, columns]

    def matmul(self, x: Value, fused: FusedLinear, residual: Value | None) -> Value:
        y = self.dense_matmul(x, fused)
        return y if residual is None else self.add(residual, y)

    def dense_matmul(self, x: Value, fused: FusedLinear, expert: int = 0) -> Value:
        rows = slice(expert * fused.outputs, (expert + 1) * fused.outputs)
        weight = fused.matrix.planes.low[rows]
        y = torch.nn.functional.linear(x.to(weight.dtype), weight)
        if fused.scale is not None:
            y = y * fused.scale[rows]
        return y if fused.bias is None else y + fused.bias[rows]

    @abstractmethod
    def hadamard(self, x: Value, hadamard: Hadamard, dtype: torch.dtype = torch.float32) -> Value:
        """It is computed in float32, and rounded to `dtype`."""

    @abstractmethod
    def logits(self, hidden: Value, head: Linear) -> Value:
        """In float32."""

    def given(self, start: int, stop: int) -> Value:
        assert self.inputs.embeddings is not None
        return self.inputs.embeddings[:, start:stop]

    def splice(self, x: Value, start: int, adds: bool) -> Value:
        if (rows := self.inputs.embedded) is None:
            return x
        return x.float().index_put((rows,), self.given(start, start + x.shape[1]), adds)

    def add(self, x: Value, y: Value) -> Value:
        return x.float() + y

    def scale(self, x: Value, factor: float) -> Value:
        return x.float() * factor

    def clip(self, x: Value, low: float, high: float) -> Value:
        return x.float().clamp(low, high)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return x[:, start:stop]

    def outputs(self, x: Value) -> Value:
        return x.index_select(0, self.inputs.outputs)

    def rope_table(self, rope: Rope) -> torch.Tensor:
        """`Rope.table` for the step's positions."""
        if rope not in self._rope_tables:
            positions = self.inputs.positions[:, None]
            if (axes := self.weights.vector(rope.axes)) is not None:
                positions = self.inputs.rope_positions.index_select(1, axes.long())
            if rope.shift:
                positions = positions + rope.shift
            angles = positions * self.weights.vector(rope.frequencies)
            self._rope_tables[rope] = torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude
        return self._rope_tables[rope]
