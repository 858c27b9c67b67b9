import os
import shutil
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from dunnock.errors import BadModel, InvalidPath, UnsupportedModel
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files
from tests.gguf_files import write, write_split

TENSORS = {name: np.arange(64.0).reshape(8, 8) + ord(name) for name in "abc"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_reads_what_the_gguf_package_writes(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    scalars = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -300, "uint32": 2**31}
    scalars |= {"int32": -5, "uint64": 2**63, "int64": -(2**40), "float32": 0.5, "float64": 0.1}
    scalars |= {"bool": True, "string": "héllo"}
    for name, value in scalars.items():
        getattr(writer, f"add_{name}")(name, value)
    words = [f"wörd{index}" for index in range(100_000)]  # past the first read of the header
    for name, array in {"words": words, "ids": [1, -2], "nested": [["a"], ["b", "c"]]}.items():
        writer.add_array(name, array)
    values = np.arange(30, dtype=np.float16).reshape(2, 3, 5)
    writer.add_tensor("first", values)
    writer.add_tensor("second", values[0, 0].astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    checkpoint = open_checkpoint(path)
    assert {name: checkpoint.metadata[name] for name in scalars} == scalars
    assert checkpoint.metadata["words"] == words
    assert checkpoint.metadata["ids"].tolist() == [1, -2]
    assert checkpoint.metadata["nested"] == [["a"], ["b", "c"]]
    np.testing.assert_array_equal(checkpoint.tensors["first"].floats(), values)
    np.testing.assert_array_equal(checkpoint.tensors["second"].floats(), values[0, 0])


@pytest.mark.parametrize("odd", ["", "\0", "a\0", "\1" + "\0" * 7 + "a", "x" * 256, "é" * 40_000])
def test_a_long_list_may_hold_any_string_anywhere(path, odd):
    for place in (0, 1, 200, 699, 700):
        words = [f"wörd{index}" * (1 + index % 30) for index in range(700)]
        words.insert(place, odd)
        metadata = {"words": words, "after": "end"}
        assert open_checkpoint(write(path, metadata)).metadata == metadata


def test_a_long_list_names_its_string_that_is_not_utf8(path):
    write(path, {"words": [f"word{index}" for index in range(700)]})
    path.write_bytes(path.read_bytes().replace(b"word400", b"word\xff00"))
    with pytest.raises(BadModel, match="string 400 of 'words' is not UTF-8"):
        open_checkpoint(path)


def test_version_2(path):
    checkpoint = open_checkpoint(write(path, {}, TENSORS, version=2))
    np.testing.assert_array_equal(checkpoint.tensors["c"].floats(), TENSORS["c"])


@pytest.mark.heavy
def test_a_file_with_only_a_vocabulary(shared_data):
    checkpoint = open_checkpoint(shared_data / "vocab" / "gpt-2.gguf")
    assert len(checkpoint.metadata["tokenizer.ggml.tokens"]) == 50257
    assert not checkpoint.tensors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"version": 1}, "version 1"),
        ({"version": 4}, "version 4"),
        ({"version": 3 << 24}, "big-endian"),
        ({"tensors": {"a": (137, (32,), bytes(32))}}, "'a' has type 137"),
    ],
)
def test_unsupported(path, arguments, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        open_checkpoint(write(path, **arguments))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"metadata": {"k": struct.pack("<IQ", 8, 2**62)}}, "bytes in a string"),
        ({"metadata": {"k": struct.pack("<IQ", 8, 10**8)}}, "cut off"),
        ({"metadata": {"k": struct.pack("<IIQ", 9, 8, 2**40)}}, "strings in 'k'"),
        ({"metadata": {"k": struct.pack("<IIQ", 9, 8, 4 * 10**6)}}, "cut off"),
        ({"metadata": {"k": struct.pack("<IIQ", 9, 10, 10**8)}}, "cut off"),
        ({"metadata": {"k": struct.pack("<IIQQ1s", 9, 8, 1, 1, b"\xff")}}, "not UTF-8"),
        ({"metadata": {"k": [[[[[[1]]]]]]}}, "nests arrays"),
        ({"metadata": {"k": struct.pack("<I", 13)}}, "unknown value type 13"),
        ({"metadata": {"general.alignment": 0}}, "power of two"),
        ({"metadata": {"general.alignment": 24}}, "power of two"),
        ({"metadata": {"split.count": "2"}}, "split.count"),
        ({"tensors": {"a": (0, (2**63, 2**63), b"")}}, "cut off or damaged.*'a'"),
        ({"tensors": {"a": (0, (0, 4), b"")}}, "'a' is empty"),
        ({"tensors": {"a": (0, (1,) * 5, bytes(4))}}, "5 axes"),
        ({"tensors": {"a": (8, (2, 48), bytes(102))}}, "whole Q8_0 blocks"),
        ({"tensors": TENSORS, "offsets": {"b": 32}}, "'b' overlaps"),
        ({"tensors": TENSORS, "offsets": {"b": 260}}, "'b' is not aligned"),
        ({"tensors": TENSORS, "offsets": {"c": 2**64 - 32}}, "cut off or damaged.*'c'"),
    ],
)
def test_damage_is_named_and_nothing_claimed_is_allocated(path, arguments, cause):
    write(path, **arguments)
    tracemalloc.start()
    try:
        with pytest.raises(BadModel, match=cause):
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut off"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "claims .* keys"),
    ],
)
def test_other_things_than_a_model(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(BadModel, match=f"model.gguf.*{cause}"):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["one", "key"])
def test_a_name_that_occurs_twice(path, name):
    write(path, {"key1": 1, "key2": 2}, {"one1": np.ones(8), "one2": np.ones(8)})
    path.write_bytes(path.read_bytes().replace(f"{name}2".encode(), f"{name}1".encode()))
    with pytest.raises(BadModel, match=f"{name}1"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    "source",
    [
        "",
        "absent.gguf",
        "C:\\absent",
        "https://a.org/b",
        "models/absent.gguf",
        "a\0b",
        "x" * 5000,
        "a/b/c",
    ],
)
def test_no_such_source(source):
    with pytest.raises(InvalidPath, match="not a file, a folder or a Hub id"):
        open_checkpoint(source)


def test_a_closed_file_opens_again_unless_it_has_changed(path):
    checkpoint = open_checkpoint(write(path, {}, TENSORS))
    values, [file] = checkpoint.tensors["c"].floats(), checkpoint.files
    file.close()
    assert (checkpoint.tensors["c"].floats() == values).all()
    file.close()
    write(path, {"more": "x" * 100}, TENSORS)
    with pytest.raises(BadModel, match="has changed"):
        checkpoint.tensors["c"].floats()


def test_a_file_that_shrinks_after_it_is_opened(path):
    tensor = open_checkpoint(write(path, {}, TENSORS)).tensors["c"]
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(BadModel, match="cut off after it was opened"):
        tensor.floats()


@pytest.mark.parametrize("positional", [True, False])
def test_threads_read_one_file_at_once(path, monkeypatch, positional):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)  # as on Windows
    values = np.arange(512 * 64.0).reshape(512, 64)
    tensor = open_checkpoint(write(path, {}, {"a": values})).tensors["a"]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: tensor.read(row, row + 1), range(512)))
    np.testing.assert_array_equal(np.concatenate(rows).view(np.float32), values)


def test_identity_follows_the_content_and_not_the_path(path, tmp_path):
    identity = open_checkpoint(write(path, {"k": 1}, TENSORS)).identity()
    assert open_checkpoint(shutil.copy(path, tmp_path / "copy.gguf")).identity() == identity
    assert open_checkpoint(write(path, {"k": 2}, TENSORS)).identity() != identity
    changed = TENSORS | {"b": -TENSORS["b"]}
    assert open_checkpoint(write(path, {"k": 1}, changed)).identity() != identity


def test_a_split_file_opens_by_any_shard(tmp_path):
    checkpoints = list(map(open_checkpoint, write_split(tmp_path, "m", {"k": 7}, TENSORS, 3)))
    for checkpoint in checkpoints:
        assert checkpoint.metadata["k"] == 7
        for name, values in TENSORS.items():
            np.testing.assert_array_equal(checkpoint.tensors[name].floats(), values)
    assert len({checkpoint.identity() for checkpoint in checkpoints}) == 1


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda shards: shards[2].unlink(), "shard 3 of 3 is missing: .*m-00003-of-00003"),
        (lambda shards: os.truncate(shards[2], 200), "m-00003-of-00003.gguf is cut off"),
        (lambda shards: shutil.copy(shards[1], shards[2]), "m-00003-of-00003.gguf is not shard 3"),
        (lambda shards: write(shards[2], {"split.no": 2, "split.count": 3}), "expects 3 tensors"),
    ],
)
def test_the_wrong_shard_is_named(tmp_path, harm, cause):
    shards = write_split(tmp_path, "m", {}, TENSORS, 3)
    harm(shards)
    with pytest.raises(BadModel, match=cause):
        open_checkpoint(shards[1])


def test_a_renamed_shard(tmp_path, path):
    write_split(tmp_path, "m", {}, TENSORS, 2)[0].rename(path)
    with pytest.raises(BadModel, match="one of 2 shards"):
        open_checkpoint(path)


def test_fuzzed_files_open_or_give_a_typed_error(path):
    metadata = {"general.alignment": 32, "words": ["a", "bc"], "ids": [1, 2], "deep": [[1.0]]}
    tensors = {"q": (8, (2, 32), bytes(68)), "t": (42, (16, 128), bytes(576)), "f": np.ones(8)}
    gguf_files.assert_survives_fuzzing(path, write(path, metadata, tensors), 300)
