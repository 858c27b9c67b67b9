"""The threads that every model in the process shares."""

import ctypes
import os
import threading
import time
from functools import cache

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit import compiler
from dunnock.backends.cpu.jit.isa import Isa, supported
from dunnock.backends.cpu.kernels.dispatch import Board, ReadClock, Replay, ThreadSlot, WorkerLoop
from dunnock.backends.cpu.sharing import FairLock
from dunnock.checks import ceil_div
from dunnock.stopping import deferring_signals

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_YIELD_SECONDS = 1e-4


class ThreadPool:
    """Runs one plan at a time, on the calling thread and on workers that sleep when idle."""

    def __init__(self, isa: Isa, size: int) -> None:
        self.size, self.default_threads = size, min(size, machine.default_threads())
        replay, work, clock = compiler.load([Replay(isa), WorkerLoop(isa), ReadClock(isa)]).values()
        self._replay, self._work = compiler.Native(replay), compiler.Native(work)
        self._board = machine.allocate(8 * (Board.THREAD_SLOTS + size * ThreadSlot.SIZE)).view(
            np.int64
        )
        self._address = self._board.ctypes.data
        self._scratch, self._scratch_size = machine.allocate(0), 0
        self._started = 1
        self._lock = FairLock()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers read the board until exit

        self._board[Board.WAIT] = _address_of("PyThread_acquire_lock_timed")
        self._board[Board.WAKE] = _address_of("PyThread_release_lock")
        self._board[Board.YIELD] = machine.yield_function()
        self._board[Board.YIELD_TICKS] = max(1, int(_YIELD_SECONDS * tick_rate(clock)))
        self._board[Board.NAP] = machine.NAP_MICROSECONDS
        for slot in self._board[Board.THREAD_SLOTS :].reshape(size, ThreadSlot.SIZE):
            slot[ThreadSlot.LOCK] = lock = _new_lock()
            _take_lock(lock, 1)

    def replay(
        self, arguments: int, first_stage: int, threads: int, scratch_size: int, weight: float
    ) -> None:
        """Run the `Replay` kernel, whose arguments are at this address."""

        def run() -> None:
            self._prepare(threads, scratch_size)
            self._replay(arguments, first_stage, self._address)

        self._lock.run(run, weight)

    def _prepare(self, threads: int, scratch_size: int) -> None:
        if scratch_size > self._scratch_size:
            stride = ceil_div(scratch_size, 4096) * 4096
            with deferring_signals():
                self._scratch = machine.allocate(stride * self.size)
                self._board[Board.SCRATCH] = self._scratch.ctypes.data
                self._board[Board.SCRATCH_STRIDE] = self._scratch_size = stride
        while self._started < threads:
            arguments = (None, self._started, self._address)
            self._started += 1
            threading.Thread(target=self._work, args=arguments, name="dunnock", daemon=True).start()


def tick_rate(read_clock: int) -> float:
    """Ticks a second, from the address of `ReadClock`. A preempted try comes out low."""
    read, ticks, rates = compiler.Native(read_clock), np.zeros(2, np.int64), []
    for _ in range(3):
        started = time.perf_counter()
        read(None, 0, ticks.ctypes.data)
        while time.perf_counter() - started < 2 * _YIELD_SECONDS:
            pass
        read(None, 0, ticks.ctypes.data + 8)
        rates.append(int(ticks[1] - ticks[0]) / (time.perf_counter() - started))
    return max(rates)


def _address_of(function: str) -> int:
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value or 0


# Each process has its own lock, since another thread may hold the parent's at a fork.
_creating: dict[int, threading.Lock] = {}


def shared_pool() -> ThreadPool:
    process = os.getpid()
    with _creating.setdefault(process, threading.Lock()):
        return _pool_of(process)


@cache
def _pool_of(process: int) -> ThreadPool:
    """Threads do not survive a fork, so a child process makes its own pool."""
    return ThreadPool(supported()[0], machine.usable_cores())
