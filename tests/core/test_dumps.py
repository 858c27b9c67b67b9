import hashlib
import struct

import numpy as np
import pytest

from dunnock import ModelConfig, errors
from dunnock.formats.checkpoint import open_checkpoint
from tests.contexts import assert_same, feed, load, new_context, random_tokens, tiny_folder
from tests.tiny import tiny_model


@pytest.fixture
def model(model):
    if not model.capabilities.dumps_state:
        pytest.skip("this backend's dumps hold only ids")
    return model


def sealed(body):
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("kv_type", ["f16", "f32", "q8_0"])
@pytest.mark.parametrize("length", [0, 1, 32, 45])
def test_a_dump_continues_in_another_context_and_backend(model, kind, kv_type, length):
    if kv_type == "q8_0" and kind == "plain":
        model = load(model.config.backend, kind=(kind := "wide"))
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

    oracle = new_context(load("reference", kind=kind), kv_type=kv_type)
    oracle.restore(0, bytearray(data))
    np.testing.assert_allclose(feed(oracle, [9]), expected, atol=0.25)  # `auto` may round weights


def test_version_1_keeps_its_layout():
    """Written out by hand: stored dumps must open in every later release."""
    frequencies = np.float32(50000.0 ** -(np.arange(8) / 8)).view(np.uint32)
    rope = ((frequencies + 0x8000) >> 16).astype("<u2").tobytes()
    files = open_checkpoint(tiny_folder()).identity()
    identity = hashlib.sha256(f"{files} auto".encode() + rope).digest()
    layers = (np.arange(2 * 2 * 3 * 2 * 16) / 8).astype("<f2").reshape(2, 2, 3, 2, 16)
    header = b"DNCKDUMP\1\0\0\0" + identity + b"f16\0\0\0\0\0" + b"\3\0\0\0"
    data = sealed(header + struct.pack("<3I", 5, 300, 7) + layers.tobytes())
    context = new_context(load())
    context.restore(0, data)
    assert context.tokens(0) == [5, 300, 7]
    np.testing.assert_array_equal(
        np.array(context.sequences.executor.read_page(0))[:, :, :3], layers
    )
    assert context.dump(0) == data


def test_states_follow_the_caches_in_version_1():
    context = new_context(load(kind="hybrid"))
    feed(context, [5, 6, 7])
    executor = context.sequences.executor
    caches = [page[:, :3] for page in executor.read_page(0)]
    layers = [*caches, *executor.read_state(0, 3)]
    assert context.dump(0)[56 + 12 : -32] == b"".join(layer.tobytes() for layer in layers)


def test_a_q8_0_cache_is_about_half_the_size_and_its_scales_are_checked():
    model = load("cpu", kind="wide")
    assert model.kv_bytes_per_token("q8_0") / model.kv_bytes_per_token("f16") == 34 / 64
    context, tokens = new_context(model, kv_type="q8_0"), random_tokens(70)
    np.testing.assert_allclose(feed(context, tokens), feed(new_context(model), tokens), atol=0.25)
    body = context.dump(0)[:-32]
    with pytest.raises(errors.InvalidRequest, match="not finite"):
        context.restore(0, sealed(body[:-34] + b"\xff\xff" + body[-32:]))
    with pytest.raises(errors.ContextBuilderError, match=r"multiple of 32.* 16"):
        new_context(load(), kv_type="q8_0")


@pytest.mark.parametrize("kind", ["wide", "windowed", "hybrid"])
@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
def test_rotated_blocks_are_version_2_and_convert_both_ways(kind, kv_type):
    contexts = {x: new_context(load(x, kind=kind), kv_type=kv_type) for x in ("cpu", "reference")}
    for context in contexts.values():
        feed(context, random_tokens(45))
    ours, theirs = (context.dump(0) for context in contexts.values())
    assert (ours[8], theirs[8]) == (2, 1)
    contexts["cpu"].restore(1, ours)
    np.testing.assert_array_equal(feed(contexts["cpu"], [9], 1), feed(contexts["cpu"], [9]))

    exact = feed(new_context(load(kind=kind)), [*random_tokens(45), 9])
    own_error = np.std(feed(contexts["reference"], [9]) - exact)
    for backend, data in (("cpu", theirs), ("reference", ours)):
        contexts[backend].restore(2, data)
        assert np.std(feed(contexts[backend], [9], 2) - exact) < 3 * own_error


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
        "version 2, which": [sealed(body[:8] + b"\2" + body[9:])],
        "version 3; this release": [sealed(body[:8] + b"\3" + body[9:])],
        "token id": [sealed(body[:56] + b"\xff" * 4 + body[60:])],
        "not those of 3 tokens": [sealed(body[:-2]), sealed(body + b"\0\0")],
        "not finite": [sealed(body[:-2] + b"\xff\xff")],
    }
    for message, dumps in cases.items():
        for bad in dumps:
            with pytest.raises(errors.InvalidRequest, match=message):
                context.restore(0, bad)
    assert context.dump(0) == data


def test_a_dump_fits_only_the_rope_factors_that_made_it(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0] * 7 + [4.0]}
    folder = tiny_model(tmp_path, "phi3", rope_scaling=rope, original_max_position_embeddings=64)
    short, also_short, long = (
        new_context(ModelConfig(backend="reference", max_model_len=length).load(folder))
        for length in (64, 50, 65)
    )
    feed(short, [5, 6, 7])
    also_short.restore(0, short.dump(0))
    with pytest.raises(errors.InvalidRequest, match="RoPE factors"):
        long.restore(0, short.dump(0))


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
