"""The rows of the input table, each with its prompt. They are read from the file each time."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dunnock.checks import one_of, shown
from dunnock.errors import InvalidRequest
from dunnock.jobs.labelling.columns import Names, as_text
from dunnock.jobs.labelling.prompts import PromptTemplate
from dunnock.jobs.lines import Row, decoded, folded, read_lines
from dunnock.jobs.tables import NO_SEPARATOR, Header, Table
from dunnock.jobs.texts import format_of, json_lines, json_value, open_text, separator_of
from dunnock.progress import track

FORMATS = ("csv", "tsv", "jsonl")
MAX_KEYS = 16_384  # over all rows of JSON Lines; a sheet of Excel's has as many columns
# With three digits after it, the mark could be a separator of thousands.
_DECIMAL = re.compile(r"-?\d+([.,])(?:\d{1,2}|\d{4,})")
_UNREAD = "unread"  # the key under which the output keeps a line that is no JSON object
_log = logging.getLogger(__name__)


class InputRow(NamedTuple):
    line: int
    values: dict[str, Any]  # by the keys of `Source.columns`
    prompt: str = ""
    error: str | None = None  # why it has no prompt
    is_blank: bool = False  # every cell that the prompt names is empty
    json: str | None = None  # the row as it was written, if that is a JSON object


class Source:
    """Making one reads the whole file, so that a mistake is found before a model is loaded."""

    def __init__(
        self,
        path: Path,
        prompt: PromptTemplate,
        *,
        kind: str | None = None,
        separator: str | None = None,
        encoding: str | None = None,
    ) -> None:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise InvalidRequest(f"the input is read twice, so it must be a file, unlike {path}")
        self._path, self._prompt, self._encoding = path, prompt, encoding
        self._kind = kind or format_of(path, FORMATS)
        one_of("--format", self._kind, FORMATS, InvalidRequest)
        self._given_separator = separator_of(self._kind, separator)
        self._header: Header | None = None
        self.digest = self._digest()
        self.columns: dict[str, str] = {}  # from a key that no other has to the column's heading
        self.count = 0
        self.decimal_mark: str | None = None  # that of most of its numbers, if it has any
        self._survey()

    @property
    def separator(self) -> str:
        header = self._header
        return header.separator if header and header.separator != NO_SEPARATOR else ","

    def rows(self) -> Generator[InputRow, None, None]:
        with open_text(self._path, self._encoding, newline="") as file:
            try:
                lines = read_lines(file)
                if self._kind == "jsonl":
                    yield from map(self._json_row, json_lines(lines))
                else:
                    yield from self._csv_rows(Table(lines, self._given_separator))
            except UnicodeError as error:  # an encoding such as UTF-16 cannot go on past bad bytes
                raise InvalidRequest(f"{self._path} is not {file.encoding} text: {error}") from None

    def check_unchanged(self) -> None:
        if self._digest() != self.digest:
            raise InvalidRequest(f"{self._path} changed while it was being read")

    def _digest(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _survey(self) -> None:
        marks, oddities = Counter[str](), Counter[str]()
        firsts: dict[str, InputRow] = {}
        for row in track(self.rows(), "Reading"):
            self.count += 1
            self.columns |= {key: key for key in row.values if key not in self.columns}
            if self._header is not None:
                marks.update(n[1] for n in map(_DECIMAL.fullmatch, row.values.values()) if n)
            elif len(self.columns) > MAX_KEYS:
                raise InvalidRequest(f"the rows of {self._path} have over {MAX_KEYS} keys in all")
            if row.error or row.is_blank:
                oddities[kind := "bad" if row.error else "blank"] += 1
                firsts.setdefault(kind, row)
        if self._header is None:
            self._check_keys(firsts.get("bad"))
        if marks[","] != marks["."]:
            self.decimal_mark = marks.most_common(1)[0][0]
        if bad := firsts.get("bad"):
            why = "%d of %d rows cannot be used; the first is on line %d: %s"
            _log.warning(why, oddities["bad"], self.count, bad.line, bad.error)
        if blank := firsts.get("blank"):
            why = "empty texts count as rows: there are %d, the first on line %d"
            _log.warning(why, oddities["blank"], blank.line)

    def _check_keys(self, first_bad: InputRow | None) -> None:
        if not self.count:
            raise InvalidRequest(f"{self._path} is empty")
        keys = list(self.columns)
        if first_bad and keys == [_UNREAD]:
            raise InvalidRequest(
                f"{self._path} is not JSON Lines, which has a whole object on each line; "
                f"line {first_bad.line}: {first_bad.error}"
            )
        if missing := [name for name in self._prompt.names if not _places(keys, name)]:
            raise self._unknown(missing[0], keys)

    def _csv_rows(self, table: Table) -> Iterator[InputRow]:
        header = self._header = self._header or self._choose_header(table)
        keys = _keys(header.cells)
        surplus = Names(keys).claim("extra")
        places = {name: _places(header.cells, name)[0] for name in self._prompt.names}
        for line, cells, error in table.records(header, max(places.values()) + 1):
            values = dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False))
            if any(map(str.strip, cells[len(keys) :])):
                values[surplus] = header.separator.join(cells[len(keys) :])
            if error := error or decoded(Row(line, "".join(cells))).error:
                yield InputRow(line, values, error=error)
            else:
                yield self._row(line, values, {name: cells[at] for name, at in places.items()})

    def _choose_header(self, table: Table) -> Header:
        if table.is_empty:
            raise InvalidRequest(f"{self._path} is empty")
        names = self._prompt.names
        header = table.find_header(names)
        if header is None or table.looks_like_data(header):
            likeliest = table.likeliest_header()
            missing = [name for name in names if not likeliest.places(name)]
            refusal = self._unknown((missing or names)[0], likeliest.cells)
            if header is None:
                raise refusal
            raise InvalidRequest(
                f"{refusal}. If line {header.line} is the header, put an empty line above it"
            )
        if error := decoded(Row(header.line, "".join(header.cells))).error:
            raise InvalidRequest(f"line {header.line}: {error}")
        if twice := [name for name in names if len(_places(header.cells, name)) > 1]:
            why = f"line {header.line} names the column {shown(twice[0])} twice; rename one of them"
            raise InvalidRequest(why)
        table.note_titles(header)
        self.columns = dict(zip(_keys(header.cells), header.cells, strict=True))
        return header

    def _json_row(self, line: Row) -> InputRow:
        keys: list[str] = []  # with repeats, of the object that ends last, which is the outermost

        def noting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            keys[:] = (key for key, _ in pairs)
            return dict(pairs)

        values, error = json_value(line, object_pairs_hook=noting_keys)
        written = line.text if isinstance(values, dict) else None
        if isinstance(values, str):
            values, keys = {"text": values}, ["text"]
        if not isinstance(values, dict):
            why = error or f"the row must be a JSON object, not {shown(values)}"
            return InputRow(line.line, {_UNREAD: line.text}, error=why)
        cells = {}
        for name in self._prompt.names:
            if len(places := _places(keys, name)) != 1:
                why = f"the row needs one key {shown(name)}, but has {shown(keys)}"
                return InputRow(line.line, values, error=why, json=written)
            cells[name] = as_text(values[keys[places[0]]])
        return self._row(line.line, values, cells)._replace(json=written)

    def _row(self, line: int, values: dict[str, Any], cells: dict[str, str]) -> InputRow:
        is_blank = not any(map(str.strip, cells.values()))
        return InputRow(line, values, self._prompt.fill(cells), is_blank=is_blank)

    def _unknown(self, name: str, columns: Iterable[str]) -> InvalidRequest:
        known = ", ".join(f"{{{' '.join(each.split())}}}" for each in columns if each.strip())
        return InvalidRequest(
            f"--prompt names {{{name}}}, but the columns of {self._path} are {known:.2000}. "
            "For braces that are only text, write {{ and }}"
        )


def _places(names: Sequence[str], name: str) -> list[int]:
    """Where `name` is as it was typed, or else in another letter case or spacing."""
    exact = [place for place, each in enumerate(names) if each == name]
    return exact or [place for place, each in enumerate(names) if folded(each) == folded(name)]


def _keys(headings: Sequence[str]) -> list[str]:
    """The headings, with another name for each that is empty or repeated."""
    names, keys = Names(headings), dict[str, None]()
    for number, heading in enumerate(headings, 1):
        if not heading.strip() or heading in keys:
            heading = names.claim(heading.strip() or f"column_{number}")
        keys[heading] = None
    return list(keys)
