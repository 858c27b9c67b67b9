"""JSON for replies, written in pieces so that a large one never holds the GIL for long.

Where a reply may be large, it holds an iterator or a NumPy array in place of a list, and a
`LongText` in place of a string. Only a few of their items exist as Python objects at a time.
"""

import asyncio
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

Json = dict[str, Any]
JsonReply = Json | Iterator[Any]

CHUNK_BYTES = 16 * 1024  # are encoded or sent before other requests get a turn
_PLACEHOLDER = secrets.token_hex(16)  # no client can put it in a reply, since none ever sees it

_encoder = partial(json.JSONEncoder, separators=(",", ":"), allow_nan=False)
to_json = _encoder(default=list).encode  # for small values, as it reads iterators whole


@dataclass(frozen=True)
class LongText:
    text: str


async def encode(reply: JsonReply) -> list[str]:
    """The reply's JSON, in chunks. It is ASCII, so a chunk has as many bytes as characters."""
    chunks = [""]
    for piece in _pieces(reply):
        if len(chunks[-1]) >= CHUNK_BYTES:
            chunks.append("")
            await asyncio.sleep(0)
        chunks[-1] += piece
    return chunks


def _pieces(value: object, trim: slice = slice(None)) -> Iterator[str]:
    """The fast C encoder writes all but the large parts, which then replace their placeholders."""
    parts: list[Any] = []

    def set_aside(part: object) -> str:
        parts.append(part)
        return _PLACEHOLDER

    first, *rest = _encoder(default=set_aside).encode(value)[trim].split(f'"{_PLACEHOLDER}"')
    yield first
    for part, following in zip(parts, rest, strict=True):
        yield from _string_pieces(part.text) if type(part) is LongText else _list_pieces(part)
        yield following


def _string_pieces(text: str) -> Iterator[str]:
    yield '"'
    for start in range(0, len(text), CHUNK_BYTES):
        yield to_json(text[start : start + CHUNK_BYTES])[1:-1]
    yield '"'


def _list_pieces(part: Any) -> Iterator[str]:
    """Items go to the encoder in batches, which grow until they fill about half a chunk."""
    is_vector = isinstance(part, np.ndarray) and part.ndim == 1
    items, count = (iter(part.tolist()), 512) if is_vector else (iter(part), 16)
    separator = ""
    yield "["
    while batch := list(islice(items, count)):
        yield separator
        separator, size = ",", 0
        for piece in _pieces(batch, slice(1, -1)):
            size += len(piece)
            yield piece
        count *= 2 if size < CHUNK_BYTES // 2 else 1
    yield "]"
