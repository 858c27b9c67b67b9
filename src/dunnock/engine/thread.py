"""The thread that steps a scheduler."""

import logging
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from dunnock.engine.hosted import HostedScheduler
from dunnock.engine.job import Job
from dunnock.errors import RequestNotFound, SchedulerError
from dunnock.stopping import Stopped, is_stopping

_log = logging.getLogger(__name__)
_CLOSED = "the model has been closed"


class Engine:
    """Steps while there is work, and sleeps otherwise. Jobs report through their listeners.

    `cancel` and `stop` take no lock, so a finalizer may call them wherever the collector runs it.
    """

    def __init__(self, scheduler: HostedScheduler) -> None:
        self._scheduler: HostedScheduler | None = scheduler  # None once the thread has let go
        self._pid = os.getpid()
        self.failure: str | None = None  # why the thread died, if it did
        self._is_stopping = False
        self._inbox: SimpleQueue[list[int] | None] = SimpleQueue()  # ids to cancel; None stops
        self._thread = threading.Thread(target=self._main, name="dunnock-engine", daemon=True)
        self._thread.start()

    def live_scheduler(self) -> HostedScheduler:
        scheduler = self._scheduler
        if scheduler is None:
            raise SchedulerError(_CLOSED)
        if os.getpid() != self._pid:
            raise SchedulerError("the engine's thread does not survive fork: load the model again")
        return scheduler

    def submit(self, jobs: Sequence[Job], *, bounded: bool) -> None:
        self.live_scheduler().enqueue(jobs, bounded=bounded)
        self._inbox.put([])

    def cancel(self, request_ids: Iterable[int]) -> None:
        if self.failure is None:  # or nobody would ever empty the inbox
            self._inbox.put(list(request_ids))

    def stop(self) -> None:
        """Cancel everything and end the thread. A long step is abandoned."""
        self._is_stopping = True
        self._inbox.put(None)

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _main(self) -> None:
        scheduler = self.live_scheduler()
        is_stopping.set(lambda: self._is_stopping)
        try:
            with suppress(Stopped):
                while self._read_inbox(scheduler):
                    scheduler.step()
                    scheduler.drain_completed()
        except BaseException as error:
            self.failure = f"the engine has stopped: {type(error).__name__}: {error}"
            _log.exception("the engine has stopped")
            scheduler.close("error", self.failure)
        else:
            scheduler.close("cancelled", _CLOSED)
            self._scheduler = None  # the weights and the cache go, whoever still holds the engine

    def _read_inbox(self, scheduler: HostedScheduler) -> bool:
        """Sleep until there is something to step. False if it is time to stop."""
        while scheduler.is_idle or not self._inbox.empty():
            request_ids = self._inbox.get()
            if request_ids is None:
                return False
            for request_id in request_ids:
                with suppress(RequestNotFound):  # it finished first
                    scheduler.cancel(request_id)
            scheduler.drain_completed()
        return True
