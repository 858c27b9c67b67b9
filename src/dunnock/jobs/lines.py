"""A file's numbered lines, and the rows that are made of them."""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple, TextIO

MAX_ROW_CHARACTERS = 1 << 22
DEFAULT_COLUMNS = ("text", "input", "sentence", "content")  # the first that a file has
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS} characters"
_ENDINGS = ("\n", "\r")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Row(NamedTuple):
    line: int  # where it starts, from 1
    text: str = ""
    error: str | None = None  # why it has no text


def read_lines(file: TextIO, kept: int = 0, most: int = MAX_ROW_CHARACTERS) -> Iterator[Row]:
    """Each line with its ending. Open `file` with `errors="surrogateescape"`.

    A line that is too long has an error, and only its first `kept` characters.
    """
    for number in count(1):
        line = file.readline(most + 1)
        if not line:
            return
        if len(line) > most and not line.endswith(_ENDINGS):
            start = line[:kept]
            while line and not line.endswith(_ENDINGS):
                line = file.readline(MAX_ROW_CHARACTERS)
            yield Row(number, start, f"the row is over the limit of {most} characters")
        else:
            yield Row(number, line)


def decoded(row: Row) -> Row:
    """`row`, or its error if its text has bytes that the file's encoding does not explain."""
    if _UNDECODED.search(row.text):
        why = "the row has a NUL or an invalid byte; if the file is not UTF-8, give its --encoding"
        return Row(row.line, error=why)
    return row


def folded(name: str) -> str:
    """A column's name, however it was typed."""
    return " ".join(name.replace("_", " ").replace("-", " ").casefold().split())
