"""The two loops that threads run: the caller's, which replays a plan, and the workers'.

They share an array of int64, the board. For each stage of the plan, the caller gives every thread
a contiguous range of items, so that each streams its own part of the weights. A thread that runs
out steals items from the others. The caller waits for the items to be done, never for a thread, so
a thread that is asleep only costs its share of the speed. A thread that is preempted in the middle
of an item would stop them all, so workers often yield their core between two claims.

The stage on the board changes only once all its items are done. Whoever has claimed an item can
therefore read it safely, and no other agreement is needed.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, NamedTuple

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    I32,
    I64,
    Address,
    In,
    Number,
    Out,
    Value,
    Variable,
    call,
    constant,
    intrinsic,
    loop,
    select,
    when,
    while_loop,
)
from dunnock.backends.cpu.kernels.math import maximum, minimum

STAGE_CALLS = 8  # the most kernel calls in one stage
# A claim costs up to a tenth of a short item. So it takes this many items, or near the end of a
# range, one in this many of those that are left.
_CLAIM = 8

# One spin of a waiting loop takes 15 to 40 ns.
_WORKER_SPINS = 30_000  # covers the Python between two steps
_CALLER_SPINS = 10_000


class KernelCall(NamedTuple, Generic[Number]):
    """A `Launch` as the threads read it. Stored as int64."""

    function: Number
    arguments: Number
    count_address: Number
    per_item: Number
    times: Number


class Board(IntEnum):
    """Places on the board, in int64. What different threads write is 128 bytes apart."""

    CALLS = 0  # the stage's first call
    THREADS = 1
    SCRATCH = 2
    SCRATCH_STRIDE = 3
    ENDS = 4  # for each call of the stage, where its items end
    DONE = 16
    WAIT = 32  # PyThread_acquire_lock_timed, which is portable and needs no GIL
    WAKE = 33  # PyThread_release_lock
    YIELD = 34  # `machine.yield_function`
    YIELD_TICKS = 35  # between two yields by one worker
    NAP = 36  # `machine.NAP_MICROSECONDS`
    THREAD_SLOTS = 48


class ThreadSlot(IntEnum):
    """Places in one thread's part of the board."""

    RANGE = 0  # the next item in the low half, and the end in the high half
    ASLEEP = 16
    LOCK = 17  # always held, so that releasing it wakes the thread
    SIZE = 32


@dataclass(frozen=True)
class Replay:
    """Run stages `item` up to `stop`, as thread 0."""

    isa: Isa

    def run(
        self,
        item: Value,
        board: Address,
        *,
        calls: In,
        stages: In,  # int32 [stages + 1]: where each starts in `calls`
        stop: Value,
        threads: Value,
        ticks: Out,  # int64 [stages]: each gains how long it took; may be null
        slice: Value,  # only this share of each stage's items is run,
        slices: Value,  # of so many
    ) -> None:
        for stage in loop(item, stop):
            with when(ticks.is_set):
                ticks.store(ticks.load(I64, stage) - _now(), stage)
            first, items = stages.load_int(stage), Variable(0)
            board.store(calls + first * (8 * len(KernelCall._fields)), Board.CALLS)
            for index in loop(0, stages.load_int(stage + 1) - first):
                at = calls + (first + index) * (8 * len(KernelCall._fields))
                count = at.load_address(2).load_int()
                per_item, times = at.load(I64, 3), at.load(I64, 4)
                items.value += (count + per_item - 1) // per_item * times
                board.store(items.value, index + Board.ENDS)
            skipped = items.value * slice // slices
            own = items.value * (slice + 1) // slices - skipped
            with when(own == 1):
                _run(board, skipped, constant(I64, 0))
            with when(own > 1):
                self._share(board, skipped, own, threads)
            with when(ticks.is_set):
                ticks.store(ticks.load(I64, stage) + _now(), stage)

    def _share(self, board: Address, first: Value, items: Value, threads: Value) -> None:
        done = board + 8 * Board.DONE
        target = done.acquire() + items
        board.store(threads, Board.THREADS)
        for thread in loop(0, threads):
            start, end = (first + items * each // threads for each in (thread, thread + 1))
            _slot(board, thread).release(end << 32 | start)
            asleep = _slot(board, thread) + 8 * ThreadSlot.ASLEEP
            with when(asleep.acquire() > 0), when(asleep.atomic("xchg", 0) > 0):
                call(board.load_address(Board.WAKE), None, _lock(board, thread))
        _claim_items(board, constant(I64, 0))
        spins = Variable(0)
        with while_loop(lambda: done.acquire() < target):
            self.isa.pause()
            spins.value += 1
            with when(spins.value > _CALLER_SPINS):  # a late worker may need this core
                nap = board.load(I64, Board.NAP)
                with when(nap > 0):
                    _wait(board, constant(I64, 0), nap)
                with when(nap == 0):
                    call(board.load_address(Board.YIELD), I32)


@dataclass(frozen=True)
class WorkerLoop:
    """Serve the board forever, as thread `item`."""

    isa: Isa

    def run(self, item: Value, board: Address) -> None:
        slot, spins, last_yield = _slot(board, item), Variable(_WORKER_SPINS), Variable(0)
        with while_loop(lambda: item > 0):
            self.isa.pause()
            spins.value += 1
            with when(_has_items(slot.acquire())):
                _claim_items(board, item, last_yield)
                spins.value = 0
            with when(spins.value > _WORKER_SPINS):
                # A stage that starts just now misses this thread, and the next one wakes it.
                (slot + 8 * ThreadSlot.ASLEEP).release(1)
                _wait(board, item, constant(I64, -1))
                spins.value = 0


@dataclass(frozen=True)
class ReadClock:
    """Store the cycle counter at `scratch`. It runs at gigahertz on x86, and 24 MHz on a Mac."""

    isa: Isa

    def run(self, item: Value, scratch: Address) -> None:
        scratch.store(_now())


def _now() -> Value:
    return intrinsic("readcyclecounter", I64)


def _slot(board: Address, thread: Value) -> Address:
    return board + 8 * (thread * ThreadSlot.SIZE + Board.THREAD_SLOTS)


def _lock(board: Address, thread: Value) -> Address:
    return _slot(board, thread).load_address(ThreadSlot.LOCK)


def _has_items(range: Value) -> Value:
    return range & 0xFFFFFFFF < range >> 32


def _wait(board: Address, thread: Value, microseconds: Value) -> None:
    lock = _lock(board, thread)
    call(board.load_address(Board.WAIT), I32, lock, microseconds, constant(I32, 0))


def _claim_items(board: Address, thread: Value, last_yield: Variable | None = None) -> None:
    """Run items until none is left. Only a worker yields, and so has a `last_yield`."""
    threads, done = (board + 8 * Board.THREADS).acquire(), board + 8 * Board.DONE
    for offset in loop(0, threads):
        slot, finished = _slot(board, (thread + offset) % threads), Variable(0)
        with while_loop(lambda slot=slot: _has_items(slot.acquire())):  # type: ignore[misc]
            seen = slot.acquire()
            left = (seen >> 32) - (seen & 0xFFFFFFFF)
            size = maximum(minimum(left, _CLAIM * _CLAIM), _CLAIM) // _CLAIM
            claim = slot.atomic("add", size)
            first = claim & 0xFFFFFFFF
            for item in loop(first, minimum(first + size, claim >> 32)):
                _run(board, item, thread)
                finished.value += 1
            if last_yield is not None:
                # The division is unsigned, so a clock that went back counts as late too.
                with when((_now() - last_yield.value) // board.load(I64, Board.YIELD_TICKS) > 0):
                    done.atomic("add", finished.value)
                    call(board.load_address(Board.YIELD), I32)
                    finished.value, last_yield.value = 0, _now()
        with when(finished.value > 0):
            done.atomic("add", finished.value)


def _run(board: Address, item: Value, thread: Value) -> None:
    index = Variable(0)
    with while_loop(lambda: board.load(I64, index.value + Board.ENDS) <= item):
        index.value += 1
    start = select(index.value > 0, board.load(I64, index.value + (Board.ENDS - 1)), 0)
    at = board.load_address(Board.CALLS) + index.value * (8 * len(KernelCall._fields))
    scratch = board.load_address(Board.SCRATCH) + thread * board.load(I64, Board.SCRATCH_STRIDE)
    call(at.load_address(0), None, at.load_address(1), item - start, scratch)
