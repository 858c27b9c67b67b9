"""Ending a long job on Ctrl-C or SIGTERM, with its files in order and no traceback."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_RETRY_SECONDS = 0.01


@contextmanager
def stoppable() -> Iterator[None]:
    """Either signal raises `KeyboardInterrupt` in the block. A second one kills the process.

    That exception can land on any line of any library, which may turn it into another one. So
    after a signal, whatever the block raises counts as the interruption.
    """
    received: list[int] = []
    usual_hook = sys.unraisablehook

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    def retry(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finalizer, so send the signal again."""
        if received and unraisable.exc_type is KeyboardInterrupt:
            signal.signal(received[0], interrupt)
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, received[:1]).start()
        elif not received:
            usual_hook(unraisable)

    try:
        with ExitStack() as undo:
            for number, default in _DEFAULTS.items():
                if signal.getsignal(number) == default:  # it differs where the signal is ignored
                    signal.signal(number, interrupt)
                    undo.callback(signal.signal, number, default)
            sys.unraisablehook = retry
            yield
    except BaseException:
        if not received:
            raise
    finally:
        if not received:
            sys.unraisablehook = usual_hook
    if received:
        signal.signal(received[0], signal.SIG_DFL)
        if received[0] == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)  # so that the parent sees the usual status
        raise KeyboardInterrupt
