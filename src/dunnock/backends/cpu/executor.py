"""Runs steps by replaying the plan that it recorded from the network."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, cast
from weakref import WeakSet

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.adapter_weights import PackedAdapter, pack_adapter
from dunnock.backends.cpu.adapting import AdapterInputs, AdaptingRecorder
from dunnock.backends.cpu.inputs import StepInputs
from dunnock.backends.cpu.jit.compiler import toolchain
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.memory import CpuMemory
from dunnock.backends.cpu.narrowing import record
from dunnock.backends.cpu.plan import LateAddress, Plan
from dunnock.backends.cpu.recorder import LazyRows, Recorder, stride_of
from dunnock.backends.cpu.shortlist import Shortlist
from dunnock.backends.cpu.weights import PackedMatrix, PackedWeights
from dunnock.checks import ceil_div
from dunnock.core.executor import Capacity, Step, StepResult
from dunnock.core.sequences import Rows
from dunnock.formats.tensor import Bytes, Floats, Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Linear, Update

# Multiply-adds in one part of a step: a tenth of a second or less. Between two parts, a step can be
# abandoned and other models get the threads.
_PART_WORK = 1e10
# Someone watches a stream, and it also loses time to tokenizing, so it gets more than half.
_GENERATING_WEIGHT = 1.5
_MOST_TAPS = 2  # plans that are kept for inner layers, each of which has scratch memory of its own
_PLAIN: tuple[int | None, bool] = None, False


@dataclass(frozen=True)
class CpuProgram:
    network: Network
    weights: PackedWeights
    threads: int | None
    exact: bool = False  # as the weights were packed

    def executor(self, capacity: Capacity) -> "CpuExecutor":
        return CpuExecutor(self, capacity)

    def adapter(self, updates: Mapping[Linear, Update]) -> PackedAdapter:
        return pack_adapter(updates, self.network, self.weights, self.exact)


class _Recording(NamedTuple):
    plan: Plan
    hidden: Floats  # where it leaves the hidden states


class CpuExecutor:
    rolls_back = True

    def __init__(
        self, program: CpuProgram, capacity: Capacity, memory: CpuMemory | None = None
    ) -> None:
        network = self._network = program.network
        self._program, self._isa = program, program.weights.isa
        self._memory = memory or CpuMemory(network, capacity, self._isa)
        self._inputs = StepInputs(network, capacity, self._memory)
        self._token_work = network.active_parameters
        # An encoder's step cannot be made shorter, so even one of its layers may be too long.
        whole = [heads for heads in network.parts(Heads) if not (heads.causal or heads.window)]
        self._position_work = sum(4 * h.count * h.size for h in (*network.caches, *whole))
        self._whole_layers = len(whole)

        self._capacity, self._logits_address = capacity, LateAddress()
        self._logits = np.empty((0, network.vocabulary), np.float32)
        self._shortlist = None
        if network.head:
            self._shortlist = Shortlist(
                self._isa, capacity.tokens, network.vocabulary, program.threads
            )
        # Steps with adapters have plans of their own, which cover all that have come so far.
        self._sorted_rows, self._ranks = AdapterInputs(self._inputs, capacity), dict[Linear, int]()
        self._covered: WeakSet[PackedAdapter] = WeakSet()
        # By a step's `layer`, and by whether it has adapters. The latest used comes last.
        self._recordings = {_PLAIN: self._record(*_PLAIN)}

    def _record(self, layer: int | None, is_adapted: bool) -> _Recording:
        """A plan shares all with the others but its scratch memory."""
        program, network, width = self._program, self._network, self._network.width
        shared = self._capacity, self._inputs, self._memory
        recorder = Recorder(program.weights, *shared)
        if is_adapted:
            own = self._sorted_rows, self._ranks
            recorder = AdaptingRecorder(network, program.weights, program.exact, *shared, *own)
        hidden = recorder.stored(record(network.body_for(layer), recorder))
        hidden.kept = True
        if network.head and layer is None:
            rows = LazyRows(self._inputs.logit_count, width, hidden, stride_of(width))
            recorder.multiply(rows, network.head, self._logits_address)
        plan = Plan(recorder.launches, program.threads)
        plan.bind(self._logits_address, self._logits)
        return _Recording(plan, _floats(plan.view(hidden), width))

    def _recording_for(self, step: Step) -> _Recording:
        if step.adapters:
            adapters = cast("Sequence[PackedAdapter | None]", step.adapters)
            self._cover([each for each in adapters if each and each not in self._covered])
            self._sorted_rows.fill(step, adapters)
        key, recordings = (step.layer, bool(step.adapters)), self._recordings
        recordings[key] = recordings.pop(key) if key in recordings else self._record(*key)
        if step.layer is not None:
            for unused in [each for each in recordings if each[0] is not None][:-_MOST_TAPS]:
                del recordings[unused]
        return recordings[key]

    def _cover(self, adapters: list[PackedAdapter]) -> None:
        """Drop the plans that lack a layer which these change, or room for their rank."""
        for adapter in adapters:
            if more := {x: n for x, n in adapter.ranks.items() if n > self._ranks.get(x, 0)}:
                for key in [key for key in self._recordings if key[1]]:
                    del self._recordings[key]
                self._ranks |= more
            self._covered.add(adapter)

    def forward(self, step: Step) -> StepResult:
        plan, hidden = self._recording_for(step)
        self._inputs.fill(step)
        if step.logits > len(self._logits):
            memory = machine.allocate(step.logits * stride_of(self._network.vocabulary))
            for recording in self._recordings.values():
                recording.plan.bind(self._logits_address, memory)
            self._logits = _floats(memory, self._network.vocabulary)
        if step.embeddings is not None:
            embeddings = np.append(step.embeddings, np.zeros(SLICE, np.float32))
            plan.bind(self._inputs.embeddings_address, embeddings)
        work = len(step.tokens) * (
            self._token_work + self._position_work * int(step.positions.max())
        )
        parts = 1 + int(work // _PART_WORK)
        slices = ceil_div(parts, self._whole_layers or parts)
        plan.run(parts, _GENERATING_WEIGHT if step.logits else 1, slices)
        logits = self._network.finish_logits(self._logits[: step.logits])
        rows = self._shortlist(logits, step.top) if self._shortlist and step.top else Rows(logits)
        return StepResult(hidden[: len(step.outputs)], rows)

    def read_page(self, page: int) -> list[np.ndarray]:
        return [self._memory.paged.read(heads, page) for heads in self._network.caches]

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        for heads, layer in zip(self._network.caches, layers, strict=True):
            self._memory.paged.write(heads, page, layer)

    def copy_page(self, source: int, target: int) -> None:
        self._memory.paged.copy(source, target)

    def page_memory(self, page: int) -> list[np.ndarray]:
        self._memory.paged.prepare([page])
        return [self._memory.paged.memory[page]]

    def fingerprint(self) -> str:
        return f"cpu {self._isa} {toolchain()}"

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        return self._memory.read_state(slot, length)

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        self._memory.write_state(slot, length, layers)

    def draft_head(self, network: Network, capacity: Capacity) -> "CpuExecutor":
        memory, target = None, self._program
        if network.borrows_cache:
            memory, layers = copy(self._memory), self._memory.attention
            memory.attention = {h: layers[h.source or h] for h in network.parts(Heads)}
            memory.checkpoints = memory.checkpoints.copy()
        weights = _HeadWeights(network, target.weights, target.exact)
        return CpuExecutor(replace(target, network=network, weights=weights), capacity, memory)


class _HeadWeights(PackedWeights):
    def __init__(self, network: Network, target: PackedWeights, exact: bool) -> None:
        super().__init__(network, target.isa, exact)
        self._borrowed, self._target = network.borrowed, target

    def __getitem__(self, tensor: Tensor) -> tuple[PackedMatrix, Bytes]:
        return self._target[tensor] if tensor in self._borrowed else super().__getitem__(tensor)


def _floats(memory: np.ndarray, width: int) -> Floats:
    return memory.view(np.float32).reshape(-1, stride_of(width) // 4)[:, :width]
