import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock.errors import BadModel, InvalidRequest, ModelLoaderError, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.ops import Heads, Rope
from dunnock.models.registry import build_network
from tests import gguf_files, logits
from tests.tiny import tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def build(source, **options):
    return build_network(open_checkpoint(source), **options)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    save_file({name: value.copy() for name, value in tensors.items() if value is not None}, path)
    return folder


@pytest.fixture(scope="module")
def gguf_parts(tmp_path_factory):
    """The settings and tensors of a sound GGUF file."""
    folder = tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    write_gguf(folder, folder / "model.gguf", "F32")
    checkpoint = open_checkpoint(folder / "model.gguf")
    metadata = {k: v for k, v in checkpoint.metadata.items() if not k.startswith("tokenizer.")}
    return metadata, {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"factor": 2.0}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
def test_a_config_that_is_not_handled_is_refused_by_name(tmp_path, changes, name):
    with pytest.raises(UnsupportedModel, match=name):
        build(edit_config(tiny_model(tmp_path), changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, r"weight' has shape \[64, 64\].*\[128, 128\]"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"vocab_size": 321}, "embed_tokens"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**7}, "lacks tensor 'model.layers.2"),
        ({"head_dim": 15}, "even"),
        ({"max_position_embeddings": 2**40}, "max_position_embeddings"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_theta": 1}, "theta"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"attention_bias": True}, "lacks tensor .*q_proj.bias"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_does_not_fit_is_damage(tmp_path, changes, cause):
    with pytest.raises(BadModel, match=cause):
        build(edit_config(tiny_model(tmp_path), changes))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"lm_head.weight": None}, BadModel, "lacks tensor 'lm_head.weight'"),
        ({"model.norm.weight": np.ones(63, "f4")}, BadModel, r"shape \[63\]"),
        ({"model.norm.weight": np.ones(64, "i1")}, UnsupportedModel, "type I8"),
        ({"model.norm.bias": np.ones(64, "f4")}, UnsupportedModel, "model.norm.bias"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, changes, error, cause):
    with pytest.raises(error, match=cause):
        build(edit_tensors(tiny_model(tmp_path), lambda tensors: tensors | changes))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "mamba"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count"),
        ({"llama.nextn_predict_layers": 1}, {}, "llama.nextn_predict_layers"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.head_count": [4, 2]}, {}, "llama.attention.head_count"),
        ({"llama.attention.value_length": 8}, {}, "llama.attention.value_length"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count"),
        ({}, {"rope_factors_long.weight": np.ones(8)}, "rope_factors_long"),
        ({}, {"output.weight": (15, (1, 256), bytes(292))}, "type Q8_K"),
    ],
)
def test_a_gguf_that_is_not_handled_is_refused_by_name(tmp_path, gguf_parts, keys, tensors, cause):
    path = gguf_files.write(tmp_path / "m.gguf", gguf_parts[0] | keys, gguf_parts[1] | tensors)
    with pytest.raises(UnsupportedModel, match=cause):
        build(path)


def test_a_gguf_with_only_the_keys_of_older_converters(tmp_path, gguf_parts):
    newer = ("key_length", "value_length", "vocab_size", "freq_base")
    keys = {key: value for key, value in gguf_parts[0].items() if not key.endswith(newer)}
    keys |= {"llama.expert_count": 0, "llama.rope.scale_linear": 2.0}
    network = build(gguf_files.write(tmp_path / "m.gguf", keys, gguf_parts[1]))
    assert (network.vocabulary, network.caches[0].size) == (320, 16)
    expected = 10_000 ** -(np.arange(8) / 8) / 2
    np.testing.assert_allclose(network.caches[0].rope.frequencies, expected, rtol=1e-6)


def test_any_value_of_any_setting_builds_or_gives_a_typed_error(tmp_path, gguf_parts):
    odd = [0, 1, 3, 2**24, 2**32 - 1, -1.0, 1e-40, 1e38, float("inf"), True, "x", [1], [[1]]]
    folder = tiny_model(tmp_path, "qwen3", use_sliding_window=True, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    llama3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    yarn = YARN | {"beta_fast": 32, "mscale": 1, "mscale_all_dim": 1, "truncate": True}
    more = ["sliding_window", "layer_types", "max_window_layers", "rope_scaling", "attention_bias"]
    keys = gguf_parts[0] | {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}

    def sources():
        for value in [*odd, None, {"a": 1}, 10**400, 1e-320]:
            changes = [{key: value} for key in [*config, *more]]
            changes += [{"rope_scaling": t | {key: value}} for t in (llama3, yarn) for key in t]
            for change in changes:
                (folder / "config.json").write_text(json.dumps(config | change))
                yield folder
        for value in odd:
            for key in [*keys, "llama.attention.sliding_window"]:
                yield gguf_files.write(tmp_path / "m.gguf", keys | {key: value}, gguf_parts[1])

    built = 0
    for source in sources():
        try:
            network = build(source)
        except ModelLoaderError:
            continue
        built += 1
        assert np.isfinite(network.parts(Rope)[0].table(np.arange(4))).all()
    assert built > 100


@pytest.mark.parametrize(
    "name",
    [
        "qwen35",
        "gemma2",
        "gemma4",
        "lfm2",
        "phi4-long",
        "granite",
        "granitehybrid",
        "gemma4moe",
        "gpt-oss-truncated",
        "smollm3",
        "ministral3",
        "gpt2",
        "bert",
    ],
)
def test_odd_settings_in_each_family_build_or_give_a_typed_error(tmp_path, name):
    head = {"family": "bert", "architectures": ["BertForSequenceClassification"]}
    folder = tiny_model(tmp_path, **logits.PORTABLE.get(name, head))
    write_gguf(folder, tmp_path / "m.gguf", "F32")
    config, sound = open_checkpoint(folder), open_checkpoint(tmp_path / "m.gguf")
    settings, header = config.json("config.json"), sound.headers[0]

    def checkpoints(value):
        for key in settings:
            (folder / "config.json").write_text(json.dumps(settings | {key: value}))
            yield config
        for key in sound.metadata:
            if not key.startswith(("tokenizer.", "general.")):
                changed = replace(header, metadata={**header.metadata, key: value})
                yield replace(sound, headers=(changed,))

    built = 0
    for value in (0, 3, "x", [[1]], None):
        for checkpoint in checkpoints(value):
            with suppress(ModelLoaderError):
                built += build_network(checkpoint).width == 64
    assert built > 10


def test_each_layer_type_has_its_own_theta(tmp_path):
    thetas = {"full_attention": {"rope_theta": 256.0}, "sliding_attention": {"rope_theta": 6561.0}}
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    layers = {"num_hidden_layers": 3, "layer_types": types, "use_sliding_window": True}
    layers |= {"sliding_window": 24}
    network = build(tiny_model(tmp_path, "qwen2", rope_parameters=thetas, **layers))
    layers = network.parts(Heads)
    assert [heads.window for heads in layers] == [24, None, 24]
    assert [1 / heads.rope.frequencies[1] for heads in layers] == pytest.approx([3, 2, 3])
    assert len(network.parts(Rope)) == 2


def test_a_null_theta_is_the_familys_own(tmp_path):
    network = build(tiny_model(tmp_path, "smollm3", rope_theta=None))
    assert 1 / network.caches[0].rope.frequencies[4] == pytest.approx(2e6**0.5)


def test_scaling_added_to_a_current_config_keeps_its_theta(tmp_path):
    current = {"rope_type": "default", "rope_theta": 256.0}
    added = {"type": "linear", "factor": 4}
    network = build(tiny_model(tmp_path, rope_parameters=current, rope_scaling=added))
    assert network.caches[0].rope.frequencies[:2].tolist() == [1 / 4, 1 / 8]


@pytest.mark.parametrize("stored", [None, 1, -1], ids=["absent", "a copy", "different"])
def test_tied_embeddings_are_one_tensor_unless_the_stored_head_differs(tmp_path, stored):
    def add_head(tensors):
        return tensors | {
            "lm_head.weight": stored and stored * tensors["model.embed_tokens.weight"]
        }

    folder = edit_tensors(tiny_model(tmp_path, tie_word_embeddings=True), add_head)
    network = build(folder, precision="q8_0")
    assert (network.head.weight is network.body.embedding.tokens) == (stored != -1)


def test_a_model_saved_without_its_head(tmp_path):
    def strip(tensors):
        body = {k.removeprefix("model."): v for k, v in tensors.items() if k != "lm_head.weight"}
        return body | {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")}

    assert build(edit_tensors(tiny_model(tmp_path), strip)).head is None


def test_precision_converts_only_what_shrinks_and_fits(tmp_path):
    folder = tiny_model(tmp_path, intermediate_size=48)

    def kinds(source, precision):
        mlp = build(source, precision=precision).body.layers[0].mlp.block
        return mlp.up.weight.kind, mlp.down.weight.kind

    assert kinds(folder, "auto") == kinds(folder, "f32") == ("F32", "F32")
    assert kinds(folder, "bf16") == ("BF16", "BF16")
    assert kinds(folder, "q8_0") == ("Q8_0", "F32")
    write_gguf(folder, path := tmp_path / "m.gguf", "Q5_0")
    assert kinds(path, "q8_0") == ("Q5_0", "F32")
    assert kinds(path, "q4_0") == ("Q4_0", "F32")
    with pytest.raises(InvalidRequest, match="q3_k"):
        build(folder, precision="q3_k")


def test_max_model_len(tmp_path):
    folder = tiny_model(tmp_path)
    assert build(folder).max_length == build(folder, max_model_len=512).max_length == 512
    assert build(folder, max_model_len=100).max_length == 100
    for length in (0, 513):
        with pytest.raises(InvalidRequest, match="1 to 512"):
            build(folder, max_model_len=length)
    assert build(edit_config(folder, {"rope_scaling": YARN})).max_length == 2048


def test_any_range_of_a_ggufs_query_rows_is_in_the_original_order(tmp_path):
    folder = tiny_model(tmp_path)
    write_gguf(folder, tmp_path / "m.gguf", "F32")
    original, read_back = (
        build(source).body.layers[0].mixer.block.query.weight
        for source in (folder, tmp_path / "m.gguf")
    )
    for rows in [(0, 64), (0, 1), (5, 7), (15, 17), (16, 32), (31, 64), (8, 8)]:
        np.testing.assert_array_equal(read_back.read(*rows), original.read(*rows))
