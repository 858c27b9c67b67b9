"""The meaning of an adapter's updates, in a step whose sequences may each have another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import sequences_of
from dunnock.formats.tensor import Floats
from dunnock.models.ops import Linear, Update


@dataclass(frozen=True, eq=False)
class ReferenceAdapter:
    updates: Mapping[Linear, Update]

    @property
    def nbytes(self) -> int:
        return sum(update.nbytes for update in self.updates.values())


class AdaptedOps(NumpyOps):
    _follows_outputs = False

    def outputs(self, x: Floats) -> Floats:
        self._follows_outputs = True
        return super().outputs(x)

    def linear(self, x: Floats, linear: Linear, residual: Floats | None = None) -> Floats:
        y = super().linear(x, linear)
        owners = sequences_of(self.step, len(x), self._follows_outputs)
        for sequence, adapter in enumerate(self.step.adapters or ()):
            if adapter and (update := cast(ReferenceAdapter, adapter).updates.get(linear)):
                rows = owners == sequence
                if update.gain is not None:
                    y[rows] *= 1 + update.gain
                if update.bias is not None:
                    y[rows] += update.bias
                y[rows] += x[rows] @ update.a.T @ update.b.T
        return y if residual is None else y + residual
