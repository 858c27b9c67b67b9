"""Files of vectors, with one entry for each row of the input, which can be resumed.

Entries go to a draft that can be loaded at any moment. A journal beside it starts with a line that
names the job, and then has a JSON array for each entry: its size in bytes, a digest of the input
row and the entry together, and the row's error. A later run keeps entries for as long as their
digests hold, so it also notices an edited input or a damaged draft.
"""

import hashlib
import io
import json
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from dunnock.errors import InvalidRequest
from dunnock.jobs.embedding import Embedded
from dunnock.jobs.lines import Row
from dunnock.writing import write_all

_log = logging.getLogger(__name__)
_JOURNAL = "dunnock embed journal 1"

Embed = Callable[[Iterable[Row]], Iterator[Embedded]]
Outcome = tuple[int, str | None]  # a row's line, and why it has no vector


@dataclass(frozen=True)
class _Npy:
    dimensions: int

    def header(self, count: int) -> bytes:
        """NumPy pads it, so that the count can grow in place."""
        fields = {"descr": "<f4", "fortran_order": False, "shape": (count, self.dimensions)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
        return header.getvalue()

    def entry(self, index: int, row: Embedded) -> bytes:
        vector = np.full(self.dimensions, np.nan) if row.vector is None else row.vector
        return vector.astype("<f4").tobytes()


@dataclass(frozen=True)
class _JsonLines:
    dimensions: int

    @cached_property
    def _numbers(self) -> str:
        return ",".join(["%.9g"] * self.dimensions)  # they read back as the same float32

    def header(self, count: int) -> bytes:
        return b""

    def entry(self, index: int, row: Embedded) -> bytes:
        if row.vector is None:
            value = f'null,"error":{json.dumps(row.error)}'
        else:
            value = f"[{self._numbers % tuple(row.vector.tolist())}]"
        return f'{{"index":{index},"line":{row.line},"embedding":{value}}}\n'.encode()


_FORMATS: dict[str, Callable[[int], _Npy | _JsonLines]] = {".npy": _Npy, ".jsonl": _JsonLines}


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidRequest(f"the output must end in {' or '.join(_FORMATS)}, unlike {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidRequest(f"the output must be a file in a folder that exists, unlike {path}")


class VectorDraft:
    """The entries so far. Runs that give the same vectors have the same `job`."""

    def __init__(self, path: Path, suffix: str, dimensions: int, job: str) -> None:
        self.count = 0
        self._path, self._journal_path = path, path.with_suffix(".resume")
        self._format = _FORMATS[suffix.lower()](dimensions)
        self._title = f"{_JOURNAL} {job}\n".encode()
        self._end, self._journal_end = len(self._format.header(0)), len(self._title)

    def fill(self, rows: Iterable[Row], embed: Embed) -> Generator[Outcome, None, None]:
        """Give every row its entry. Yields the outcome of each, from earlier runs too."""
        try:
            rest = yield from self._resume(iter(rows))
            yield from self._append(rest, embed)
        except BaseException:
            if self._path.exists():
                _log.warning("the rows so far are in %s; the same command resumes", self._path)
            raise

    def forget(self) -> None:
        """Remove the journal, once the draft has become the output."""
        self._journal_path.unlink(missing_ok=True)

    def _resume(self, rows: Iterator[Row]) -> Generator[Outcome, None, Iterator[Row]]:
        """Skip the rows that have their entries, and return the others."""
        if not self._path.exists():
            return rows
        self._journal_path.touch()
        with self._path.open("rb") as entries, self._journal_path.open("rb") as journal:
            if journal.readline() != self._title:
                _log.warning("starting over: %s is from another model or other flags", self._path)
                return rows
            entries.seek(self._end)
            for record, row in zip(journal, rows, strict=False):
                size, error = _read_record(record)
                if record != _record(_digest(row), entries.read(size), error):
                    rows = chain([row], rows)
                    break
                self._advance(size, len(record))
                yield row.line, error
        _log.warning("%s already has %d rows", self._path, self.count)
        return rows

    def _append(self, rows: Iterator[Row], embed: Embed) -> Iterator[Outcome]:
        digests: deque[bytes] = deque()  # of the rows that are being embedded

        def noted() -> Iterator[Row]:
            for row in rows:
                digests.append(_digest(row))
                yield row

        for path in (self._path, self._journal_path):
            path.touch()
        with io.FileIO(self._path, "r+") as entries, io.FileIO(self._journal_path, "r+") as journal:
            write_all(entries, 0, self._format.header(self.count))
            entries.truncate(self._end)
            journal.truncate(self._journal_end)
            write_all(journal, 0, self._title)
            for row in embed(noted()):
                entry = self._format.entry(self.count, row)
                record = _record(digests.popleft(), entry, row.error)
                write_all(entries, self._end, entry)
                write_all(entries, 0, self._format.header(self.count + 1))
                write_all(journal, self._journal_end, record)
                self._advance(len(entry), len(record))
                yield row.line, row.error
            os.fsync(entries.fileno())

    def _advance(self, entry_size: int, record_size: int) -> None:
        self.count += 1
        self._end += entry_size
        self._journal_end += record_size


def _digest(row: Row) -> bytes:
    return hashlib.sha256(json.dumps(row).encode()).digest()


def _record(row_digest: bytes, entry: bytes, error: str | None) -> bytes:
    digest = hashlib.sha256(row_digest + entry).hexdigest()[:16]
    return f"{json.dumps([len(entry), digest, error])}\n".encode()


def _read_record(record: bytes) -> tuple[int, str | None]:
    """The entry's size and error. Those of a torn record match no entry."""
    with suppress(ValueError, RecursionError):
        match json.loads(record):
            case [int(size), _, str() | None as error] if 0 <= size < 1 << 30:
                return size, error
    return 0, None
