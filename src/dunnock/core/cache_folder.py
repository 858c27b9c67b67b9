"""A private folder of checksummed entries, within a cap on its size. Processes may share it.

An entry is a file of raw bytes, and then the XXH3-128 of its name and those bytes. Its modification
time says when it was last used. Nothing is locked: a file appears whole, by a rename, and any
process may remove any file at any time.
"""

import errno
import logging
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from dunnock.errors import InvalidRequest

_log = logging.getLogger(__name__)
_OURS = re.compile(r"[0-9a-f]{64}|\w+\.partial")  # no other file is counted or removed
_CHECKSUM_BYTES = 16
_BLOCK_BYTES = 4096  # a file takes about this much more than its contents
_SHARES = 16  # others' writes are counted again after this process has written one share of the cap


class CacheFolder:
    """One thread writes, and any may read. Entries are filled from, and into, contiguous arrays."""

    def __init__(self, parent: Path, most_bytes: int) -> None:
        # Even the names of entries would confirm a guess at a prompt, so they lie a level down.
        self._path = parent / "prefixes"
        self._most_bytes = most_bytes
        self._room = 0  # bytes that may be written before the folder is counted again
        self._full_until = 0  # only an entry that was used after this time can displace another
        self._has_warned = False
        try:
            self._make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                why = f"prefix_cache_dir cannot be {parent}: {error.strerror}"
                raise InvalidRequest(why, param="prefix_cache_dir") from None
            self._warn(error)

    def has(self, name: str) -> bool:
        return os.path.exists(self._path / name)  # noqa: PTH110 (it never raises)

    def read(self, name: str, arrays: Sequence[np.ndarray]) -> bool:
        """Fill the arrays. If the entry is missing or damaged, they hold anything."""
        path = self._path / name
        with suppress(OSError):
            with path.open("rb") as file:
                is_whole = all(file.readinto(_bytes(array)) == array.nbytes for array in arrays)
                if is_whole and file.read(_CHECKSUM_BYTES + 1) == _checksum(name, arrays):
                    return True
            path.unlink()
        return False

    def touch(self, name: str, used_at: int) -> bool:
        """Note the time of a use, in nanoseconds. False if there is no such entry."""
        with suppress(OSError):
            os.utime(self._path / name, ns=(used_at, used_at))
            return True
        return False

    def write(
        self, name: str, arrays: Sequence[np.ndarray], used_at: int, is_intact: Callable[[], bool]
    ) -> None:
        """Store the arrays, unless `is_intact` says afterwards that they changed meanwhile."""
        size, draft = sum(array.nbytes for array in arrays) + _BLOCK_BYTES, None
        try:
            if (size > self._room and used_at > self._full_until) or not self._path.exists():
                self._make_room(size, used_at, self._most_bytes)
            if size > self._room:
                return
            self._room -= size
            descriptor, draft = tempfile.mkstemp(".partial", dir=self._path)  # for its owner alone
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([*map(_bytes, arrays), _checksum(name, arrays)])
            if is_intact():
                os.utime(draft, ns=(used_at, used_at))
                with suppress(PermissionError):  # on Windows, another process is reading it
                    Path(draft).replace(self._path / name)
        except FileNotFoundError:  # another process has evicted the draft
            pass
        except OSError as error:
            self._warn(error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with suppress(OSError):
                    self._make_room(size, used_at, None)
        finally:
            if draft is not None:
                with suppress(OSError):
                    Path(draft).unlink()

    def _make(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            status = self._path.stat()
            if status.st_uid != os.getuid():
                raise PermissionError(errno.EPERM, f"{self._path} belongs to another user")
            if status.st_mode & 0o077:
                self._path.chmod(0o700)

    def _make_room(self, size: int, used_at: int, most: int | None) -> None:
        """Remove entries that were last used before `used_at`, until `size` bytes fit in `most`.

        With no `most`, the disk is full, and the cache gives back some of what it has.
        """
        self._make()
        entries, now = [], time.time_ns()
        for entry in os.scandir(self._path):
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if _OURS.fullmatch(entry.name) and stat.S_ISREG(status.st_mode):
                    # A time far ahead comes from a wrong clock, and would never be the oldest.
                    when = status.st_mtime_ns if status.st_mtime_ns < now + 60 * 10**9 else 0
                    entries.append((when, status.st_size + _BLOCK_BYTES, entry.path))
        total = sum(its_size for _, its_size, _ in entries)
        most = total if most is None else most
        share = max(size, most // _SHARES)
        if total + size > most and size <= most:
            for when, its_size, path in sorted(entries):
                if total + share <= most or when >= used_at:
                    break
                with suppress(OSError):
                    Path(path).unlink(missing_ok=True)
                    total -= its_size
        self._room = min(share, most - total)
        self._full_until = used_at if self._room < size <= most else 0

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("prefixes cannot be written to %s: %s", self._path, error.strerror)


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(name: str, arrays: Sequence[np.ndarray]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for array in arrays:
        checksum.update(_bytes(array))
    return checksum.digest()
