"""Stopping work at safe points, on Ctrl-C or when nobody wants its result any more."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

# The longest that the main thread sleeps at a time. Python runs signal handlers only there, and a
# signal that another thread takes, or that comes just before the sleep, does not wake it.
WAKE_SECONDS = 0.1

is_stopping: ContextVar[Callable[[], bool]] = ContextVar("is_stopping", default=lambda: False)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_held: dict[int, Any] = {}  # each signal's own handler, while the main thread defers signals
_received: set[int] = set()


class Stopped(BaseException):
    """Like `KeyboardInterrupt`, it is no fault of the request under way."""


def heed_stop() -> None:
    """Call this wherever long work can safely be abandoned. A deferred signal is handled here."""
    if is_stopping.get()():
        raise Stopped
    if _received and threading.current_thread() is threading.main_thread():
        number = _received.pop()
        _held[number](number, None)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until `heed_stop` or the end of the outermost such block."""
    if _held or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                _held[number] = handler
                signal.signal(number, lambda number, frame: _received.add(number))
        yield
    finally:
        with ExitStack() as afterwards:  # it runs every callback, even if one raises
            while _held:
                afterwards.callback(_release, *_held.popitem())


def _release(number: int, handler: Any) -> None:
    signal.signal(number, handler)
    if number in _received:
        _received.remove(number)
        handler(number, None)
