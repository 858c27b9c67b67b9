"""Weights as float32 arrays, and KV pages as arrays in the order that the seam describes."""

import math

import numpy as np

from dunnock.backends.reference.ops import NumpyOps
from dunnock.core.executor import PAGE_TOKENS, Capacity, Step, StepResult
from dunnock.machine import allocate
from dunnock.models.network import Network


class ReferenceProgram:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.weights = {tensor: tensor.floats() for tensor in network.tensors}

    def executor(self, capacity: Capacity) -> "ReferenceExecutor":
        return ReferenceExecutor(self, capacity)


class ReferenceExecutor:
    def __init__(self, program: ReferenceProgram, capacity: Capacity) -> None:
        self._program = program
        self._caches = {}
        dtype = np.dtype(np.float16 if capacity.kv_type == "f16" else np.float32)
        for heads in program.network.caches:
            shape = (capacity.pages, 2, PAGE_TOKENS, heads.kv_count, heads.size)
            memory = allocate(math.prod(shape) * dtype.itemsize)
            self._caches[heads] = memory.view(dtype).reshape(shape)

    def forward(self, step: Step) -> StepResult:
        network = self._program.network
        ops = NumpyOps(step, self._program.weights, self._caches)
        hidden = network.body(ops)
        if network.head is None:
            return StepResult(hidden, np.empty((0, network.vocabulary), np.float32))
        return StepResult(hidden, ops.linear(hidden[: step.logits], network.head))

    def read_page(self, page: int) -> list[np.ndarray]:
        return [cache[page].copy() for cache in self._caches.values()]

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        for cache, layer in zip(self._caches.values(), layers, strict=True):
            cache[page] = layer

    def copy_page(self, source: int, target: int) -> None:
        self.write_page(target, self.read_page(source))
