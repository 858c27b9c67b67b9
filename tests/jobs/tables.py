"""Labelling a table with a tiny model."""

import csv
import io
from pathlib import Path

from tests.cli.commands import dunnock

EXACT = ("--kv-type", "f32")
YES_OR_NO = ("--choices", "yes", "--choices", "no")


def label(data, *flags, prompt="{Review}", source="in.csv", out="out.csv"):
    """In the current folder."""
    Path(source).write_bytes(data if isinstance(data, bytes) else data.encode())
    return dunnock("batch", source, "-o", out, "--prompt", prompt, *EXACT, *flags)


def cells(name="out.csv", separator=","):
    data = Path(name).read_bytes()
    assert data.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(data[3:].decode(), newline=""), delimiter=separator))


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}
