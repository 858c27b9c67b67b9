"""Digests of all that decides the bits of a sequence's keys, values and states."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from io import FileIO
from pathlib import Path

import xxhash

from dunnock import machine
from dunnock.formats.files import File

_PIECE_BYTES = 1 << 20
_READERS = 4  # threads, at most


@cache
def source_digest() -> bytes:
    """A digest of every module, since a kernel may take a constant from any of them."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with FileIO(f"{folder}/{name}") as file:  # every start waits, and `Path` is slower
                digest.update(file.readall())
    return digest.digest()


def files_digest(files: Sequence[File]) -> bytes:
    """A digest of every byte. It raises if a file has changed since the model was loaded."""

    def digest(file: File, start: int) -> bytes:
        piece = file.read(start, min(_PIECE_BYTES, file.size - start))
        return xxhash.xxh3_128_digest(piece.data)

    whole, readers = hashlib.sha256(), ThreadPoolExecutor(min(machine.usable_cores(), _READERS))
    try:
        for file in files:
            starts = range(0, file.size, _PIECE_BYTES)
            whole.update(b"".join(readers.map(digest, [file] * len(starts), starts)))
    finally:
        readers.shutdown(cancel_futures=True)
        for file in files:
            file.close()
    return whole.digest()
