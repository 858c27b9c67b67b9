"""Sharing the thread pool between models by time, however long each one's steps are."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

# A stream leaves the pool for a moment after each step, to sample. It keeps its claim for this
# long, or another model would start a long step in every such gap.
_GAP_SECONDS = 0.01
_LEAD_SECONDS = 0.02  # a thread waits only once it has had this much more time than another


@dataclass(eq=False, slots=True)
class _Account:
    seconds: float = 0.0  # of the pool's time
    left_at: float = 0.0  # infinite while its thread waits or runs


class FairLock:
    """Start-time fair queueing. Each model's engine is one thread, so threads have the accounts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._local = threading.local()
        self._active: set[_Account] = set()
        self._last: _Account | None = None
        self._least_seconds = 0.0  # among active accounts; an idle thread saves up no credit

    def run(self, work: Callable[[], None], weight: float = 1) -> None:
        """Threads that compete get the pool's time in proportion to their `weight`."""
        own: _Account = self._local.__dict__.setdefault("account", _Account())
        left_at, own.left_at = own.left_at, math.inf
        own.seconds = max(own.seconds, self._least_seconds)
        try:
            while (lead := self._try(own, left_at, work, weight)) > 0:
                time.sleep(min(lead, _GAP_SECONDS))
        finally:
            own.left_at = time.perf_counter()

    def _try(self, own: _Account, left_at: float, work: Callable[[], None], weight: float) -> float:
        """Do the work, or else return the time by which this thread is too far ahead."""
        self._active.add(own)
        with self._lock:
            started = time.perf_counter()
            for account in list(self._active):
                if started - account.left_at > _GAP_SECONDS:
                    self._active.discard(account)
            self._least_seconds = min(each.seconds for each in (own, *self._active.copy()))
            if (lead := own.seconds - self._least_seconds - _LEAD_SECONDS) > 0:
                return lead
            work()
            gap = min(started - left_at, _GAP_SECONDS) if self._last is own else 0
            own.seconds += (time.perf_counter() - started + gap) / weight
            self._last = own
        return 0
