"""A model that cannot run is refused before its weights are downloaded, or read."""

import json
import re
import sys

import pytest
from huggingface_hub import scan_cache_dir

from dunnock import machine
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files, logits, mock_hub
from tests.adapters import tiny_adapter
from tests.cli.commands import typed
from tests.models.test_families import edit_config, edit_tensors
from tests.tiny import tiny_model

RUN = ("Hi", "--max-tokens", 1, "--backend", "reference")
COMMANDS = {"run": RUN, "info": (), "pull": (), "quantize": ("out.gguf",)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").mkdir()
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub
    assert not scan_cache_dir(tmp_path / "cache").warnings


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def refusal(hub, command, *rest):
    done = typed(command, "org/repo", *rest or COMMANDS[command])
    assert done.code == 1
    assert not [name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))]
    return done.err


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'model_type' = 'mamba'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "'gptq'.* or a GGUF"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'.* or a GGUF"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "'mlx'.* or a GGUF"),
    ],
)
def test_the_config_is_judged_first(hub, tmp_path, command, changes, cause):
    hub.publish(files_of(edit_config(tiny_model(tmp_path / "model"), changes)))
    assert re.search(cause, refusal(hub, command))
    assert (hub.downloads, hub.previewed) == (["config.json"], 0)


@pytest.mark.parametrize("command", COMMANDS)
def test_then_the_header_of_each_shard(hub, tmp_path, command):
    folder = tiny_model(tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {"model.odd": tensors["model.norm.weight"]})
    index = {"weight_map": dict.fromkeys(open_checkpoint(folder).tensors, "a.safetensors")}
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    hub.publish(files_of(folder) | {"model.safetensors.index.json": json.dumps(index).encode()})
    assert "'model.odd'" in refusal(hub, command)
    assert hub.previewed <= 1 << 16


@pytest.mark.parametrize("command", ["run", "pull"])
def test_and_its_modules(hub, tmp_path, command):
    modules = [{"path": "1_Splade", "type": "sentence_transformers.models.SpladePooling"}]
    files = files_of(tiny_model(tmp_path / "model", "bert"))
    hub.publish(files | {"modules.json": json.dumps(modules).encode()})
    assert "SpladePooling" in refusal(hub, command)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("ranges", [True, False])
def test_a_ggufs_header_is_judged_first(hub, tmp_path, command, ranges):
    keys = {"long": "x" * (3 << 19), "general.architecture": "mamba"}
    path = gguf_files.write(tmp_path / "m.gguf", keys, {"w": (0, (1 << 20,), bytes(4 << 20))})
    hub.publish({"m.gguf": path.read_bytes()})
    hub.serves_ranges = ranges
    assert "'general.architecture' = 'mamba'" in refusal(hub, command)
    assert hub.previewed < 3 << 20
    if command == "pull":
        assert "--backend llamacpp" in refusal(hub, command)
        assert typed("pull", "org/repo", "--backend", "llamacpp").out.endswith("m.gguf\n")


@pytest.mark.parametrize(
    "name", ["llama3", "qwen35", "gemma2", "gemma4", "lfm2", "phi4-long", "gpt2"]
)
def test_a_sound_model_passes_in_both_formats_and_is_downloaded_once(hub, tmp_path, name):
    folder = tiny_model(tmp_path / "model", **logits.PORTABLE[name])
    write_gguf(folder, folder / "m-Q8_0.gguf", "Q8_0")
    hub.publish(files_of(folder))
    assert [typed("run", source, *RUN).code for source in ("org/repo", "org/repo:Q8_0")] == [0, 0]
    assert sorted(hub.downloads) == sorted(files_of(folder)) and hub.previewed


@pytest.mark.skipif(sys.platform == "win32", reason="files are not sparse there unless asked")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_model_too_large_for_memory_is_refused_with_both_sizes(hub, tmp_path, backend):
    """Its file is sparse, and far larger than all that this machine could give."""
    rows = 2 * machine.memory_with_swap() // (4 << 16) + 1
    folder = tiny_model(tmp_path / "model", num_hidden_layers=1, tie_word_embeddings=True)
    header, end = {}, 0
    for name, tensor in open_checkpoint(folder).tensors.items():
        shape = [rows if size == 320 else 1 << 17 if size == 64 else size for size in tensor.shape]
        size = 2 * shape[0] * [*shape, 1][1]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + size]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    sizes = {"vocab_size": rows, "hidden_size": 1 << 17, "head_dim": 32}
    edit_config(folder, sizes | {"num_attention_heads": 4096, "num_key_value_heads": 1})
    done = typed("run", folder, "Hi", "--backend", backend)
    needed, free = map(float, re.findall(r"([\d.]+) GB", done.err))
    assert done.code == 1 and "--precision q4_0" in done.err
    assert (
        needed == pytest.approx(end / 1e9 * (1 + (backend == "reference")), rel=0.01) and free > 0
    )


def test_and_before_it_is_downloaded(hub, tmp_path, monkeypatch):
    hub.publish(files_of(tiny_model(tmp_path / "model")))
    for name in ("available_memory", "memory_with_swap"):
        monkeypatch.setattr(machine, name, lambda: 1000)
    assert "of memory is available" in refusal(hub, "run")
    assert typed("pull", "org/repo").code == 0  # it may be for another machine


def test_pull_brings_an_adapters_base_or_says_why_not(hub, tmp_path):
    base = tiny_model(tmp_path / "base")
    adapter = tiny_adapter(tmp_path / "a", base, base_model_name_or_path="org/repo", revision="v1")
    hub.publish(files_of(adapter))
    done = typed("pull", "org/repo")
    assert done.code == 0 and "needs its base" in done.err
    hub.publish(files_of(base), "v1")
    assert typed("pull", "org/repo").code == 0
    requests = hub.requests
    assert typed("run", "org/repo", *RUN).code == 0 and hub.requests == requests
