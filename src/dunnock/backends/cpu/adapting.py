"""The plan for steps in which some rows have an adapter. Other steps keep a plan without any."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import pairwise

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.adapter_weights import PackedAdapter, element_for
from dunnock.backends.cpu.attention_tasks import Records
from dunnock.backends.cpu.inputs import StepInputs
from dunnock.backends.cpu.kernels.adapters import (
    ITEM_RANKS,
    PANEL_VECTORS,
    TASK_ROWS,
    AdapterTask,
    Expand,
    MapRowsAndWords,
    Shrink,
)
from dunnock.backends.cpu.kernels.rows import MapRows
from dunnock.backends.cpu.memory import CpuMemory
from dunnock.backends.cpu.plan import Argument, Buffer, LateAddress
from dunnock.backends.cpu.recorder import LazyRows, Recorder, stride_of
from dunnock.backends.cpu.weights import PackedWeights
from dunnock.checks import ceil_div
from dunnock.core.executor import Capacity, Step
from dunnock.models.network import Network
from dunnock.models.ops import Linear

_ITEM_WEIGHTS = 1 << 15  # of B, in an item of `Expand`


class _SortedRows:
    """Those of some rows that have an adapter, as the kernels read them."""

    def __init__(self, most: int) -> None:
        self.tasks = Records(most, AdapterTask._fields)
        self.adapters = machine.allocate(8 * most).view(np.int64)
        self.rows = machine.allocate(4 * most).view(np.int32)

    def fill(self, owners: Sequence[PackedAdapter | None]) -> None:
        by_adapter: dict[PackedAdapter, list[int]] = defaultdict(list)
        for row, adapter in enumerate(owners):
            if adapter is not None:
                by_adapter[adapter].append(row)
        tasks, addresses, rows = [], [], list[int]()
        for adapter, own in by_adapter.items():
            starts = range(0, len(own), TASK_ROWS)
            tasks += [AdapterTask(len(rows) + at, min(TASK_ROWS, len(own) - at)) for at in starts]
            addresses += [adapter.memory.ctypes.data] * len(starts)
            rows += own
        self.tasks.fill(tasks)
        self.adapters[: len(tasks)], self.rows[: len(rows)] = addresses, rows


class AdapterInputs:
    """Which adapter each row has: for all of a step's rows, its outputs, and those with logits."""

    def __init__(self, inputs: StepInputs, capacity: Capacity) -> None:
        counts = inputs.every.count, inputs.wanted.count, inputs.logit_count
        self._sets = {id(count): _SortedRows(capacity.tokens) for count in counts}
        self._filled_for: object = None

    def of(self, x: LazyRows) -> _SortedRows:
        return self._sets[id(x.count)]

    def fill(self, step: Step, adapters: Sequence[PackedAdapter | None]) -> None:
        shape = adapters, step.offsets.tobytes(), step.outputs.tobytes(), step.logits
        if shape == self._filled_for:  # as it is in most steps that only decode
            return
        self._filled_for, owners = None, list[PackedAdapter | None]()
        for adapter, (start, stop) in zip(adapters, pairwise(step.offsets.tolist()), strict=True):
            owners += [adapter] * (stop - start)
        wanted = [owners[row] for row in step.outputs.tolist()]
        every = owners, wanted, wanted[: step.logits]
        for rows, own in zip(self._sets.values(), every, strict=True):
            rows.fill(own)
        self._filled_for = shape


class AdaptingRecorder(Recorder):
    """`ranks` has the largest rank of any adapter, for each layer that one changes."""

    def __init__(
        self,
        network: Network,
        weights: PackedWeights,
        exact: bool,
        capacity: Capacity,
        inputs: StepInputs,
        memory: CpuMemory,
        sorted_rows: AdapterInputs,
        ranks: Mapping[Linear, int],
    ) -> None:
        super().__init__(weights, capacity, inputs, memory)
        self._layers = {linear: index for index, linear in enumerate(network.parts(Linear))}
        self._exact, self._sorted_rows, self._ranks = exact, sorted_rows, ranks
        self._as_words: dict[LazyRows, tuple[Buffer, int, int]] = {}

    def multiply(
        self, x: LazyRows, linear: Linear, out: Buffer | LateAddress, residual: Buffer | None = None
    ) -> None:
        """`Shrink` runs beside the base's matmul, and `Expand` after both."""
        if not (rank := self._ranks.get(linear, 0)):
            return super().multiply(x, linear, out, residual)
        own, lanes, outputs = self._sorted_rows.of(x), self._isa.lanes, linear.weight.rows
        element = element_for(linear, self._weights, self._exact)
        common: dict[str, Argument] = {"tasks": own.tasks.values, "adapters": own.adapters}
        common |= {"rows": own.rows, "layer": self._layers[linear]}
        shrink = Shrink(self._isa, element)
        inputs, stride, offset = (
            (*self._inputs_for(x, self._floats), 0) if element.is_float else self._words(x, linear)
        )
        parts = ceil_div(rank, ITEM_RANKS)
        shrunk_stride = 4 * ITEM_RANKS * parts
        shrunk = Buffer(self._capacity.tokens * shrunk_stride)
        self._launch(
            ("shrink", own.tasks.count, 1, parts),
            shrink,
            **common,
            parts=parts,
            x=inputs,
            x_offset=offset,
            x_stride=stride,
            vectors=shrink.vectors(x.width),
            out=shrunk,
            out_stride=shrunk_stride,
        )
        super().multiply(x, linear, out, residual)
        panels = ceil_div(outputs, PANEL_VECTORS * lanes)
        parts = min(panels, ceil_div(outputs * rank, _ITEM_WEIGHTS))
        return self._launch(
            ("expand", own.tasks.count, 1, parts),
            Expand(self._isa, element),
            **common,
            parts=parts,
            shrunk=shrunk,
            shrunk_stride=shrunk_stride,
            panels=panels,
            residual=residual,
            out=out,
            out_stride=stride_of(outputs),
        )

    def _words(self, x: LazyRows, linear: Linear) -> tuple[Buffer, int, int]:
        """`x` as int16: the buffer, its stride, and where they start in a row.

        The call that stores the base's inputs stores these too, so a norm is computed once.
        """
        if x not in self._as_words:
            micro = self._weights.matmul(self._weights[linear.weight][0].layout).micro
            # Floats that are stored already would get no call, so this copy claims to be gathered.
            rows = np.arange(self._capacity.tokens, dtype=np.int32) if x.is_stored else x.gathered
            start = self._inputs_for(replace(x, stored_as={}, gathered=rows), micro)[1]
            call, stride = self.launches.pop(), start + MapRowsAndWords.size_of_end(x.width)
            assert isinstance(call.kernel, MapRows)
            out = Buffer(self._capacity.tokens * stride)
            arguments = {**call.arguments, "out": out, "out_stride": stride}
            kernel = MapRowsAndWords(*(getattr(call.kernel, f.name) for f in fields(MapRows)))
            self.launches.append(replace(call, kernel=kernel, arguments=arguments))
            if micro != self._floats:  # other readers of floats expect the usual stride
                x.stored_as.setdefault(micro, (out, stride))
            self._as_words[x] = out, stride, start
        return self._as_words[x]
