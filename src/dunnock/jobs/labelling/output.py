"""The output table, which grows a row at a time, and the journal that lets it be resumed.

The journal's first line is `dunnock table journal VERSION INPUT PROMPT MODEL`, of which the last
three are digests. Each later line is one row's `Answer` as a JSON array, written before that row.
The table follows from the input and the journal, so a later run can tell a table that was cut
short, which it completes, from one that someone has edited, which it leaves alone.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from dunnock.errors import InvalidRequest
from dunnock.jobs.labelling.columns import Answer
from dunnock.jobs.labelling.source import InputRow
from dunnock.writing import locked, write_all

_OPENING, _VERSION = b"dunnock table journal ", b"1"
_DIGESTS = (
    "another input, an earlier state of it, or other flags for reading it",
    "another prompt, or other flags for the answer",
    "another model or --precision",
)
_SYNC_SECONDS = 5  # a power cut loses at most this many seconds of answers

Render = Callable[[InputRow, Answer], bytes]


class TableOutput:
    """It changes no file before `resume`."""

    def __init__(self, path: Path) -> None:
        self._path, self._journal = path, path.with_name(f"{path.name}.resume")
        self._has_rows = path.exists() and path.stat().st_size > 0
        self._stored = self._read_title()
        self._end = self._journal_end = 0
        self._synced = time.monotonic()

    def check(self, *job: object) -> None:
        """Refuse a table from another job. Its input, prompt and model may be given in part."""
        if not self._has_rows:
            return
        if not self._stored:
            raise self._refusal("already exists, and no journal shows that dunnock batch wrote it")
        if self._stored[0] != _VERSION:
            raise self._refusal("is from a later release of dunnock")
        for stored, digest, what in zip(self._stored[1:], _digests(job), _DIGESTS, strict=False):
            if stored != digest:
                raise self._refusal(f"was made with {what}")

    def resume(
        self, job: tuple[object, ...], header: bytes, rows: Iterator[InputRow], render: Render
    ) -> Iterator[tuple[InputRow, Answer]]:
        """Yield the rows that have answers, and leave both files at the end of the last of them."""
        self.check(*job)
        title = [_VERSION, *_digests(job)]
        if self._stored != title:
            self._journal.write_bytes(_OPENING + b" ".join(title) + b"\n")
        self._path.touch()
        with self._path.open("rb") as table, self._journal.open("rb") as journal:
            self._journal_end = len(journal.readline())
            self._restore(table, header)
            for row in rows:
                if (answer := _read_answer(record := journal.readline())) is None:
                    break
                self._restore(table, render(row, answer))
                self._journal_end += len(record)
                yield row, answer
            else:
                if self._path.stat().st_size > self._end:
                    raise self._edited()
        os.truncate(self._journal, self._journal_end)
        if self._path.stat().st_size > self._end:  # a power cut took the journal's last answers
            os.truncate(self._path, self._end)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Answer, bytes], None]]:
        """Gives a function that takes the next answer, and its row in the table."""
        with FileIO(self._path, "r+") as table, FileIO(self._journal, "r+") as journal:

            def sync() -> None:
                for file in (journal, table):
                    os.fsync(file.fileno())
                self._synced = time.monotonic()

            def append(answer: Answer, row: bytes) -> None:
                record = f"{json.dumps(answer)}\n".encode()
                write_all(journal, self._journal_end, record)
                write_all(table, self._end, row)
                self._journal_end += len(record)
                self._end += len(row)
                if time.monotonic() - self._synced > _SYNC_SECONDS:
                    sync()

            sync()
            yield append
            sync()

    def _restore(self, table: BinaryIO, expected: bytes) -> None:
        """Move past `expected`. Write it if the table ends within it, or a power cut left zeros."""
        table.seek(self._end)
        if (found := table.read(len(expected))) != expected:
            if not expected.startswith(found.rstrip(b"\0")):
                raise self._edited()
            with FileIO(self._path, "r+") as file:
                write_all(file, self._end, expected)
        self._end += len(expected)

    def _read_title(self) -> list[bytes]:
        """The journal's version and digests, or nothing if it has not been begun."""
        if not self._journal.exists():
            return []
        with self._journal.open("rb") as journal:
            title = journal.readline(4096).rstrip(b"\0")
        if not _OPENING.startswith(title[: len(_OPENING)]):
            raise InvalidRequest(
                f"{self._journal} is in the way of this job's journal; choose another output"
            )
        words = title[len(_OPENING) :].split()
        is_whole = words[:1] != [_VERSION] or len(words) == 1 + len(_DIGESTS)
        return words if is_whole and title.endswith(b"\n") else []

    def _edited(self) -> InvalidRequest:
        return InvalidRequest(
            f"{self._path} has been edited since it was written, and is left as it is. Rename it, "
            f"and the same command writes it again from the answers in {self._journal}"
        )

    def _refusal(self, why: str) -> InvalidRequest:
        return InvalidRequest(
            f"{self._path} {why}. The file is unchanged; delete it, or choose another output"
        )


@contextmanager
def open_table(path: Path) -> Iterator[TableOutput]:
    """Be its only writer."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"the output must be a file, so that it can be resumed, unlike {path}")
    with locked(path):
        yield TableOutput(path)


def _digests(job: tuple[object, ...]) -> list[bytes]:
    return [hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16].encode() for part in job]


def _read_answer(record: bytes) -> Answer | None:
    with suppress(ValueError, RecursionError):
        match json.loads(record) if record.endswith(b"\n") else None:
            case [str() | None as text, float() | None as probability, str() | None as error]:
                return Answer(text, probability, error)
    return None
