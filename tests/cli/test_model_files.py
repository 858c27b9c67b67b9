"""`info`, `pull` and `quantize`, run as a user runs them."""

import json
from pathlib import Path

from safetensors.numpy import load_file

from dunnock.backends.cpu.jit.isa import choose
from dunnock.machine import default_threads
from tests import mock_hub
from tests.cli.commands import typed as dunnock
from tests.tiny import tiny_model


def test_quantize_then_info(tmp_path):
    folder, out = tiny_model(tmp_path, "qwen3", tie_word_embeddings=True), tmp_path / "small.gguf"
    tensors = load_file(folder / "model.safetensors").values()
    matrices, vectors = (sum(t.size for t in tensors if t.ndim == axes) for axes in (2, 1))
    written = dunnock("quantize", folder, out, "--type", "q4_0")
    assert (written.code, written.out) == (0, "")
    assert json.loads(dunnock("info", out, "--json").out) == {
        "source": str(out),
        "format": "gguf",
        "family": "qwen3",
        "parameters": matrices + vectors,
        "weight_bytes": matrices // 32 * 18 + vectors * 4,
        "tensor_types": {"Q4_0": matrices // 32 * 18, "F32": vectors * 4},
        "layers": 2,
        "hidden_size": 64,
        "heads": 4,
        "kv_heads": 2,
        "head_size": 32,
        "sliding_window": None,
        **dict.fromkeys(("experts", "active_experts", "active_parameters")),
        "vocabulary": 320,
        "max_model_len": 512,
        "tied_embeddings": True,
        "kv_bytes_per_token": 512,
        "instruction_set": choose().name,
        "threads": default_threads(),
    }
    lines = dunnock("info", folder).out.splitlines()
    assert {"Format      safetensors", f"Parameters  {matrices + vectors:,}"} <= set(lines)
    assert dunnock("info").out == f"{lines[-1]}\n" and f"{choose().name} kernels" in lines[-1]


def test_pull_then_offline(tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny_model(tmp_path / "model").iterdir()}
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(files)
        folder = Path(dunnock("pull", "org/repo").out.strip())
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
        hub.requests = 0
        assert "Family      llama" in dunnock("info", "org/repo").out
        assert hub.requests == 0


def test_a_mistake_gets_one_message(tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(b"GGUF\3\0")
    for arguments, cause in [
        (["info", damaged], "cut off"),
        (["pull", tmp_path / "absent"], "not a file"),
        (["quantize", damaged, tmp_path / "out.gguf", "--type", "Q9"], "'Q9'"),
    ]:
        result = dunnock(*arguments)
        assert (result.code, result.out) == (1, "")
        (message,) = result.err.splitlines()
        assert cause in message
