"""One column of a CSV file, as spreadsheets and people write them."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.jobs.lines import DEFAULT_COLUMNS, MAX_ROW_CHARACTERS, TOO_LONG, Row, decoded, folded

MAX_HEADER_LINE = 50
MAX_ROW_LINES = 10_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a file of one column, a comma is part of the text


class _Header(NamedTuple):
    line: int
    cells: list[str]
    column: int
    separator: str
    is_spaced: bool = False  # a space follows each separator, and is no part of a cell


def read_table(lines: Iterator[Row], column: str | None, separator: str | None) -> Iterator[Row]:
    """The header is the first line that names the column. It is found before this returns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(lines, MAX_HEADER_LINE))
    if not any(line.error or line.text.strip() for line in top):
        return iter(())
    header = _find_header(top, column, separator)
    if any(line.text.strip(f"{_SEPARATORS} \r\n") for line in top[: header.line - 1]):
        logging.getLogger(__name__).warning(
            "the header is line %d; rows start below it", header.line
        )
    return _rows(chain(top[header.line :], lines), header)


def _find_header(top: list[Row], column: str | None, separators: str | None) -> _Header:
    splits = [
        _Header(line.line, _cells(line.text, separator), 0, separator)
        for line in top
        for separator in separators or _SEPARATORS
    ]
    for name in DEFAULT_COLUMNS if column is None else (column,):
        found = [split for split in splits if folded(name) in map(folded, split.cells)]
        if found:
            header = min(found, key=lambda split: (split.line, -len(split.cells)))
            names = [*map(folded, header.cells)]
            if names.count(folded(name)) > 1:
                raise InvalidRequest(f"line {header.line} names the column {shown(name)} twice")
            separator = header.separator if separators or len(names) > 1 else _NO_SEPARATOR
            is_spaced = f"{separator} " in top[header.line - 1].text
            return _Header(header.line, names, names.index(folded(name)), separator, is_spaced)
    if error := decoded(top[0]).error:
        raise InvalidRequest(f"line 1: {error}")
    likeliest = max(splits[: 3 * len(_SEPARATORS)], key=lambda split: sum(map(bool, split.cells)))
    raise InvalidRequest(
        f"no header in the first {MAX_HEADER_LINE} lines has the column {shown(column or 'text')}; "
        f"line {likeliest.line} has {likeliest.cells!r:.300}. Name one with --column, or give "
        "--format text if each line is a text"
    )


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _rows(lines: Iterator[Row], header: _Header) -> Iterator[Row]:
    width = len(header.cells)
    for first, cells in _records(lines, header):
        if isinstance(cells, str) and header.separator == "\t" and first.error is None:
            plain = first.text.rstrip("\r\n").split("\t")  # most writers of TSV quote nothing
            cells = plain if len(plain) == width else cells
        if isinstance(cells, str):
            yield Row(first.line, error=cells)
        elif not any(map(str.strip, cells)) and not (width == 1 and '"' in first.text):
            continue  # an empty row, unlike an empty text
        elif len(cells) <= header.column or any(map(str.strip, cells[width:])):
            why = f"the row has {len(cells)} cells, but the header has {width}"
            yield Row(first.line, error=why)
        else:
            yield decoded(Row(first.line, cells[header.column]))


def _records(lines: Iterator[Row], header: _Header) -> Iterator[tuple[Row, list[str] | str]]:
    """Each record's first line, with its cells or its error.

    Reading resumes after a broken record's first line, so an unclosed quote swallows no rows.
    """
    again: deque[Row] = deque()
    taken: list[Row] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := (again.popleft() if again else next(lines, None)):
            taken.append(line)
            size += len(line.text)
            if line.error or size > MAX_ROW_CHARACTERS + 1 or len(taken) > MAX_ROW_LINES:
                raise csv.Error(f"{TOO_LONG} or {MAX_ROW_LINES} lines")
            yield line.text

    while True:
        taken.clear()
        reader = csv.reader(
            feed(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True
        )
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            yield taken[0], taken[0].error or f"a quote in the row is not closed properly ({error})"
        else:
            yield taken[0], cells
