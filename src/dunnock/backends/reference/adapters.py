"""The meaning of an adapter's updates, in a step whose sequences may each have another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from dunnock.backends.reference.ops import NumpyOps
from dunnock.formats.tensor import Floats
from dunnock.models.ops import Linear, Update


@dataclass(frozen=True, eq=False)
class ReferenceAdapter:
    updates: Mapping[Linear, Update]

    @property
    def nbytes(self) -> int:
        return sum(update.nbytes for update in self.updates.values())


@dataclass(frozen=True)
class AdaptedOps(NumpyOps):
    """Rows are the step's tokens, until `outputs` picks some. The first of those get logits."""

    _picked: list[np.ndarray] = field(default_factory=list)

    def outputs(self, x: Floats) -> Floats:
        self._picked[:] = [self.step.outputs]
        return super().outputs(x)

    def linear(self, x: Floats, linear: Linear, residual: Floats | None = None) -> Floats:
        y, tokens = super().linear(x, linear), self._picked[0] if self._picked else range(len(x))
        owners = self.step.offsets[1:].searchsorted(tokens[: len(x)], "right")
        for sequence, adapter in enumerate(self.step.adapters):
            if adapter and (update := cast(ReferenceAdapter, adapter).updates.get(linear)):
                rows = owners == sequence
                if update.gain is not None:
                    y[rows] *= 1 + update.gain
                if update.bias is not None:
                    y[rows] += update.bias
                y[rows] += x[rows] @ update.a.T @ update.b.T
        return y if residual is None else y + residual
