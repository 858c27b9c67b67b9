"""Answers a file of requests, resuming after the results that its output already has."""

import json
import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.jobs.batch_input import read_entry, request_lines
from dunnock.jobs.batch_output import Output, request_key
from dunnock.jobs.responder import Reply, RouteCall
from dunnock.progress import track

Replies = Callable[[Iterable[RouteCall]], Generator[Reply, None, None]]

# The table has a row for each line of the input. The first line to use a `custom_id` has it, as
# JSON, and a `repeat` of 0. In others it is null, and `repeat` numbers the equal lines from 1.
# `failed` is null until the line has a result.
_TABLE = """
    CREATE TABLE requests (
        line INTEGER PRIMARY KEY, key TEXT UNIQUE, custom_id TEXT UNIQUE,
        digest TEXT, repeat INTEGER, failed INTEGER
    );
    CREATE INDEX repeats ON requests (digest, repeat) WHERE repeat > 0;
"""


class BatchJob:
    """Tracks which lines have results, on disk, so that memory does not grow with the input."""

    def __init__(self, path: Path, index: sqlite3.Connection) -> None:
        self._path = path
        self._index = index
        self.total = self.done = self.failed = 0
        self.first_failure: str | None = None
        index.executescript(_TABLE)
        readable = 0
        for line in track(request_lines(path), "Reading"):
            custom_id = read_entry(line).custom_id
            digest = request_key(line.text)
            owned, repeat = None, 0
            if custom_id is not None and self._first_use(custom_id) is None:
                owned = json.dumps(custom_id)
                readable += 1
            else:
                query = "SELECT max(repeat) FROM requests WHERE digest = ? AND repeat > 0"
                repeat = 1 + (index.execute(query, [digest]).fetchone()[0] or 0)
            row = (line.line, request_key(line.text, repeat), owned, digest, repeat)
            index.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, NULL)", row)
            self.total += 1
        if self.total and not readable:
            first = next(request_lines(path))
            _, why = read_entry(first).fault or ("", "")
            raise InvalidRequest(
                f"{path} has no request. It needs JSON Lines, each with a custom_id, url and body; "
                f"line {first.line}: {why}. To label a table, give --prompt"
            )

    def resume(self, output: Output) -> None:
        """Count the results in `output`, which is left alone unless all are for this input."""
        for stored in output.stored():
            mark = "UPDATE requests SET failed = ? WHERE key = ? AND failed IS NULL"
            failed = stored.failure is not None
            if not self._index.execute(mark, [failed, stored.request_key]).rowcount:
                why = f"answers no request in {self._path}, or answers one a second time"
                raise output.refusal(stored.line, why)
            self._count(stored.failure)
        output.drop_torn_line()

    def run(self, output: Output, respond: Replies) -> None:
        """Write a result for every line that lacks one."""
        with closing(respond(self._requests(output))) as replies:
            for reply in track(replies, "Answering", self.total - self.done):
                query = "SELECT key, custom_id FROM requests WHERE line = ?"
                key, custom_id = self._index.execute(query, [reply.key]).fetchone()
                self._count(output.add(key, json.loads(custom_id), reply))
        if self.done < self.total:
            raise self._changed()

    def _requests(self, output: Output) -> Iterator[RouteCall]:
        """The requests that still need a result. An invalid line gets its error written here."""
        for line in request_lines(self._path):
            query = "SELECT key, repeat, failed FROM requests WHERE line = ? AND digest = ?"
            row = self._index.execute(query, [line.line, request_key(line.text)]).fetchone()
            if row is None:
                raise self._changed()
            key, repeat, failed = row
            if failed is not None:
                continue
            entry = read_entry(line)
            custom_id, fault = entry.custom_id, entry.fault
            if repeat and custom_id is not None:
                why = f"custom_id {shown(custom_id)} is taken by line {self._first_use(custom_id)}"
                custom_id, fault = None, ("duplicate_custom_id", why)
            if fault is None:
                yield RouteCall(line.line, entry.url, entry.body)
            else:
                self._count(output.add(key, custom_id, (fault[0], f"line {line.line}: {fault[1]}")))

    def _first_use(self, custom_id: str) -> int | None:
        query = "SELECT min(line) FROM requests WHERE custom_id = ?"
        line: int | None = self._index.execute(query, [json.dumps(custom_id)]).fetchone()[0]
        return line

    def _count(self, failure: str | None) -> None:
        self.done += 1
        if failure is not None:
            self.failed += 1
            self.first_failure = self.first_failure or failure

    def _changed(self) -> InvalidRequest:
        return InvalidRequest(f"{self._path} changed while it was being read")


@contextmanager
def open_job(path: Path) -> Iterator[BatchJob]:
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"the input is read twice, so it must be a file, unlike {path}")
    try:
        # With no name, SQLite keeps 2 MB in memory and the rest in a self-deleting file.
        with closing(sqlite3.connect("")) as index:
            index.execute("PRAGMA journal_mode = OFF")
            yield BatchJob(path, index)
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot keep an index in the temporary folder (TMPDIR): {error}") from None
