import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError, UnsupportedModel
from dunnock.formats.checkpoint import open_checkpoint
from tests.gguf_files import assert_survives_fuzzing

TENSORS = {"a": np.arange(12, dtype="f4").reshape(3, 4), "b": np.arange(5, dtype="f2")}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def sharded(tmp_path):
    for name, values in TENSORS.items():
        save_file({name: values}, tmp_path / f"{name}.safetensors")
    write_index(tmp_path, {name: f"{name}.safetensors" for name in TENSORS})
    return tmp_path


def test_one_file_and_shards_are_the_same_model(sharded):
    single = sharded / "single"
    single.mkdir()
    save_file(TENSORS, single / "model.safetensors", metadata={"format": "pt"})
    checkpoints = [open_checkpoint(sharded), open_checkpoint(single)]
    for checkpoint in checkpoints:
        for name, values in TENSORS.items():
            np.testing.assert_array_equal(checkpoint.tensors[name].floats(), values)
    identity = checkpoints[0].identity()
    assert checkpoints[1].identity() == identity
    (single / "config.json").write_text('{"rope_theta": 5}')
    assert open_checkpoint(single).identity() != identity


def test_buffers_that_are_no_weights_do_not_stop_it(tmp_path):
    buffers = {"ids": np.arange(4), "mask": np.ones(2, bool), "one": np.array(1.0, "f4")}
    save_file(buffers | {"none": np.ones((2, 0), "f4")}, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    kinds = {name: tensor.kind for name, tensor in checkpoint.tensors.items()}
    assert kinds == {"ids": "I64", "mask": "BOOL", "one": "F32", "none": "F32"}
    assert checkpoint.identity()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (os.unlink, "missing: .*b.safetensors"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "b.safetensors is cut off"),
        (lambda path: path.write_bytes(LFS_POINTER), "b.safetensors is a Git LFS pointer"),
        (lambda path: path.write_bytes(b"\xff" * 99), "b.safetensors is damaged"),
        (lambda path: save_file({}, path), "b.safetensors lacks tensor 'b'"),
        (lambda path: shutil.copy(path.with_stem("a"), path), "b.safetensors repeats tensor 'a'"),
    ],
)
def test_the_wrong_shard_is_named(sharded, harm, cause):
    harm(sharded / "b.safetensors")
    with pytest.raises(BadModel, match=cause):
        open_checkpoint(sharded)
    assert not open_checkpoint(sharded, weights=False).tensors


@pytest.mark.parametrize("shard", ["../a.safetensors", "..\\a.safetensors", "{}", "C:a", "", 3])
def test_an_index_cannot_leave_its_folder(sharded, shard):
    (folder := sharded / "inner").mkdir()
    write_index(folder, {"a": str(sharded / "a.safetensors") if shard == "{}" else shard})
    with pytest.raises(BadModel, match="outside its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("entry", "error", "cause"),
    [
        ({"shape": [2**62, 2**62]}, BadModel, "cut off or damaged"),
        ({"shape": [1]}, BadModel, "does not match its shape"),
        ({"shape": [-1, -2]}, BadModel, "entry of tensor 'b'"),
        ({"shape": [2.0]}, BadModel, "entry of tensor 'b'"),
        ({"data_offsets": [4, 12]}, BadModel, "overlaps"),
        ({"dtype": "F4"}, UnsupportedModel, "'b' has type 'F4'"),
    ],
)
def test_bad_entries(tmp_path, entry, error, cause):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | entry}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(16)
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(error, match=cause):
        open_checkpoint(tmp_path)


def test_a_folder_without_safetensors(tmp_path):
    with pytest.raises(BadModel, match="no weights"):
        open_checkpoint(tmp_path)
    (tmp_path / "small.gguf").touch()
    with pytest.raises(InvalidPath, match=r"name one, such as .*small\.gguf"):
        open_checkpoint(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(UnsupportedModel, match="pickle"):
        open_checkpoint(tmp_path)


def test_a_folder_that_may_not_be_searched(sharded, monkeypatch):
    def denied(path):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(ModelLoaderError, match="denied"):
        patch.setattr(Path, "exists", denied)  # chmod would not stop root
        open_checkpoint(sharded)


def test_text_files_as_editors_save_them(sharded):
    (sharded / "config.json").write_bytes('\ufeff{\r\n"a": "é"}\r\n'.encode())
    checkpoint = open_checkpoint(sharded)
    assert checkpoint.json("config.json") == {"a": "é"}
    assert checkpoint.text("config.json") == '{\n"a": "é"}\n'
    assert checkpoint.json("absent.json") is None


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, LFS_POINTER], ids=len)
def test_a_damaged_text_file_is_named(sharded, content):
    (sharded / "config.json").write_bytes(content)
    with pytest.raises(BadModel, match=r"config\.json"):
        open_checkpoint(sharded).json("config.json")


def test_fuzzed_files_open_or_give_a_typed_error(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(TENSORS, path)
    assert_survives_fuzzing(tmp_path, path, 150)
