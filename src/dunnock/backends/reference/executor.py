"""Weights as float32 arrays, and a step computed one operation at a time."""

from collections.abc import Mapping

import numpy as np

from dunnock.backends.reference.adapters import AdaptedOps, ReferenceAdapter
from dunnock.backends.reference.memory import ReferenceMemory
from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import Capacity, Step, StepResult
from dunnock.core.sequences import Rows
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Linear, Update


class ReferenceProgram:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.weights = {tensor: tensor.floats() for tensor in network.tensors}

    def executor(self, capacity: Capacity) -> "ReferenceExecutor":
        return ReferenceExecutor(self, capacity)

    def adapter(self, updates: Mapping[Linear, Update]) -> ReferenceAdapter:
        return ReferenceAdapter(updates)


class ReferenceExecutor:
    def __init__(
        self, program: ReferenceProgram, capacity: Capacity, memory: ReferenceMemory | None = None
    ) -> None:
        self._program = program
        self._memory = memory or ReferenceMemory(program.network, capacity)
        self.rolls_back = all(isinstance(layer, Heads) for layer in program.network.states)

    def forward(self, step: Step) -> StepResult:
        network = self._program.network
        ops = (AdaptedOps if step.adapters else NumpyOps)(step, self._program.weights, self._memory)
        hidden = network.body_for(step.layer)(ops)
        if network.head is None:
            return StepResult(hidden, Rows(np.empty((0, network.vocabulary), np.float32)))
        logits = ops.linear(hidden[: step.logits], network.head)
        return StepResult(hidden, Rows(network.finish_logits(logits)))

    def read_page(self, page: int) -> list[np.ndarray]:
        return [cache[page].copy() for cache in self._memory.caches.values()]

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        for cache, layer in zip(self._memory.caches.values(), layers, strict=True):
            cache[page] = layer

    def copy_page(self, source: int, target: int) -> None:
        self.write_page(target, self.read_page(source))

    def page_memory(self, page: int) -> list[np.ndarray]:
        return [cache[page] for cache in self._memory.caches.values()]

    def fingerprint(self) -> str:
        return "reference"

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        return [
            self._memory.rings[layer][slot][:, self._memory.seen(layer, length)]
            if isinstance(layer, Heads)
            else self._memory.states[layer, slot].copy()
            for layer in self._program.network.states
        ]

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        for layer, state in zip(self._program.network.states, layers, strict=True):
            if isinstance(layer, Heads):
                self._memory.rings[layer][slot][:, self._memory.seen(layer, length)] = state
            else:
                self._memory.states[layer, slot] = state.copy()

    def draft_head(self, network: Network, capacity: Capacity) -> "ReferenceExecutor":
        program = ReferenceProgram(network)
        program.weights |= self._program.weights
        return ReferenceExecutor(program, capacity, self._memory if network.borrows_cache else None)
