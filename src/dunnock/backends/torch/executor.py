"""Runs steps on a device, and brings back as little of their results as it may."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from dunnock.backends.torch import inputs
from dunnock.backends.torch.adapters import AdaptedOps, DeviceAdapter
from dunnock.backends.torch.device import Device
from dunnock.backends.torch.graphs import Graphs
from dunnock.backends.torch.memory import TorchMemory
from dunnock.backends.torch.plain import PlainOps
from dunnock.backends.torch.shortlist import shortlist
from dunnock.backends.torch.weights import MEMORY_ADVICE, DeviceWeights
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity, Step, StepResult
from dunnock.core.sequences import Rows
from dunnock.errors import ContextBuilderError, DecodeError, ModelLoaderError
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Update

if TYPE_CHECKING:
    from dunnock.backends.torch.fused import FusedOps

_SHRINK = "lower kv_cache_tokens (n_ctx), max_concurrent (n_seq_max) or n_batch"


class TorchProgram:
    def __init__(
        self, network: Network, device: Device, target: DeviceWeights | None = None
    ) -> None:
        self.network, self.device = network, device
        self.ops: type[PlainOps | FusedOps] = PlainOps
        if device.processors:
            from dunnock.backends.torch import fused  # it imports Triton

            self.ops = fused.FusedOps
        with device.working(ModelLoaderError, "loading the weights", MEMORY_ADVICE):
            self.weights = DeviceWeights(network, device, target)

    def executor(self, capacity: Capacity, memory: TorchMemory | None = None) -> "TorchExecutor":
        with self.device.working(ContextBuilderError, "making the KV cache", _SHRINK):
            return TorchExecutor(self, capacity, memory)

    def adapter(self, updates: Mapping[Linear, Update]) -> DeviceAdapter:
        with self.device.working(ModelLoaderError, "loading an adapter", MEMORY_ADVICE):
            return DeviceAdapter(updates, self.device)


class TorchExecutor:
    def __init__(
        self, program: TorchProgram, capacity: Capacity, memory: TorchMemory | None = None
    ) -> None:
        network, device = self._network, self._device = program.network, program.device
        memory = self._memory = memory or TorchMemory(network, capacity, device)
        self._weights = program.weights
        self.rolls_back = not memory.states  # only rings do here
        # Nothing below refers to `self`, so the device's memory is freed as soon as that is.
        ops = self._ops = partial(program.ops, device, program.weights, memory)
        self._graphs = None
        if device.capture is not None and (network.caches or network.states):
            padded = partial(
                inputs.PaddedInputs,
                width=ceil_div(network.max_length, PAGE_TOKENS),
                spare_page=memory.spare_page,
                spare_slot=memory.spare_slot,
                place=device.place,
            )
            self._graphs = Graphs(device.capture(), lambda given: network.body(ops(given)), padded)
        self._no_inputs = inputs.PaddedInputs(0, 0, 0, 0, device.place).inputs

    def forward(self, step: Step) -> StepResult:
        with self._working():
            if self._graphs is not None and self._graphs.takes(step) and step.layer is None:
                hidden = self._graphs.run(step)
            else:
                hidden = self._network.body_for(step.layer)(self._ops_for(step, self._upload(step)))
            logits = self._logits(hidden[: step.logits], step)
            return StepResult(self._device.download(hidden.float())[0], logits)

    def read_page(self, page: int) -> list[np.ndarray]:
        with self._working():
            return self._memory.read_page(page)

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        with self._working():
            self._memory.write_page(page, layers)

    def copy_page(self, source: int, target: int) -> None:
        with self._working():
            self._memory.copy_page(source, target)

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        with self._working():
            return self._memory.read_state(slot, length)

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        with self._working():
            self._memory.write_state(slot, length, layers)

    def draft_head(self, network: Network, capacity: Capacity) -> "TorchExecutor":
        program = TorchProgram(network, self._device, self._weights)
        return program.executor(capacity, self._memory if network.borrows_cache else None)

    def _ops_for(self, step: Step, given: inputs.Inputs) -> "PlainOps | FusedOps":
        ops = self._ops(given)
        return cast(PlainOps, AdaptedOps(ops, step)) if step.adapters else ops

    def _upload(self, step: Step) -> inputs.Inputs:
        given = inputs.upload(step, self._device.place)
        if step.embeddings is not None and step.embedded is not None:
            embeddings, rows = map(self._device.upload, (step.embeddings, step.embedded))
            given = replace(given, embeddings=embeddings, embedded=rows)
        if self._network.padding is None:
            return given
        ranks = self._network.ranks(step.tokens, step.offsets).astype(np.int32)
        return replace(given, ranks=self._device.upload(ranks))

    def _working(self) -> AbstractContextManager[None]:
        return self._device.working(DecodeError, "computing a step", _SHRINK)

    def _logits(self, hidden: torch.Tensor, step: Step) -> Rows:
        """The head is launched while a replay still runs, so no graph need keep its rows."""
        network = self._network
        if network.head is None or not len(hidden):
            return Rows(np.empty((0, network.vocabulary), np.float32))
        logits = self._ops_for(step, self._no_inputs).logits(hidden, network.head)
        if network.logit_cap is not None:
            logits.mul_(network.logit_scale / network.logit_cap).tanh_().mul_(network.logit_cap)
        elif network.logit_scale != 1:
            logits.mul_(network.logit_scale)
        best = shortlist(self._device, logits, step.top) if step.top else None
        return Rows(self._device.download(logits)[0]) if best is None else best
