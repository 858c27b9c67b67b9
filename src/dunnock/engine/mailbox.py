"""Results on their way from the engine's thread to one reader, who may block or await."""

from collections import deque
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from dunnock.engine.results import Delta, End

if TYPE_CHECKING:
    import asyncio


class _Waker:
    """Wakes all of an event loop's readers with one call, since a step has a delta for each."""

    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        self._loop = loop
        self._readers: deque[asyncio.Event] = deque()
        self._is_due = False

    def wake(self, reader: "asyncio.Event") -> None:
        """Any thread may call this. It raises once the loop has closed."""
        self._readers.append(reader)
        if not self._is_due or self._loop.is_closed():
            self._is_due = True
            self._loop.call_soon_threadsafe(self._set_events)

    def _set_events(self) -> None:
        self._is_due = False  # cleared first, so that a reader added from now on calls again
        while self._readers:
            self._readers.popleft().set()


_wakers: "WeakValueDictionary[asyncio.AbstractEventLoop, _Waker]" = WeakValueDictionary()


class Mailbox:
    def __init__(self) -> None:
        self._results: SimpleQueue[Delta | End | None] = SimpleQueue()
        self._waker: _Waker | None = None  # from the reader's first await on
        self._arrived: asyncio.Event  # likewise

    def put(self, result: Delta | End | None) -> None:
        """Never blocks. None only wakes the reader."""
        self._results.put(result)
        if self._waker is not None:
            self._waker.wake(self._arrived)

    def take(self, seconds: float) -> Delta | End | None:
        try:
            return self._results.get(seconds > 0, seconds)
        except Empty:
            return None

    async def wait(self) -> None:
        """Until there is something to take."""
        if self._waker is None:
            import asyncio  # it is slow to import, and blocking readers do without it

            loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
            self._waker = _wakers.setdefault(loop, _Waker(loop))
        while self._results.empty():
            self._arrived.clear()
            await self._arrived.wait()
