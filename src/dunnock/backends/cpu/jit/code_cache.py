"""Machine code, kept in the user's cache folder under a digest of the IR that it came from.

Tracing a kernel just to learn that digest would slow every start. So a second, small file records
each kernel's digest for the present source of the whole package. After any edit or upgrade, every
kernel is traced again, and only those whose IR changed are compiled.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from dunnock.writing import cache_folder, keep_in_cache


def folder() -> Path:
    return cache_folder() / "kernels"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(name: str) -> bytes:
    """The file's contents, or nothing if it is missing or damaged."""
    with suppress(OSError):
        stored = (folder() / name).read_bytes()
        if stored == _with_checksum(name, stored[32:]):
            return stored[32:]
    return b""


def write(name: str, contents: bytes) -> None:
    with suppress(OSError):  # without a cache, the next process compiles again
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        keep_in_cache(folder() / name, _with_checksum(name, contents))


def _with_checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest() + contents
