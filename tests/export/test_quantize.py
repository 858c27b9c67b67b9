import json
import os
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock.errors import BadModel, InvalidRequest, UnsupportedModel
from dunnock.export.mixes import UNIFORM_TYPES
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.sampling.params import read_defaults
from tests import logits
from tests.tiny import tiny_model

MODELS = logits.PORTABLE | logits.OURS_ALONE
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_a_written_file_is_the_same_model(tmp_path, out, caplog, name):
    folder = tiny_model(tmp_path, **MODELS[name])
    write_gguf(folder, out, "F32")
    np.testing.assert_allclose(logits.from_dunnock(out), logits.from_dunnock(folder), atol=1e-4)
    assert ("llama.cpp" in caplog.text) == (name in logits.OURS_ALONE)


@pytest.mark.parametrize("name", logits.INEXPRESSIBLE)
def test_what_gguf_cannot_describe_is_refused(tmp_path, out, name):
    with pytest.raises(UnsupportedModel, match="no way to describe"):
        write_gguf(tiny_model(tmp_path, **logits.INEXPRESSIBLE[name]), out, "F32")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {"attn_logit_softcapping": None}, "without its caps"),
        ("gemma3", {"rope_parameters": {FULL: {}, SLIDING: LINEAR}}, "layers that slide"),
        ("gemma3", {"architectures": ["GemmaForSequenceClassification"]}, "classifier"),
        ("gemma4", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}, "sharing keys"),
        ("phi3", {"head_dim": 8}, "do not add up"),
        ("qwen35", {"layer_types": [FULL] * 4}, "no DeltaNet layer"),
        ("smollm3", {"mlp_bias": True}, "biases"),
        (
            "mistral",
            {"sliding_window": 24, "layer_types": [SLIDING, FULL]}
            | {"rope_parameters": {FULL: {}, SLIDING: LINEAR}},
            "each layer type",
        ),
    ],
)
def test_a_refusal_names_what_the_family_lacks_in_gguf(tmp_path, out, family, changes, cause):
    with pytest.raises(UnsupportedModel, match=f"no way to describe.*{cause}"):
        write_gguf(tiny_model(tmp_path, family, **changes), out, "F32")


@pytest.mark.parametrize("kind", UNIFORM_TYPES)
def test_both_formats_give_the_same_file(tmp_path, out, kind):
    folder = tiny_model(tmp_path, hidden_size=128, intermediate_size=256)
    write_gguf(folder, tmp_path / "f32.gguf", "F32")
    write_gguf(tmp_path / "f32.gguf", tmp_path / "again.gguf", kind)
    write_gguf(folder, out, kind.lower())
    assert out.read_bytes() == (tmp_path / "again.gguf").read_bytes()
    kinds = {(len(t.shape), t.kind) for t in open_checkpoint(out).tensors.values()}
    assert kinds == {(1, "F32"), (2, "Q8_0" if kind == "MXFP4_MOE" else kind)}


def test_the_gguf_package_reads_it(folder, out):
    write_gguf(folder, out, "Q4_0")
    reader = gguf.GGUFReader(out)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    tensor = next(tensor for tensor in reader.tensors if tensor.name == "blk.1.ffn_up.weight")
    original = load_file(folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(tensor.data, gguf.quantize(original, tensor.tensor_type))


def test_rows_that_are_not_whole_blocks(tmp_path, out, caplog):
    write_gguf(tiny_model(tmp_path, "qwen3", intermediate_size=48), out, "Q1_0")
    tensors = open_checkpoint(out).tensors.values()
    kinds = {tensor.columns: tensor.kind for tensor in tensors if tensor.rows > 1}
    assert kinds == {128: "Q1_0", 64: "Q4_0", 48: "F32"}
    assert "written as F32 or Q4_0 instead of Q1_0" in caplog.text


def test_generation_settings_are_kept(folder, out):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    settings |= {"repetition_penalty": 1.1, "eos_token_id": [2, 0], "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    write_gguf(folder, out, "F16")
    written = open_checkpoint(out)
    assert read_defaults(written) == read_defaults(open_checkpoint(folder))
    assert written.metadata["general.sampling.top_k"] == 20
    assert [written.metadata[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [2, 0]


def test_the_input_is_never_overwritten(folder, out, tmp_path):
    write_gguf(folder, out, "F32")
    os.link(out, link := tmp_path / "link.gguf")
    for source, target in [(out, out), (out, link), (folder, folder / "model.safetensors")]:
        before = target.read_bytes()
        with pytest.raises(InvalidRequest, match="part of the model"):
            write_gguf(source, target, "Q8_0")
        assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("value", "error", "cause"), [(np.nan, BadModel, "not finite"), (1e5, InvalidRequest, "BF16")]
)
def test_a_failure_midway_leaves_the_older_file(folder, out, value, error, cause):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][-1, -1] = value
    save_file(tensors, folder / "model.safetensors")
    out.write_text("older")
    with pytest.raises(error, match=f"lm_head.*{cause}"):
        write_gguf(folder, out, "F16")
    assert out.read_text() == "older"
    assert set(out.parent.iterdir()) == {folder, out}


def test_bad_arguments(folder, out):
    with pytest.raises(InvalidRequest, match=r"'IQ2_XS'.*Q8_0"):
        write_gguf(folder, out, "IQ2_XS")
    with pytest.raises(InvalidRequest, match="no folder"):
        write_gguf(folder, out / "inner.gguf", "F16")
    with pytest.raises(InvalidRequest, match="not a file"):
        write_gguf(folder, folder, "F16")


def test_memory_stays_below_one_matrix(tmp_path, out):
    folder = tiny_model(tmp_path, hidden_size=512, intermediate_size=16384, num_hidden_layers=1)
    tracemalloc.start()
    try:
        write_gguf(folder, out, "Q8_0")
        assert tracemalloc.get_traced_memory()[1] < 512 * 16384 * 4
    finally:
        tracemalloc.stop()
