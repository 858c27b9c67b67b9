"""JSON that is read and written in pieces equals what the standard library gives."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given, settings

from dunnock.errors import InvalidRequest
from dunnock.server.body import parse_json
from dunnock.server.encoding import CHUNK_BYTES, LongText, encode
from tests.server.test_refusals import VALUES

MATRIX = np.random.default_rng(0).normal(size=(40, 3000)).astype(np.float32)
TEXT = 'a"\\\n\u00e9\U0001f426' * 10_000
MANY = "[]," * 100_001  # enough for the parser that gives up the GIL


@pytest.mark.parametrize(
    ("lazy", "plain"),
    [
        (lambda: MATRIX, MATRIX.tolist()),
        (lambda: MATRIX[:0], []),
        (lambda: iter(range(100_000)), list(range(100_000))),
        (lambda: ({"a": iter([i])} for i in range(99)), [{"a": [i]} for i in range(99)]),
        (lambda: [LongText(TEXT), LongText("")], [TEXT, ""]),
    ],
    ids=["matrix", "empty", "numbers", "nested", "text"],
)
def test_a_reply_in_chunks_has_the_same_bytes(lazy, plain):
    chunks = asyncio.run(encode({"before": 1, "data": lazy(), "after": None}))
    expected = {"before": 1, "data": plain, "after": None}
    assert "".join(chunks) == json.dumps(expected, separators=(",", ":"))
    assert max(map(len, chunks)) < 8 * CHUNK_BYTES


def test_other_tasks_run_while_a_reply_is_encoded():
    async def turns_beside_encoding():
        encoding, turns = asyncio.create_task(encode({"data": MATRIX})), 0
        while not encoding.done():
            turns += 1
            await asyncio.sleep(0)
        return turns, len(encoding.result())

    turns, chunks = asyncio.run(turns_beside_encoding())
    assert turns >= chunks > 50


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(VALUES)
def test_both_parsers_read_a_value_alike(value):
    text = json.dumps(value)
    for padding in ("", "[" * 100_001):
        assert json.dumps(parse_json(f'["{padding}",{text}]'.encode())[1]) == text


@pytest.mark.parametrize(
    ("end", "cause"),
    [('{"a":1,"a":2}]', "'a' twice"), ("1", "not valid JSON"), ("[" * 100_000, "nested over")],
    ids=["repeat", "cut", "deep"],
)
def test_a_heavy_body_is_refused_as_a_light_one_is(end, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_json(f"[{MANY}{end}".encode())
