"""The text that `run` takes from files, and text on standard input that it was not asked for."""

import io
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dunnock.cli.console import utf8_stdin
from dunnock.errors import InvalidRequest

MAX_CHARACTERS = 4_000_000  # in all the files of one prompt; about a million tokens

_CONVERT = "save it as UTF-8 text first, or for a picture, use --image"


def read_files(names: Sequence[str], *, labelled: bool) -> str:
    """The files' texts with a blank line between them. `-` is standard input."""
    texts, room = [], MAX_CHARACTERS
    for name in names:
        shown = "standard input" if name == "-" else f"{name:.200}"
        try:
            with _opened(name) as file:
                text = file.read(room + 1)
        except UnicodeDecodeError:
            raise InvalidRequest(f"{shown} is not UTF-8 text; {_CONVERT}") from None
        except OSError as error:
            raise InvalidRequest(f"--file cannot read {shown}: {error.strerror}") from None
        if "\0" in text:
            raise InvalidRequest(f"{shown} is binary; {_CONVERT}")
        if (room := room - len(text)) < 0:
            why = f"--file takes {MAX_CHARACTERS:,} characters in all, and {shown} goes past that"
            raise InvalidRequest(f"{why}; give a part of it")
        text = text.removesuffix("\n")
        texts.append(f"{shown}:\n{text}" if labelled else text)
    return "\n\n".join(texts)


@contextmanager
def _opened(name: str) -> Iterator[TextIO]:
    if name == "-":
        yield utf8_stdin()
    else:
        with Path(name).open(encoding="utf-8-sig") as file:
            yield file


def is_text_waiting() -> bool:
    """Whether a pipe or a file on standard input has unread bytes. It neither reads nor waits."""
    try:
        descriptor = (sys.stdin or io.StringIO()).fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        return is_pipe and _pipe_has_bytes(descriptor)
    except OSError:  # it is closed, or on Windows, it is an empty pipe whose writer has left
        return False


def _pipe_has_bytes(descriptor: int) -> bool:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    import fcntl
    import termios

    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
