"""A list of kernel calls, ordered into stages and laid out in memory once, to be replayed."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit import compiler
from dunnock.backends.cpu.jit.isa import CACHE_LINE
from dunnock.backends.cpu.jit.trace import Access
from dunnock.backends.cpu.kernels.dispatch import STAGE_CALLS, KernelCall
from dunnock.backends.cpu.kernels.microkernels import WIDEST_INPUT
from dunnock.backends.cpu.pool import shared_pool
from dunnock.backends.cpu.weights import PackedMatrix
from dunnock.checks import ceil_div
from dunnock.stopping import heed_stop


class PlannedKernel(compiler.Kernel, Protocol):
    @property
    def scratch_size(self) -> int: ...


@dataclass(eq=False)
class Buffer:
    """Memory in the plan's arena. It is reused after the last call that names it."""

    size: int
    kept: bool = False  # never reused, so that it can be read after the plan has run


@dataclass(eq=False)
class LateAddress:
    """An address that is given with `Plan.bind`, and may change between runs."""


Argument = int | np.ndarray | Buffer | LateAddress | None  # an array stands for its address


@dataclass(frozen=True)
class Launch:
    """A kernel call of `ceil(count / per_item) * times` items."""

    label: str  # for profiles
    kernel: PlannedKernel
    arguments: Mapping[str, Argument]
    count: np.ndarray  # int32 [1], read at each run
    per_item: int = 1
    times: int = 1
    matmul: tuple[PackedMatrix, np.ndarray] | None = None  # its weights and rows, for profiles

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.arguments.values() if isinstance(value, Buffer)]

    def regions(self) -> Iterator[tuple[Hashable, Access]]:
        """Each piece of memory that the call uses, and what the kernel does with it.

        An array is known by its first address. Two calls that share memory must therefore name it
        by arrays that start at the same place.
        """
        for name, access in compiler.parameters(self.kernel).items():
            if (x := self.arguments[name]) is not None and access:
                yield x.ctypes.data if isinstance(x, np.ndarray) else x, access


# If set, it is called with each stage that runs, and the seconds that it took.
observer: ContextVar[Callable[[list[Launch], float], None] | None] = ContextVar(
    "observer", default=None
)


class Plan:
    def __init__(self, launches: list[Launch], threads: int | None) -> None:
        self._stages = _into_stages(launches)  # which also keeps their arrays alive
        self._threads = threads
        self._offsets, size = _lay_out(self._stages)
        self._memory = machine.allocate(size)
        self._late: dict[LateAddress, list[int]] = defaultdict(list)
        self._scratch_size = max(launch.kernel.scratch_size for launch in launches)

        functions = compiler.load(launch.kernel for launch in launches)
        self._words = np.zeros(sum(len(launch.arguments) for launch in launches), np.int64)
        calls, used = [], 0
        for launch in (launch for stage in self._stages for launch in stage):
            arguments = self._words.ctypes.data + 8 * used
            for name in compiler.parameters(launch.kernel):
                self._words[used] = self._resolve(launch.arguments[name], used)
                used += 1
            function, count = functions[launch.kernel], launch.count.ctypes.data
            calls.append(KernelCall(function, arguments, count, launch.per_item, launch.times))
        self._calls = np.array(calls, np.int64)
        self._starts = np.cumsum([0, *map(len, self._stages)], dtype=np.int32)
        self._ticks = np.zeros(len(self._stages), np.int64)
        tables = [self._calls.ctypes.data, self._starts.ctypes.data]
        self._replay = np.array([*tables, 0, 0, 0, 0, 1], np.int64)  # the arguments of `Replay`
        self._replay_address = self._replay.ctypes.data
        shared_pool()  # so that the first run has nothing left to compile

    def view(self, buffer: Buffer) -> np.ndarray:
        return self._memory[self._offsets[buffer] :][: buffer.size]

    def bind(self, late: LateAddress, array: np.ndarray) -> None:
        """The caller must keep `array` alive."""
        self._words[self._late[late]] = array.ctypes.data

    def run(self, parts: int, weight: float = 1, slices: int = 1) -> None:
        """Between `parts`, the step can be abandoned and other models can use the threads.

        With several `slices`, each stage is cut into so many parts instead.
        """
        pool, stages = shared_pool(), len(self._stages)
        self._replay[3] = threads = min(self._threads or pool.default_threads, pool.size)
        parts = stages if slices > 1 else min(parts, stages)
        observe, started = observer.get(), time.perf_counter()
        self._replay[4], self._replay[6] = 0, slices
        if observe:
            self._replay[4], self._ticks[:] = self._ticks.ctypes.data, 0
        for first, stop in pairwise(stages * part // parts for part in range(parts + 1)):
            for slice in range(slices):
                if first or slice:
                    heed_stop()
                self._replay[2], self._replay[5] = stop, slice
                pool.replay(self._replay_address, first, threads, self._scratch_size, weight)
        if observe:
            tick = (time.perf_counter() - started) / max(1, self._ticks.sum())
            for stage, ticks in zip(self._stages, self._ticks.tolist(), strict=True):
                observe(stage, ticks * tick)

    def _resolve(self, argument: Argument, word: int) -> int:
        match argument:
            case Buffer():
                return self._memory.ctypes.data + self._offsets[argument]
            case np.ndarray():
                return argument.ctypes.data
            case LateAddress():
                self._late[argument].append(word)
                return 0
        return argument or 0


def _into_stages(launches: list[Launch]) -> list[list[Launch]]:
    """Put each call in the earliest stage that keeps the order of reads and writes.

    A call follows the last one to write any memory that it uses, and all that read what it writes.
    """
    stages: list[list[Launch]] = []
    last_write: dict[Hashable, int] = {}
    last_use: dict[Hashable, int] = {}
    for launch in launches:
        uses = [(region, access is not Access.READ) for region, access in launch.regions()]
        waits = [(last_use if writes else last_write).get(region, -1) for region, writes in uses]
        stage = 1 + max(waits, default=-1)
        while stage < len(stages) and len(stages[stage]) == STAGE_CALLS:
            stage += 1
        if stage == len(stages):
            stages.append([])
        stages[stage].append(launch)
        for region, writes in uses:
            last_use[region] = max(stage, last_use.get(region, -1))
            if writes:
                last_write[region] = stage
    return stages


def _lay_out(stages: list[list[Launch]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of them all."""
    uses = [dict.fromkeys(b for launch in stage for b in launch.buffers) for stage in stages]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for index, used in enumerate(uses):
        for buffer in (buffer for buffer in used if buffer not in offsets):
            if not free[buffer.size]:
                free[buffer.size].append(end)
                end += ceil_div(buffer.size, CACHE_LINE) * CACHE_LINE
            offsets[buffer] = free[buffer.size].pop()
        for buffer in used:
            if last_use[buffer] == index and not buffer.kept:
                free[buffer.size].append(offsets[buffer])
    return offsets, end + 4 * WIDEST_INPUT  # a row may be read past its end
