"""The `dunnock` command: its standard streams, errors and exit codes."""

import errno
import io
import logging
import os
import sys
import warnings
from typing import NoReturn

from dunnock.cli.console import BROKEN_PIPE, INTERRUPTED, notice
from dunnock.errors import DunnockError


def main() -> None:
    """Run a command, and turn a user's mistake into one message and a non-zero exit."""
    if sys.stdout is None:
        _fail("standard output is closed")
    # Windows gives a pipe or a file a code page that lacks most scripts.
    is_legacy = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(
            stream, io.TextIOWrapper
        ):  # a model may write characters that the locale lacks
            stream.reconfigure(encoding="utf-8" if is_legacy else None, errors=errors)
    notices = logging.StreamHandler()
    notices.setFormatter(logging.Formatter("dunnock: %(message)s"))
    logging.getLogger("dunnock").addHandler(notices)
    try:
        try:
            from dunnock.cli.app import app  # here, so that an early Ctrl-C is caught too

            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *place: notice(str(message))
                app(prog_name="dunnock")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except OSError as error:
        # Windows reports a closed pipe as an invalid argument.
        closed = errno.EINVAL if sys.platform == "win32" else errno.EPIPE
        if error.errno not in (errno.EPIPE, closed) or error.filename:
            _fail(str(error))
        # Python flushes standard output again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(BROKEN_PIPE)
    except DunnockError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory")


def _fail(message: str) -> NoReturn:
    print(f"dunnock: error: {message}", file=sys.stderr)
    sys.exit(1)
