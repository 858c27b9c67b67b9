"""The threads that quantize. NumPy and the kernels let go of the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

from dunnock.stopping import WAKE_SECONDS

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """Without a pool, or when a worker itself asks, the work runs on the caller's thread."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, count: int = 1) -> None:
        self._pool, self._count, self._owner = pool, count, threading.current_thread()

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """The results in order. Only a few are made before the caller takes them."""
        if self._pool is None or threading.current_thread() is not self._owner:
            yield from map(work, items)
            return
        pending = deque[Future[Result]]()
        for item in items:
            pending.append(self._pool.submit(work, item))
            if len(pending) > 2 * self._count:
                yield _awaited(pending.popleft())
        while pending:
            yield _awaited(pending.popleft())

    def run(self, work: Callable[[Item], object], items: Iterable[Item]) -> None:
        deque(self.map(work, items), maxlen=0)


@contextmanager
def working(threads: int) -> Iterator[Workers]:
    """BLAS gets one thread meanwhile, so its own do not compete, and sums keep one order."""
    pool = ThreadPoolExecutor(threads, "dunnock-quantize")
    with threadpool_limits(1, "blas"):
        try:
            yield Workers(pool if threads > 1 else None, threads)
        finally:
            pool.shutdown(cancel_futures=True)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _awaited(future: Future[Result]) -> Result:
    while not wait([future], WAKE_SECONDS).done:
        pass
    return future.result()
