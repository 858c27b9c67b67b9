"""The threads that parse, tokenize and compile for requests, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from dunnock import machine
from dunnock.errors import SchedulerError
from dunnock.server.errors import SHUTTING_DOWN
from dunnock.stopping import Stopped, is_stopping

T = TypeVar("T")

SMALL_BODY_BYTES = 64 * 1024
_SMALL_BODY_THREADS = 4
_THREAD_NAME = "dunnock-worker"


class Workers:
    """Requests of like cost share a pool, so that cheap work never queues behind costly work.

    Tokenizing takes many times a text's size in memory, and cannot be interrupted. So large bodies
    take turns on one thread for each factor of four in size: up to 256 KiB, up to 1 MiB, and so on.
    Requests that compile a grammar have pools of their own, as their size does not show their cost.
    """

    def __init__(self) -> None:
        self._pools: dict[object, ThreadPoolExecutor] = {}
        self._awaited: set[asyncio.Future[Any]] = set()
        self._is_closed = False

    async def run(self, work: Callable[[], T], body_size: int, has_grammar: bool = False) -> T:
        """Cancelling this drops `work` if it is queued, or stops it at its next `heed_stop`."""
        size_class = (((body_size - 1) // SMALL_BODY_BYTES).bit_length() + 1) // 2
        threads = 1 if size_class else _SMALL_BODY_THREADS
        return await self._run(work, (size_class, has_grammar), threads, size_class > 1)

    async def run_apart(self, work: Callable[[], T], kind: str) -> T:
        """Like `run`, for work on models' files. Each kind of it has one thread."""
        return await self._run(work, kind, 1, False)

    async def _run(self, work: Callable[[], T], key: object, threads: int, is_large: bool) -> T:
        if self._is_closed:
            raise SchedulerError(SHUTTING_DOWN)
        if key not in self._pools:
            self._pools[key] = ThreadPoolExecutor(threads, _THREAD_NAME)
        # A pool keeps a cancelled call until its turn. Emptying this list frees the body at once.
        wanted = [work]
        future = asyncio.get_running_loop().run_in_executor(
            self._pools[key], copy_context().run, _run_wanted, wanted, is_large
        )
        self._awaited.add(future)
        try:
            return await future
        except asyncio.CancelledError:
            if self._is_closed:
                raise SchedulerError(SHUTTING_DOWN) from None
            raise
        finally:
            wanted.clear()
            self._awaited.remove(future)

    def close(self) -> None:
        """Fail the requests that wait for work. A thread ends once its work has stopped."""
        self._is_closed = True
        for future in self._awaited:
            future.cancel()
        for pool in self._pools.values():
            pool.shutdown(wait=False)


def is_any_worker_running() -> bool:
    return any(thread.name.startswith(_THREAD_NAME) for thread in threading.enumerate())


def _run_wanted(wanted: list[Callable[[], T]], is_large: bool) -> T:
    is_stopping.set(lambda: not wanted)
    for work in wanted:
        try:
            return work()
        finally:
            if is_large:
                machine.release_freed_memory()
    raise Stopped
