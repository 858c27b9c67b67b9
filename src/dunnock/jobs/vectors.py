"""Files of vectors, with one entry for each row of the input."""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dunnock.errors import InvalidRequest
from dunnock.jobs.embedding import Embedded

Writer = Callable[[BinaryIO, Iterable[Embedded], int], None]


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InvalidRequest(f"the output must end in {' or '.join(_WRITERS)}, unlike {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidRequest(f"the output must be a file in a folder that exists, unlike {path}")


def write_vectors(path: Path, rows: Iterable[Embedded], dimensions: int) -> None:
    """Only a whole file replaces `path`. If this is cut short, the rows so far lie beside it."""
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("wb") as file:
        try:
            _WRITERS[path.suffix.lower()](file, rows, dimensions)
        except BaseException:
            logging.getLogger(__name__).warning("the rows so far are in %s", draft)
            raise
    draft.replace(path)


def _write_npy(file: BinaryIO, rows: Iterable[Embedded], dimensions: int) -> None:
    def write_header(count: int) -> None:  # NumPy pads it, so that the count can grow in place
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, dimensions)}
        np.lib.format.write_array_header_1_0(file, header)

    write_header(0)
    start, missing = file.tell(), np.full(dimensions, np.nan)
    try:
        for row in rows:
            file.write((missing if row.vector is None else row.vector).astype("<f4").tobytes())
    finally:
        count = (file.tell() - start) // (4 * dimensions)
        file.seek(0)
        write_header(count)


def _write_jsonl(file: BinaryIO, rows: Iterable[Embedded], dimensions: int) -> None:
    numbers = ",".join(["%.9g"] * dimensions)  # nine digits read back as the same float32
    for index, row in enumerate(rows):
        if row.vector is None:
            value = f'null,"error":{json.dumps(row.error)}'
        else:
            value = f"[{numbers % tuple(row.vector.tolist())}]"
        file.write(f'{{"index":{index},"line":{row.line},"embedding":{value}}}\n'.encode())


_WRITERS: dict[str, Writer] = {".npy": _write_npy, ".jsonl": _write_jsonl}
