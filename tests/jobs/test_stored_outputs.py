"""Files that earlier versions wrote, in the folder `stored`. They are never to be written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.cli import commands
from tests.jobs.batches import by_id, results, steady
from tests.jobs.tables import cells
from tests.tiny import tiny_model

STORED = Path(__file__).with_name("stored")
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
}
FLAGS = ("--precision", "f32", "--pooler-config", '{"pooling_type": "MEAN"}')


@pytest.fixture
def dunnock(tmp_path, monkeypatch):
    """On a model made by arithmetic, so that no library's random numbers decide its identity."""
    folder = tiny_model(tmp_path / "model", **CONFIG)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        steps = (np.arange(tensor.size, dtype=np.int64) + sum(name.encode())) ** 2 % 1021 - 510
        tensors[name] = (steps.reshape(tensor.shape) / 2048 + (tensor.ndim == 1)).astype("<f4")
    save_file(tensors, folder / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "tiny_folder", lambda: "model")  # replies give this name
    return lambda *arguments: commands.dunnock(*arguments, *FLAGS)


def test_a_batch_of_the_first_release_resumes(dunnock):
    """It was killed while writing the result of its last line."""
    out = Path(shutil.copy(STORED / "results.jsonl", "out.jsonl"))
    whole_lines = out.read_bytes().rpartition(b"\n")[0]
    done = dunnock("batch", STORED / "requests.jsonl", "-o", out)
    assert (done.code, "already has 6 of 7 results" in done.err) == (0, True), done.err
    assert out.read_bytes().startswith(whole_lines)
    assert [each["custom_id"] for each in results(out)[6:]] == ["last"]

    dunnock("batch", STORED / "requests.jsonl", "-o", "anew.jsonl")
    stored, anew = by_id(out), by_id(Path("anew.jsonl"))
    assert stored.keys() == anew.keys()
    assert all(_holds(anew[key], stored[key]) for key in stored)


def test_embed_writes_what_the_first_release_did(dunnock):
    for name in ("out.jsonl", "out.npy"):
        assert dunnock("embed", STORED / "texts.jsonl", "-o", name, "--dimensions", 4).code == 1
    assert _holds(steady(results(Path("out.jsonl"))), steady(results(STORED / "vectors.jsonl")))
    stored, anew = np.load(STORED / "vectors.npy"), np.load("out.npy")
    np.testing.assert_allclose(anew, stored, atol=1e-4, strict=True)


def test_a_table_with_a_journal_of_version_1_resumes(dunnock):
    """It was killed while writing the third of its four rows."""
    for name in ("labelled.csv", "labelled.csv.resume"):
        shutil.copy(STORED / name, name)
    flags = ("--prompt", "Good? {Review}", "--choices", "=a", "--choices", "=b", *FLAGS[:2])
    done = commands.dunnock("batch", STORED / "table.csv", "-o", "labelled.csv", *flags)
    assert (done.code, "already has 3 of 4 rows" in done.err) == (0, True), done.err
    assert Path("labelled.csv").read_bytes().startswith((STORED / "labelled.csv").read_bytes())
    assert [row[0] for row in cells("labelled.csv", ";")] == ["Id", "1", "2", "3", "4"]


def _holds(new, old):
    """A later release may add keys, and reword an error."""
    if isinstance(old, dict):
        words = {key for key in ("message", "error") if isinstance(old.get(key), str)}
        return old.keys() <= new.keys() and all(_holds(new[k], old[k]) for k in old.keys() - words)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return new == old
