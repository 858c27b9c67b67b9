"""Towers inside the model's file, with the names, shapes and keys that Ollama 0.24 writes."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock.errors import InvalidRequest
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.formats.ollama_layouts import in_usual_layout
from tests import gguf_files
from tests.library.stores import add_to_ollama
from tests.vision.test_mmproj import top

SIZES = {"block_count": 2, "embedding_length": 32, "attention.head_count": 2, "patch_size": 4}
KEYS = {
    "gemma3": {"vision.image_size": 48, "mm.tokens_per_image": 36},
    "qwen": {"vision.shortest_edge": 256, "vision.longest_edge": 65536}
    | {"vision.spatial_merge_size": 2, "vision.rope.freq_base": 0.0},
}
REPLACEMENTS = {
    "vision_tower.vision_model.embeddings": "v",
    "vision_tower.vision_model": "v",
    "model.visual": "v",
    "multi_modal_projector": "mm",
    "encoder.layers": "blk",
    "blocks": "blk",
    "patch_embed.proj": "patch_embed",
    "projection_weight": "projection.weight",
    "self_attn.out_proj": "attn_output",
    "attn.proj": "attn_out",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
}


def tower_of(folder):
    for name, values in load_file(folder / "model.safetensors").items():
        for old, new in REPLACEMENTS.items():
            name = name.replace(old, new)
        if ".attn.qkv." in name:
            for part, third in zip("qkv", np.split(values, 3), strict=True):
                yield name.replace("attn.qkv", f"attn_{part}"), third
        elif values.ndim == 5:
            yield name, values.reshape(-1, *values.shape[2:])
        elif name.startswith(("v.", "mm.")):
            yield name, values + 1 if "soft_emb_norm" in name else values


@pytest.fixture
def add(seer, store, tmp_path):
    def add(kind, **changes):
        text = open_checkpoint(write_gguf(seer(kind), tmp_path / f"{kind}.gguf", "F32")[0])
        keys = {f"vision.{key}": value for key, value in (SIZES | changes).items()} | KEYS[kind]
        family = text.metadata["general.architecture"]
        metadata = dict(text.metadata) | {f"{family}.{key}": value for key, value in keys.items()}
        tensors = {name: each.floats() for name, each in text.tensors.items()}
        whole = gguf_files.write(tmp_path / "whole", metadata, tensors | dict(tower_of(seer(kind))))
        add_to_ollama(store, "seer/latest", model=whole.read_bytes())

    return add


@pytest.mark.parametrize("kind", KEYS)
def test_it_sees_as_the_folder_does(seer, add, kind, tmp_path):
    add(kind)
    expected = pytest.approx(top(seer(kind)), abs=1e-4)
    assert top("seer") == expected
    assert top(write_gguf("seer", tmp_path / "again.gguf", "F32")[0]) == expected


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("change", [{"patch_size": 0}, {"block_count": 3}, {"patch_size": "4"}])
def test_a_damaged_tower_refuses_only_images(add, kind, change):
    add(kind, **change)
    with pytest.raises(InvalidRequest, match="the model cannot see: seer"):
        top("seer")


def test_qwen3_vl_takes_as_many_embeddings_as_its_tower_gives():
    keys = {"general.architecture": "qwen3vl"}
    keys["qwen3vl.vision.deepstack_visual_indexes"] = np.array([0, 2], np.int32)
    in_usual_layout(keys, {})
    assert keys["qwen3vl.n_deepstack_layers"] == 2
