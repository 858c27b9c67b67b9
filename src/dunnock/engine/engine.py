"""The thread that steps a batcher."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from dunnock.core.context import Context
from dunnock.engine.batcher import Batcher
from dunnock.engine.job import Job
from dunnock.errors import SchedulerError
from dunnock.stopping import Stopped, deferring_signals, is_stopping

_log = logging.getLogger(__name__)
_CLOSED = "the model has been closed"


class Engine:
    """Steps while there is work, and sleeps otherwise. Work comes in through a `ResultStream`.

    `cancel` and `stop` take no lock, so a finalizer may call them wherever the collector runs it.
    """

    def __init__(self, batcher: Batcher) -> None:
        self.failure: str | None = None  # why the thread died, if it did
        self._batcher: Batcher | None = batcher  # None once the engine is closed
        self._pid = os.getpid()
        self._is_stopping = False
        self._inbox: SimpleQueue[list[int] | None] = SimpleQueue()  # ids to cancel; None stops
        self._thread = threading.Thread(target=self._main, name="dunnock-engine", daemon=True)
        self._thread.start()
        _engines.add(self)

    @property
    def batcher(self) -> Batcher:
        self.check_process()
        if (batcher := self._batcher) is None:
            raise SchedulerError(_CLOSED)
        return batcher

    @property
    def context(self) -> Context:
        return self.batcher.context

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise SchedulerError("the engine's thread does not survive fork: load the model again")

    def enqueue(self, jobs: Sequence[Job], *, bounded: bool) -> None:
        with deferring_signals():  # a job that is only half queued would kill the thread
            self.batcher.enqueue(jobs, bounded=bounded)
            self._inbox.put([])

    def cancel(self, ids: Iterable[int]) -> None:
        if self.failure is None:  # a dead thread would never empty the inbox
            self._inbox.put(list(ids))

    def stop(self) -> None:
        """Have the thread cancel everything and end. It abandons a long step."""
        self._is_stopping = True
        self._inbox.put(None)

    def close(self) -> None:
        self.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _main(self) -> None:
        batcher = self.batcher
        is_stopping.set(lambda: self._is_stopping)
        try:
            with suppress(Stopped):
                while self._wait_for_work(batcher):
                    batcher.step()
        except BaseException as error:
            self.failure = f"the engine has stopped: {type(error).__name__}: {error}"
            _log.exception("the engine has stopped")
            batcher.close("error", self.failure)
        else:
            batcher.close("cancelled", _CLOSED)
            self._batcher = None  # the weights and the cache go, whoever still holds the engine

    def _wait_for_work(self, batcher: Batcher) -> bool:
        """Sleep until there is something to step. False if it is time to stop."""
        while batcher.is_idle or not self._inbox.empty():
            if (ids := self._inbox.get()) is None:
                return False
            if ids:
                batcher.cancel(ids)
        return True


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """A kernel must not be running while the interpreter frees its memory."""
    for engine in list(_engines):
        engine.close()
