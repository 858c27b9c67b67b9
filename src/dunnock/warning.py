"""Warnings about the parts of a request that dunnock answers without honouring."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dunnock.errors import InvalidRequest

MAX_WARNINGS = 16  # for one request
_MAX_LENGTH = 300
_MAX_LOGGED = 1024  # kinds, since a client can invent any number of them

_logged: set[str] = set()
# Whether the request under way is strict, and its warnings by kind.
_current: ContextVar[tuple[bool, dict[str, str]] | None] = ContextVar("warnings", default=None)


def warn(message: str, param: str | None, kind: str = "") -> None:
    """Log `message` unless its `kind` has been logged. By default, each message is its own kind."""
    message = re.sub("[^ -~]", lambda found: ascii(found[0])[1:-1], message[:_MAX_LENGTH])
    kind = kind[:_MAX_LENGTH] or message
    is_strict, messages = _current.get() or (False, {})
    if is_strict:
        raise InvalidRequest(f"{message} (refused because of --strict)", param=param)
    if len(messages) < MAX_WARNINGS:
        messages.setdefault(kind, message)
    if kind not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(kind)
        logging.getLogger("dunnock").warning("%s", message)


def is_collecting_warnings() -> bool:
    return _current.get() is not None


@contextmanager
def collecting_warnings(*, is_strict: bool) -> Iterator[dict[str, str]]:
    """The block's warnings by kind, each in printable ASCII. If strict, the first one raises."""
    messages: dict[str, str] = {}
    token = _current.set((is_strict, messages))
    try:
        yield messages
    finally:
        _current.reset(token)
