"""How Ctrl-C gets from the main thread to work that runs on another."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The longest that the main thread sleeps at a time. Python runs signal handlers only there, and a
# signal that another thread takes, or that comes just before the sleep, does not wake it.
WAKE_SECONDS = 0.1

is_stopping: ContextVar[Callable[[], bool]] = ContextVar("is_stopping", default=lambda: False)


class Stopped(BaseException):
    """Like `KeyboardInterrupt`, it is no fault of the request under way."""


def heed_stop() -> None:
    """A backend calls this wherever a long step can be abandoned."""
    if is_stopping.get()():
        raise Stopped


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block ends, for code that is not safe to interrupt."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {number: each for number, each in handlers.items() if is_main and callable(each)}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
