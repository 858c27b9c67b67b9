"""What Ctrl-C is to the main thread, for a thread that signals do not reach."""

from collections.abc import Callable
from contextvars import ContextVar

is_stopping: ContextVar[Callable[[], bool]] = ContextVar("is_stopping", default=lambda: False)


class Stopped(BaseException):
    """Like `KeyboardInterrupt`, it is no fault of the request under way."""


def heed_stop() -> None:
    """A backend calls this wherever a long step can be abandoned."""
    if is_stopping.get()():
        raise Stopped
