"""The texts in a file of plain lines, CSV or JSON Lines."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from dunnock.checks import one_of, shown
from dunnock.errors import InvalidRequest
from dunnock.jobs.lines import DEFAULT_COLUMNS, Row, decoded, folded, read_lines
from dunnock.jobs.tables import read_column

FORMATS = ("text", "csv", "tsv", "jsonl")
_SUFFIXES = {
    **dict.fromkeys(("", ".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
}


def format_of(path: Path, formats: Sequence[str] = FORMATS) -> str:
    if _SUFFIXES.get(path.suffix.lower()) not in formats:
        raise InvalidRequest(f"give the --format of {path}: one of {', '.join(formats)}")
    return _SUFFIXES[path.suffix.lower()]


def open_text(path: Path | int, encoding: str | None = None, newline: str | None = None) -> TextIO:
    """Bad bytes spoil only their own row. By default, every line ending reads as LF."""
    encoding = "utf-8-sig" if folded(encoding or "utf8") in ("utf8", "utf 8") else encoding
    try:
        return open(path, encoding=encoding, errors="surrogateescape", newline=newline)  # noqa: PTH123
    except LookupError:
        raise InvalidRequest(f"there is no text encoding {shown(encoding)}") from None


def separator_of(kind: str, given: str | None) -> str | None:
    """The character that the flags ask for, or None if the header is to decide."""
    separator = {"tab": "\t", "\\t": "\t"}.get(given or "", given)
    if kind == "tsv" and separator in (None, "\t"):
        return "\t"
    if separator is not None and (kind != "csv" or len(separator) != 1 or separator in '"\r\n'):
        raise InvalidRequest("--separator is for CSV, and is one character or `tab`")
    return separator


def read_texts(
    file: TextIO, kind: str, *, column: str | None = None, separator: str | None = None
) -> Iterator[Row]:
    """A row for each text, good or bad. An error that concerns the whole file is raised at once."""
    one_of("format", kind, FORMATS, InvalidRequest)
    separator, lines = separator_of(kind, separator), read_lines(file)
    if kind in ("csv", "tsv"):
        return _noting_blanks(read_column(lines, column, separator))
    if kind == "jsonl":
        return _noting_blanks(_from_json(line, column) for line in json_lines(lines))
    if column is not None:
        raise InvalidRequest("--column is for CSV and JSON Lines, not for plain text")
    return _noting_blanks(decoded(Row(at, text.removesuffix("\n"), why)) for at, text, why in lines)


def json_lines(lines: Iterator[Row]) -> Iterator[Row]:
    """The lines that are not blank, stripped of spaces and byte-order marks."""
    for line in lines:
        # Files that were joined end to end have a byte-order mark at each seam.
        text = line.text.lstrip("\ufeff").strip()
        if text or line.error:
            yield line._replace(text=text)


def json_value(line: Row, **options: Any) -> tuple[Any, str | None]:
    """A line's value, or why it has none. `options` are those of `json.loads`."""
    if why := line.error or decoded(line).error:
        return None, why
    try:
        return json.loads(line.text, **options), None
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or large"
        return None, f"the row is not valid JSON: {cause}"


def _noting_blanks(rows: Iterator[Row]) -> Iterator[Row]:
    """An empty text is valid, but may be a stray line or a row of totals that nobody meant."""
    blanks = first = 0
    for row in rows:
        if not (row.error or row.text.strip()):
            blanks, first = blanks + 1, first or row.line
        yield row
    if blanks:
        why = "empty texts count as rows: there are %d, the first on line %d"
        logging.getLogger(__name__).warning(why, blanks, first)


def _from_json(line: Row, column: str | None) -> Row:
    value, error = json_value(line, object_pairs_hook=tuple)
    if error:
        return Row(line.line, error=error)
    if isinstance(value, tuple):
        names = DEFAULT_COLUMNS if column is None else (column,)
        each = ([text for key, text in value if folded(key) == folded(name)] for name in names)
        found = next(filter(None, each), [])
        if len(found) != 1:
            keys = [key for key, _ in value]
            why = f"the row needs one key {shown(names[0])}, but has {shown(keys)}; see --column"
            return Row(line.line, error=why)
        [value] = found
    if not isinstance(value, str):
        return Row(line.line, error=f"the text must be a string, not {shown(value)}")
    return Row(line.line, value)
