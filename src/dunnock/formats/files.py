"""Reading model files.

Nothing is mapped into memory: a mapped file that shrinks kills the process, and its pages count
as resident beside the backend's own copy.
"""

import json
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Tensor

MAX_HEADER_BYTES = 128 << 20  # also the most that a text file may hold
_LFS_POINTER = b"version https://git-lfs"


class File:
    """A file that any thread may read. It closes on `close`, or when its last tensor is gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self.size, self._modified = self._open()
        if self.read(0, min(self.size, len(_LFS_POINTER))).tobytes() == _LFS_POINTER:
            raise BadModel(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")

    def _open(self) -> tuple[int, int]:
        """Returns the file's size and modification time."""
        try:
            if not self.path.is_file():  # opening a pipe would wait for ever
                raise InvalidPath(f"{self.path} is not a file")
            self._stream = self.path.open("rb", buffering=0)
        except OSError as error:
            raise ModelLoaderError(f"cannot read {self.path}: {error.strerror}") from error
        weakref.finalize(self, self._stream.close)
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def close(self) -> None:
        """A later `read` opens the file again."""
        self._stream.close()

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise BadModel(
                f"{self.path} is cut off or damaged: it has {self.size:,} bytes, "
                f"but {what} runs to byte {end:,}"
            )

    def read(self, offset: int, size: int) -> Bytes:
        self.require(offset + size, "its data")
        with self._lock:
            if self._stream.closed and self._open() != (self.size, self._modified):
                self.close()
                raise BadModel(f"{self.path} has changed since it was loaded")
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            try:
                count = self._read_into(data.data[done:], offset + done)
            except OSError as error:
                raise ModelLoaderError(f"cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise BadModel(f"{self.path} was cut off after it was opened")
            done += count
        return data

    def _read_into(self, buffer: memoryview, offset: int) -> int | None:
        if hasattr(os, "preadv"):
            return os.preadv(self._stream.fileno(), [buffer], offset)
        with self._lock:
            self._stream.seek(offset)
            return self._stream.readinto(buffer)

    def tensor(self, name: str, kind: str, shape: tuple[int, ...], offset: int) -> Tensor:
        """The tensor whose bytes start at `offset`, once they are known to be in the file."""
        width = quants.row_bytes(kind, shape[-1])

        def read(start: int, stop: int) -> Bytes:
            data = self.read(offset + int(start) * width, int(stop - start) * width)
            return data.reshape(stop - start, width)

        tensor = Tensor(name, kind, shape, read)
        self.require(offset + tensor.nbytes, f"tensor {name!r}")
        return tensor


Opener = Callable[[Path], File]  # raises `InvalidPath` if there is no such file


def read_text(path: Path) -> str:
    """The file's UTF-8 text, with no byte-order mark, and with each line ended by a line feed."""
    size = File(path).size
    if size > MAX_HEADER_BYTES:
        raise BadModel(f"{path} has {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadModel(f"{path} is not UTF-8 text: {error}") from error


def parse_json(text: str | bytes, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadModel(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise BadModel(f"{where} does not hold a JSON object")
    return value
