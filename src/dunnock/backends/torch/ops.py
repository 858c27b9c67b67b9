"""The operations that need no kernel of ours, and are the same on every device."""

from abc import ABC, abstractmethod
from typing import TypeAlias

import torch

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.inputs import Inputs
from dunnock.backends.torch.memory import TorchMemory
from dunnock.backends.torch.weights import DeviceWeights, FusedLinear
from dunnock.models.ops import Linear, Rope

# [tokens, width], in float32 or the device's type. A row's values are adjacent.
Value: TypeAlias = torch.Tensor


class StepOps(ABC):
    """The operations of one step. Sums along the residual stream are always float32."""

    def __init__(
        self, device: Device, weights: DeviceWeights, memory: TorchMemory, inputs: Inputs
    ) -> None:
        self.device, self.weights, self.memory, self.inputs = device, weights, memory, inputs
        self._fused_results: dict[FusedLinear, Value] = {}
        self._rope_tables: dict[Rope, torch.Tensor] = {}

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        fused, columns = self.weights.linears[linear]
        if linear.weight.rows == fused.matrix.rows:
            return self.matmul(x, fused, residual)
        if columns.start == 0:
            self._fused_results[fused] = self.matmul(x, fused, None)
        last = columns.stop == fused.matrix.rows
        return (self._fused_results.pop(fused) if last else self._fused_results[fused])[:, columns]

    def matmul(self, x: Value, fused: FusedLinear, residual: Value | None) -> Value:
        y = torch.nn.functional.linear(x.to(self.device.dtype), fused.matrix.planes.low)
        if fused.bias is not None:
            y = y + fused.bias
        return y if residual is None else self.add(residual, y)

    @abstractmethod
    def logits(self, hidden: Value, head: Linear) -> Value:
        """In float32."""

    def add(self, x: Value, y: Value) -> Value:
        return x.float() + y

    def scale(self, x: Value, factor: float) -> Value:
        return x.float() * factor

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return x[:, start:stop]

    def outputs(self, x: Value) -> Value:
        return x.index_select(0, self.inputs.outputs)

    def rope_table(self, rope: Rope) -> torch.Tensor:
        """`Rope.table` for the step's positions."""
        if rope not in self._rope_tables:
            angles = self.inputs.positions[:, None] * self.weights.vector(rope.frequencies)
            self._rope_tables[rope] = torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude
        return self._rope_tables[rope]
