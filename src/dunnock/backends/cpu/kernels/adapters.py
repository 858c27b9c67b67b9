"""Adapters' low-rank updates: `Shrink` multiplies by A, and `Expand` adds the product with B.

A step's rows are sorted by adapter and cut into tasks, so that one call serves every adapter and
reads each once for many rows. The base matmul is the same as without adapters.

An adapter's memory starts with an `UpdateEntry` for each of the network's linear layers. Its values
are float32, or integers with scales:

    A: [rank / RANK_GROUP][columns / lanes][RANK_GROUP][lanes], whose scales are folded into B
    B: for each panel of outputs, [rank][panel], and then a float32 scale for each output

Each lane sums in a fixed order, so a row's result is the same in any tile.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    Address,
    In,
    InOut,
    Number,
    Out,
    Type,
    Value,
    Variable,
    constant,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.math import add_outer, lane_sum, minimum

RANK_GROUP = 4  # a rank is padded to a multiple of this
ITEM_RANKS = 16  # in an item of `Shrink`
TASK_ROWS = 24
PANEL_VECTORS = 4
_AHEAD = 4096  # the prefetch distance, in bytes


class UpdateEntry(NamedTuple, Generic[Number]):
    """One linear layer's update. Places count cache lines, and 0 means that there is none."""

    rank: Number  # 0 if the adapter leaves the layer alone
    a: Number
    b: Number
    gain: Number
    bias: Number


class AdapterTask(NamedTuple, Generic[Number]):
    """Some of the sorted rows, which have one adapter."""

    first: Number
    rows: Number


@dataclass(frozen=True)
class _LowRank:
    isa: Isa
    element: Type  # of A and B

    scratch_size = 0

    @property
    def _tile_sizes(self) -> list[int]:
        """In rows. Each takes four accumulators, and operands get half of the registers."""
        return [size for size in (4, 2, 1) if size <= self.isa.registers // 8]

    def _zeros(self, rows: int, vectors: int) -> list[list[Variable]]:
        zero = constant(F32 * self.isa.lanes, 0)
        return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def _vectors(self, at: Address, count: int) -> list[Value]:
        stored = self.element * self.isa.lanes
        for line in range(0, count * stored.size, CACHE_LINE):
            (at + (_AHEAD + line)).prefetch()
        return [at.load(stored, index).to(F32) for index in range(count)]


def _start_reading(at: Address) -> None:
    for line in loop(0, _AHEAD, CACHE_LINE):
        (at + line).prefetch()


@dataclass(frozen=True)
class Shrink(_LowRank):
    """out = x @ A.T, for the sorted rows. An item is up to `ITEM_RANKS` ranks of one task."""

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tasks: In,
        adapters: In,  # the address of each task's
        rows: In,  # int32: the row of `x` that each sorted row is
        layer: Value,
        parts: Value,  # items in a task
        x: In,  # float32, with zeros past each row's end
        x_stride: Value,
        vectors: Value,  # in a row of `x`
        out: Out,
        out_stride: Value,
    ) -> None:
        task = tasks.load_record(AdapterTask[Value], item // parts)
        adapter = adapters.load_address(item // parts)
        entry, first = adapter.load_record(UpdateEntry[Value], layer), item % parts * ITEM_RANKS
        vector, stored = F32 * self.isa.lanes, self.element * self.isa.lanes
        a = adapter + entry.a * CACHE_LINE
        with when(first < entry.rank):
            _start_reading(a + first * vectors * stored.size)
        for rank in loop(first, minimum(first + ITEM_RANKS, entry.rank), RANK_GROUP):
            group = a + rank * vectors * stored.size
            for start, size in tiles(task.rows, self._tile_sizes):
                own = [task.first + start + index for index in range(size)]
                inputs = [x + rows.load_int(row) * x_stride for row in own]
                tile = self._zeros(size, RANK_GROUP)
                for column in loop(0, vectors):
                    weights = self._vectors(group + column * (RANK_GROUP * stored.size), RANK_GROUP)
                    add_outer(
                        self.isa, tile, (each.load(vector, column) for each in inputs), weights
                    )
                for row, sums in zip(own, tile, strict=True):
                    for index, total in enumerate(sums):
                        (out + row * out_stride).store(lane_sum(total.value), rank + index)


@dataclass(frozen=True)
class Expand(_LowRank):
    """out += shrunk @ B.T + gain * (out - residual) + bias

    An item is a share of the panels, for one task.
    """

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tasks: In,
        adapters: In,
        rows: In,  # int32: the row of `out` that each sorted row is
        layer: Value,
        parts: Value,  # items in a task
        shrunk: In,
        shrunk_stride: Value,
        panels: Value,
        residual: In,  # which `out` holds already; may be null
        out: InOut,
        out_stride: Value,  # of `residual` too
    ) -> None:
        task, part = tasks.load_record(AdapterTask[Value], item // parts), item % parts
        adapter = adapters.load_address(item // parts)
        entry = adapter.load_record(UpdateEntry[Value], layer)
        vector, width = F32 * self.isa.lanes, PANEL_VECTORS * self.isa.lanes
        step = width * self.element.size
        size_of_panel, b = entry.rank * step + 4 * width, adapter + entry.b * CACHE_LINE
        first, stop = panels * part // parts, panels * (part + 1) // parts

        def finish(place: Value, column: Value, sums: Value, scales: Value) -> None:
            y = (out + place).load(vector)
            update = Variable(sums * scales)
            with when(entry.gain > 0):
                own = Variable(y)
                with when(residual.is_set):
                    own.value -= (residual + place).load(vector)
                gains = (adapter + entry.gain * CACHE_LINE + column).load(vector)
                update.value = self.isa.fma(gains, own.value, update.value)
            with when(entry.bias > 0):
                update.value += (adapter + entry.bias * CACHE_LINE + column).load(vector)
            (out + place).store(y + update.value)

        with when(entry.rank > 0):
            _start_reading(b + first * size_of_panel)
            for start, size in tiles(task.rows, self._tile_sizes):
                own = [task.first + start + index for index in range(size)]
                inputs = [shrunk + row * shrunk_stride for row in own]
                places = [rows.load_int(row) * out_stride for row in own]
                for panel in loop(first, stop):
                    codes, tile = b + panel * size_of_panel, self._zeros(size, PANEL_VECTORS)
                    for rank in loop(0, entry.rank):
                        weights = self._vectors(codes + rank * step, PANEL_VECTORS)
                        add_outer(
                            self.isa, tile, (each.load(F32, rank) for each in inputs), weights
                        )
                    scales = codes + entry.rank * step
                    for index in range(PANEL_VECTORS):
                        (scales + (_AHEAD + index * vector.size)).prefetch()
                        column = (panel * PANEL_VECTORS + index) * vector.size
                        for place, sums in zip(places, tile, strict=True):
                            total = sums[index].value
                            finish(place + column, column, total, scales.load(vector, index))
