"""The bytes of the output table. To change them is to change the journal's version."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.errors import InvalidRequest
from dunnock.jobs.labelling.columns import as_text
from dunnock.jobs.labelling.source import InputRow, Source

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# A spreadsheet computes a cell that starts so, unless it is a plain negative number.
_FORMULA = re.compile(r"[\t\r]|\s*(?!-\d+(?:[.,]\d+)?\Z)[-=+@\uff0d\uff1d\uff0b\uff20]")
_SURROGATE = re.compile("[\ud800-\udfff]")  # it stands for an invalid byte, or came from JSON


class CsvWriter:
    """As Excel expects it: UTF-8 with a byte-order mark, and CRLF after each row."""

    def __init__(self, source: Source, added: Sequence[str], separator: str) -> None:
        self._columns, self._added, self._separator = source.columns, added, separator
        usual = "," if separator == ";" else "."
        self._decimal_mark = "." if separator == "," else source.decimal_mark or usual

    def header(self) -> bytes:
        return "\ufeff".encode() + self._line([*self._columns.values(), *map(_inert, self._added)])

    def row(self, row: InputRow, added: Sequence[Any]) -> bytes:
        own = (as_text(row.values.get(key)) for key in self._columns)
        return self._line([*own, *map(self._cell, added)])

    def _cell(self, value: Any) -> str:
        if isinstance(value, float):
            return np.format_float_positional(value, trim="0").replace(".", self._decimal_mark)
        return _inert(as_text(value))

    def _line(self, cells: list[str]) -> bytes:
        csv.writer(line := io.StringIO(), delimiter=self._separator).writerow(cells)
        return _encoded(line.getvalue())


class JsonLinesWriter:
    def __init__(self, added: Sequence[str]) -> None:
        self._added = added

    def header(self) -> bytes:
        return b""

    def row(self, row: InputRow, added: Sequence[Any]) -> bytes:
        """The row's own text is kept, since parsing it could round a number or drop a key."""
        own = row.json or json.dumps(row.values, ensure_ascii=False)
        more = json.dumps(dict(zip(self._added, added, strict=True)), ensure_ascii=False)
        return _encoded(f"{own[:-1]}{', ' if row.values else ''}{more[1:]}\n")


Writer = CsvWriter | JsonLinesWriter


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidRequest(f"the output must end in .csv, .tsv or .jsonl, unlike {path}")


def writer_for(path: Path, source: Source, added: Sequence[str]) -> Writer:
    match path.suffix.lower():
        case ".tsv":
            return CsvWriter(source, added, "\t")
        case ".csv":  # Excel does not split a file with this ending at tabs
            return CsvWriter(source, added, source.separator.replace("\t", ","))
    return JsonLinesWriter(added)


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _encoded(text: str) -> bytes:
    return _SURROGATE.sub("\ufffd", text).encode()
