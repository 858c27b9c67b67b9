"""Stopping work at safe points, on Ctrl-C or when nobody wants its result any more."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

# The longest that the main thread sleeps at a time. Python runs signal handlers only there, and a
# signal that another thread takes, or that comes just before the sleep, does not wake it.
WAKE_SECONDS = 0.1

is_stopping: ContextVar[Callable[[], bool]] = ContextVar("is_stopping", default=lambda: False)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_deferring_process: int | None = None  # a child that is forked during the block defers nothing
_received: dict[int, Callable[[], object]] = {}  # by signal, the call that its handler is owed


class Stopped(BaseException):
    """Like `KeyboardInterrupt`, it is no fault of the request under way."""


def heed_stop() -> None:
    """Call this wherever long work can safely be abandoned. A deferred signal is handled here."""
    if is_stopping.get()():
        raise Stopped
    if _received and _is_deferring() and threading.current_thread() is threading.main_thread():
        _received.popitem()[1]()


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until `heed_stop` or the end of the outermost such block."""
    global _deferring_process
    if _is_deferring() or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: own for number in _SIGNALS if callable(own := signal.getsignal(number))}
    _received.clear()  # these were the parent's, before a fork
    try:
        _deferring_process = os.getpid()
        for number, handler in handlers.items():
            signal.signal(number, partial(_defer, handler))
        yield
    finally:
        _deferring_process = None
        for number, handler in handlers.items():
            # A handler that `heed_stop` ran may have installed another, which must stay.
            if getattr(signal.getsignal(number), "func", None) is _defer:
                signal.signal(number, handler)
        with ExitStack() as afterwards:  # it runs every callback, even if one raises
            while _received:
                afterwards.callback(_received.popitem()[1])


def _is_deferring() -> bool:
    return _deferring_process == os.getpid()


def _defer(handler: Any, number: int, frame: object) -> None:
    if _is_deferring():
        _received[number] = partial(handler, number, frame)
    else:
        handler(number, frame)
