"""Adapters on a device. Each in a step adds two small matmuls to a layer that it changes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.ops import StepOps, Value
from dunnock.core.executor import Step, sequences_of
from dunnock.models.ops import Linear, Update


class _DeviceUpdate(NamedTuple):
    """As in `Update`, and float32 too."""

    a: torch.Tensor
    b: torch.Tensor
    gain: torch.Tensor | None
    bias: torch.Tensor | None


class DeviceAdapter:
    def __init__(self, updates: Mapping[Linear, Update], device: Device) -> None:
        self.nbytes = sum(update.nbytes for update in updates.values())
        self.updates = {
            linear: _DeviceUpdate(
                device.upload(update.a),
                device.upload(update.b),
                *(None if x is None else device.upload(x) for x in (update.gain, update.bias)),
            )
            for linear, update in updates.items()
        }


class AdaptedOps:
    """`ops` for a step with adapters."""

    def __init__(self, ops: StepOps, step: Step) -> None:
        self._ops, self._step, self._follows_outputs = ops, step, False
        self._rows: dict[tuple[int, bool], dict[DeviceAdapter, torch.Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def outputs(self, x: Value) -> Value:
        self._follows_outputs = True
        return self._ops.outputs(x)

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        return self._updated(self._ops.linear(x, linear, residual), x, linear, residual)

    def logits(self, hidden: Value, head: Linear) -> Value:
        self._follows_outputs = True
        return self._updated(self._ops.logits(hidden, head), hidden, head, None)

    def _updated(self, y: Value, x: Value, linear: Linear, residual: Value | None) -> Value:
        """`y` changes in place, since kernels expect fused layers to keep one type and stride."""
        if (key := (len(x), self._follows_outputs)) not in self._rows:
            self._rows[key] = self._by_adapter(sequences_of(self._step, *key))
        for adapter, rows in self._rows[key].items():
            if update := adapter.updates.get(linear):
                own = y[rows].float()
                change = x[rows].float() @ update.a.T @ update.b.T
                if update.gain is not None:
                    change += update.gain * (own if residual is None else own - residual[rows])
                if update.bias is not None:
                    change += update.bias
                y[rows] = (own + change).to(y.dtype)
        return y

    def _by_adapter(self, owners: np.ndarray) -> dict[DeviceAdapter, torch.Tensor]:
        rows: dict[DeviceAdapter, list[int]] = defaultdict(list)
        adapters = cast("Sequence[DeviceAdapter | None]", self._step.adapters)
        for row, sequence in enumerate(owners.tolist()):
            if (adapter := adapters[sequence]) is not None:
                rows[adapter].append(row)
        upload = self._ops.device.upload
        return {adapter: upload(np.array(own, np.int64)) for adapter, own in rows.items()}
