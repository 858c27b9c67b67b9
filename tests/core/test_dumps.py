import hashlib
import struct

import numpy as np
import pytest

from dunnock import errors
from dunnock.formats.checkpoint import open_checkpoint
from tests.contexts import assert_same, feed, load, new_context, random_tokens, tiny_folder


def sealed(body):
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("kv_type", ["f16", "f32"])
@pytest.mark.parametrize("length", [0, 1, 32, 45])
def test_a_dump_continues_in_another_context_and_backend(model, kv_type, length):
    source = new_context(model, kv_type=kv_type)
    if length:
        feed(source, random_tokens(length), 1)
    data = source.dump(1)
    expected = feed(source, [9], 1)

    target = new_context(model, n_ctx=length + 1, kv_type=kv_type)
    feed(target, [4], 2)
    target.restore(2, data)
    assert target.dump(2) == data
    assert_same(model, feed(target, [9], 2), expected)

    oracle = new_context(load("reference"), kv_type=kv_type)
    oracle.restore(0, bytearray(data))
    np.testing.assert_allclose(feed(oracle, [9]), expected, atol=0.25)  # `auto` may round weights


def test_version_1_keeps_its_layout():
    """Written out by hand: stored dumps must open in every later release."""
    identity = hashlib.sha256(f"{open_checkpoint(tiny_folder()).identity()} auto".encode()).digest()
    layers = (np.arange(2 * 2 * 3 * 2 * 16) / 8).astype("<f2").reshape(2, 2, 3, 2, 16)
    header = b"DNCKDUMP\1\0\0\0" + identity + b"f16\0\0\0\0\0" + b"\3\0\0\0"
    data = sealed(header + struct.pack("<3I", 5, 300, 7) + layers.tobytes())
    context = new_context(load())
    context.restore(0, data)
    assert context.tokens(0) == [5, 300, 7]
    np.testing.assert_array_equal(
        np.array(context.sequences._executor.read_page(0))[:, :, :3], layers
    )
    assert context.dump(0) == data


def test_bad_bytes_are_refused_and_change_nothing(context):
    feed(context, [5, 6, 7])
    data = context.dump(0)
    body = data[:-32]
    cases = {
        "is bytes": ["text", None],
        "not a dump": [b"", b"\x80\x04" + data],
        "cut off": [
            data[:20],
            data[:-1],
            data + b"\0",
            sealed(body[:52] + b"\xff" * 4 + body[56:]),
        ],
        "damaged": [data[:100] + bytes([data[100] ^ 1]) + data[101:]],
        "version 2": [sealed(body[:8] + b"\2" + body[9:])],
        "token id": [sealed(body[:56] + b"\xff" * 4 + body[60:])],
        "not those of 3 tokens": [sealed(body[:-2]), sealed(body + b"\0\0")],
        "not finite": [sealed(body[:-2] + np.float16("nan").tobytes())],
    }
    for message, dumps in cases.items():
        for bad in dumps:
            with pytest.raises(errors.InvalidRequest, match=message):
                context.restore(0, bad)
    assert context.dump(0) == data


def test_a_dump_fits_only_its_model_and_needs_room():
    source = new_context(load())
    feed(source, random_tokens(40))
    for target, error, message in [
        (new_context(load(seed=1)), errors.InvalidRequest, "another model"),
        (new_context(load(precision="bf16")), errors.InvalidRequest, "precision"),
        (new_context(load(), kv_type="f32"), errors.InvalidRequest, "kv_type"),
        (new_context(load(max_model_len=39)), errors.InvalidRequest, "max_model_len"),
        (new_context(load(), n_ctx=39), errors.NoKvCacheSlot, "full"),
    ]:
        feed(target, [4])
        with pytest.raises(error, match=message):
            target.restore(0, source.dump(0))
        assert target.tokens(0) == [4]
