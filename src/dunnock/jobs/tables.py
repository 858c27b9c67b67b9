"""The header and records of a CSV file, as spreadsheets and people write them."""

import csv
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.jobs.lines import DEFAULT_COLUMNS, MAX_ROW_CHARACTERS, TOO_LONG, Row, decoded, folded

MAX_HEADER_LINE = 50
MAX_ROW_LINES = 10_000
NO_SEPARATOR = "\x1f"  # in a file of one column, a comma is part of the text
_SEPARATORS = ",;\t|"


class Header(NamedTuple):
    line: int
    last_line: int  # a name in quotes may hold line breaks
    cells: list[str]
    separator: str
    is_spaced: bool  # a space follows each separator, and is no part of a cell

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def places(self, name: str) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if folded(cell) == folded(name)]


class Record(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]  # a broken record has one, which is its first line
    error: str | None = None


class Table:
    """It reads the first lines at once, so that a header can be chosen among them."""

    def __init__(self, lines: Iterator[Row], separator: str | None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._lines, self._separator = lines, separator
        self._top = top = list(islice(lines, MAX_HEADER_LINE))
        self._splits = [
            _split(top[start:], each)
            for start in range(len(top))
            for each in separator or _SEPARATORS
        ]
        self.is_empty = not any(line.error or line.text.strip() for line in top)

    def find_header(self, names: Sequence[str]) -> Header | None:
        """The first line that has all of these names."""
        found = [split for split in self._splits if all(map(split.places, names))]
        if not found:
            return None
        header = min(found, key=lambda split: (split.line, -len(split.cells)))
        is_split = self._separator or len(header.cells) > 1
        return header if is_split else header._replace(separator=NO_SEPARATOR)

    def likeliest_header(self) -> Header:
        """For a message about a missing column. It raises if the encoding is the likelier cause."""
        if error := decoded(self._top[0]).error:
            raise InvalidRequest(f"line 1: {error}")
        filled = [split for split in self._splits if split.filled] or self._splits
        near = (split for split in filled if split.line < filled[0].line + 5)
        return max(near, key=lambda split: split.filled)

    def looks_like_data(self, header: Header) -> bool:
        """Whether `header` only continues a table that starts on the first line."""
        above = [
            split.filled
            for split in self._splits
            if split.line < header.line and split.separator == header.separator
        ]
        return bool(above) and all(above) and above[0] >= header.filled > 1

    def note_titles(self, header: Header) -> None:
        if any(line.text.strip(f"{_SEPARATORS} \r\n") for line in self._top[: header.line - 1]):
            why = "the header is line %d; rows start below it"
            logging.getLogger(__name__).warning(why, header.line)

    def records(self, header: Header, needed: int) -> Iterator[Record]:
        """Those below the header, except empty ones. Each must have `needed` cells."""
        width = len(header.cells)
        for first, cells in _parsed(chain(self._top[header.last_line :], self._lines), header):
            text = first.text.rstrip("\r\n")
            if isinstance(cells, str) and header.separator == "\t" and first.error is None:
                plain = text.split("\t")  # most writers of TSV quote nothing
                cells = plain if len(plain) == width else cells
            if isinstance(cells, str):
                yield Record(first.line, [text], cells)
            elif not any(map(str.strip, cells)) and not (width == 1 and '"' in text):
                continue  # an empty row, unlike an empty text
            elif len(cells) < needed or any(map(str.strip, cells[width:])):
                why = f"the row has {len(cells)} cells, but the header has {width}"
                yield Record(first.line, cells, why)
            else:
                yield Record(first.line, cells)


def read_column(lines: Iterator[Row], column: str | None, separator: str | None) -> Iterator[Row]:
    """The header is the first line that names the column. It is found before this returns."""
    table = Table(lines, separator)
    if table.is_empty:
        return iter(())
    for name in DEFAULT_COLUMNS if column is None else (column,):
        if header := table.find_header([name]):
            place, *others = header.places(name)
            if others:
                raise InvalidRequest(f"line {header.line} names the column {shown(name)} twice")
            table.note_titles(header)
            return (
                Row(line, error=error) if error else decoded(Row(line, cells[place]))
                for line, cells, error in table.records(header, place + 1)
            )
    likeliest = table.likeliest_header()
    raise InvalidRequest(
        f"no header in the first {MAX_HEADER_LINE} lines has the column {shown(column or 'text')}; "
        f"line {likeliest.line} has {likeliest.cells!r:.300}. Name one with --column, or give "
        "--format text if each line is a text"
    )


def _split(lines: list[Row], separator: str) -> Header:
    """The record that starts on the first of `lines`, as a header."""
    cells, length = _first_record(lines, separator, is_spaced=True)
    unspaced, _ = _first_record(lines, separator, is_spaced=False)
    is_spaced = cells[1:] != unspaced[1:]
    first = lines[0].line
    return Header(first, first + length - 1, cells if is_spaced else unspaced, separator, is_spaced)


def _first_record(lines: list[Row], separator: str, *, is_spaced: bool) -> tuple[list[str], int]:
    """Its cells, and how many lines it takes. Only well-formed quotes let it take several."""
    for part, strict in ((lines, True), (lines[:1], False)):
        texts = (line.text for line in part)
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=is_spaced, strict=strict)
        with suppress(csv.Error):
            return next(reader, []), reader.line_num
    return [], 1


def _parsed(lines: Iterator[Row], header: Header) -> Iterator[tuple[Row, list[str] | str]]:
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
