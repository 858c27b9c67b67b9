"""A file of results in OpenAI's batch format, which is only ever appended to.

A result's `id` says what it answers: `batch_req_VERSION_MODEL_REQUEST`. So the file needs nothing
beside it to be resumed. Users keep these files, so what goes into version 1 must never change.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.jobs.responder import Reply
from dunnock.server.encoding import to_json
from dunnock.writing import locked, write_all

_PREFIX = "batch_req_1_"
_ID = re.compile(r"batch_req_(\d{1,4})_(\w+)_(\w+)", re.ASCII)
_OPENING = f'{{"id":"{_PREFIX}'.encode()
_SYNC_SECONDS = 5  # a power cut loses at most this many seconds of results


class Stored(NamedTuple):
    line: int
    request_key: str
    failure: str | None  # its error's message


def model_key(identity: bytes, pooler_config: str | None) -> str:
    """A key shared by models that give the same answers."""
    config = "" if pooler_config is None else json.dumps(json.loads(pooler_config), sort_keys=True)
    return hashlib.sha256(identity + config.encode()).hexdigest()[:12]


def request_key(text: str, repeat: int = 0) -> str:
    """`repeat` counts from 1 through equal lines that have no `custom_id` of their own."""
    return hashlib.sha256(f"{repeat} {text}".encode(errors="surrogatepass")).hexdigest()[:32]


class Output:
    def __init__(self, file: FileIO, path: Path, model: str) -> None:
        self._file = file
        self._path = path
        self._model = model
        self._whole = 0  # bytes, up to the end of the last whole result
        self._lacks_newline = False
        self._synced = time.monotonic()

    def stored(self) -> Iterator[Stored]:
        """The results so far. This changes nothing, and raises at a line that is not one."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            start = lines.read(4096).strip(b"\0\xef\xbb\xbf \r\n")
            if _PREFIX[:-2].encode() not in start and not _OPENING.startswith(start):
                raise self.refusal(1, "is not a result of dunnock batch")
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                is_ended = line.endswith(b"\n")
                if line.strip(b"\xef\xbb\xbf \r\n"):
                    try:
                        result = json.loads(line)
                    except (ValueError, RecursionError):
                        if not is_ended and (self._whole or _is_torn(line)):
                            return
                        raise self.refusal(number, "is not valid JSON") from None
                    yield self._stored(number, result)
                self._whole += len(line)
                self._lacks_newline = not is_ended

    def _stored(self, number: int, result: object) -> Stored:
        if not isinstance(result, dict) or not (found := _ID.fullmatch(str(result.get("id")))):
            raise self.refusal(number, "is not a result of dunnock batch")
        if not found[0].startswith(_PREFIX):
            raise self.refusal(number, "is from a later release of dunnock")
        if found[2] != self._model:
            raise self.refusal(number, "is from another model, --precision or --pooler-config")
        error = result.get("error")
        message = error.get("message") if isinstance(error, dict) else error
        return Stored(number, found[3], None if error is None else str(message))

    def refusal(self, line: int, why: str) -> InvalidRequest:
        return InvalidRequest(
            f"line {line} of {self._path} {why}. The file is unchanged; choose another output"
        )

    def drop_torn_line(self) -> None:
        """Call this once every result in `stored` has been accepted."""
        self._file.truncate(self._whole)
        if self._lacks_newline:
            self._append("\n")

    def add(self, key: str, custom_id: str | None, outcome: Reply | tuple[str, str]) -> str | None:
        """Append a reply, or a line's fault. Returns its error's message, if it is a failure."""
        response, error = "null", None
        if isinstance(outcome, Reply):
            head = to_json({"status_code": outcome.status, "request_id": outcome.id})
            response = f'{head[:-1]},"body":{outcome.body}}}'
            if outcome.status != 200:
                told = json.loads(outcome.body)["error"]
                error = {"code": told["code"], "message": told["message"]}
        else:
            error = {"code": outcome[0], "message": outcome[1]}
        names = to_json({"id": f"{_PREFIX}{self._model}_{key}", "custom_id": custom_id})
        self._append(f'{names[:-1]},"response":{response},"error":{to_json(error)}}}\n')
        return None if error is None else str(error["message"])

    def _append(self, text: str) -> None:
        data = text.encode()
        write_all(self._file, self._whole, data)
        self._whole += len(data)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()


def _is_torn(line: bytes) -> bool:
    return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])  # a power cut leaves zeros


@contextmanager
def open_output(path: Path) -> Iterator[FileIO]:
    """Open to append, as the only writer."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"the output must be a file, so that it can be resumed, unlike {path}")
    with locked(path), FileIO(path, "a+") as file:
        yield file
        os.fsync(file.fileno())
