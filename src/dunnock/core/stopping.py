"""How Ctrl-C gets from the main thread to work that runs on another."""

from collections.abc import Callable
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
