"""The ways in which published files name and lay out one model."""

import numpy as np
import pytest

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.formats.tensor import Tensor
from dunnock.models.summary import summarize
from tests import gguf_files, logits
from tests.models import states
from tests.models.test_families import build, edit_config, edit_tensors
from tests.tiny import tiny_model

TOKENS = logits.TOKENS[:40]


def hidden(source):
    return states.from_dunnock(source, [TOKENS])[1][0]


def edit_gguf(folder, change):
    """The folder as a GGUF, whose keys and tensors `change` alters in place."""
    write_gguf(folder, folder / "ours.gguf", "F32")
    checkpoint = open_checkpoint(folder / "ours.gguf")
    keys = {
        k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in checkpoint.metadata.items()
    }
    tensors = {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}
    change(keys, tensors)
    return gguf_files.write(folder / "theirs.gguf", keys, tensors)


def test_rows_and_columns_are_picked_as_they_are_read():
    values, order = np.arange(35, dtype=np.float32).reshape(7, 5), np.array([4, 0, 1, 2, 3])
    tensor = Tensor.of("t", values).converted("F16")
    pairs = [(tensor.picked(order), values[order]), (tensor.transposed(), values.T)]
    for lazy, expected in [*pairs, (tensor.picked_columns(order), values[:, order])]:
        for start, stop in [(0, 5), (1, 4), (2, 2)]:
            assert lazy.read(start, stop).view("f2").tolist() == expected[start:stop].tolist()


def test_older_names_and_pretraining_heads(tmp_path):
    expected = hidden(tiny_model(tmp_path, "bert"))

    def older(tensors):
        def rename(name):
            return "bert." + name.replace("Norm.weight", "Norm.gamma").replace(
                "Norm.bias", "Norm.beta"
            )

        unused = {
            "cls.predictions.bias": np.ones(320, "f4"),
            "bert.embeddings.position_ids": np.arange(512),
        }
        return {rename(name): value for name, value in tensors.items()} | unused

    np.testing.assert_array_equal(hidden(edit_tensors(tmp_path, older)), expected)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_checkpoint_loads_its_language_model(tmp_path, prefix):
    expected = logits.from_dunnock(tiny_model(tmp_path, "lfm2", tie_word_embeddings=True))
    text = open_checkpoint(tmp_path).json("config.json")
    (tmp_path / "config.json").write_text("{}")
    edit_config(tmp_path, {"model_type": "lfm2_vl", "text_config": text})
    tower = {"model.vision_tower.norm.weight": np.ones(4, "f4")}
    edit_tensors(tmp_path, lambda t: {k.replace("model.", prefix): v for k, v in t.items()} | tower)
    np.testing.assert_array_equal(logits.from_dunnock(tmp_path), expected)


def test_qwen35_with_joined_matrices_and_a_layer_that_predicts_further(tmp_path):
    def change(keys, tensors):
        keys |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
        tensors["blk.4.nextn.enorm.weight"] = np.ones(64, "f4")
        tensors["blk.4.ids"] = 26, (8,), bytes(32)
        for joined, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            halves = [tensors.pop(f"blk.1.{part}.weight") for part in parts]
            tensors[f"blk.1.{joined}.weight"] = np.concatenate(halves)

    path = edit_gguf(tiny_model(tmp_path, "qwen35"), change)
    np.testing.assert_allclose(logits.from_dunnock(path), logits.from_dunnock(tmp_path), atol=2e-4)
    write_gguf(path, tmp_path / "again.gguf", "Q8_0")
    kinds = {name: t.kind for name, t in open_checkpoint(tmp_path / "again.gguf").tensors.items()}
    assert kinds["blk.4.nextn.enorm.weight"] == kinds["blk.0.ssm_conv1d.weight"] == "F32"
    assert kinds["blk.4.ids"] == "I32"


def granite_named_hybrid(folder, **changes):
    """A dense Granite with the keys that llama.cpp's converter writes for the hybrids."""
    ssm = {"conv_kernel": 4, "state_size": 8, "group_count": 1, "time_step_rank": 2}
    own = {f"ssm.{key}": value for key, value in (ssm | {"inner_size": 128}).items()}
    own |= {"attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True, "expert_count": 0}
    own |= {"expert_used_count": 0, "expert_shared_feed_forward_length": 96}

    def change(keys, tensors):
        for key in [key for key in keys if key.startswith("granite.")]:
            keys[key.replace("granite", "granitehybrid")] = keys.pop(key)
        keys["general.architecture"] = "granitehybrid"
        keys |= {f"granitehybrid.{key}": value for key, value in (own | changes).items()}

    return edit_gguf(tiny_model(folder, "granite"), change)


def test_a_dense_granite_under_the_name_of_the_hybrids(tmp_path):
    write_gguf(path := granite_named_hybrid(tmp_path), again := tmp_path / "again.gguf", "F32")
    for source in (path, again):
        np.testing.assert_allclose(hidden(source), hidden(tmp_path), atol=2e-4)


def test_a_granite_that_counts_experts_and_has_none_is_refused(tmp_path):
    with pytest.raises(UnsupportedModel, match="expert_count"):
        build(granite_named_hybrid(tmp_path, expert_count=8))


def test_gemma4_passes_over_the_keys_and_values_of_layers_that_share(tmp_path):
    expected = hidden(tiny_model(tmp_path, "gemma4"))
    parts = ("k_proj", "v_proj", "k_norm")
    stale = {f"model.layers.3.self_attn.{part}.weight": np.ones(4, "f4") for part in parts}
    np.testing.assert_array_equal(hidden(edit_tensors(tmp_path, lambda t: t | stale)), expected)
    assert summarize(open_checkpoint(tmp_path)).kv_bytes_per_token == 2 * 2 * 2 * 64


@pytest.mark.parametrize("name", ["gemma3", "llama3"])
def test_the_summary_counts_the_tensors_that_a_folder_holds(tmp_path, name):
    """As GGUF, Gemma's norms would be float32, and Llama 3 would have a tensor for RoPE."""
    folder = tiny_model(tmp_path, **logits.PORTABLE[name])
    edit_tensors(folder, lambda tensors: {k: v.astype("f2") for k, v in tensors.items()})
    checkpoint = open_checkpoint(folder)
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    summary = summarize(checkpoint)
    assert (summary.parameters, summary.tensor_types) == (size // 2, {"F16": size})


def test_a_window_as_long_as_the_context_is_no_window(tmp_path):
    network = build(tiny_model(tmp_path, "phi3", sliding_window=512))
    assert (len(network.caches), network.states) == (2, ())


@pytest.mark.parametrize(("name", "count"), [("Reward", 1), ("ProcessReward", 2)])
def test_qwen2_reward_heads(tmp_path, name, count):
    random = np.random.default_rng(0)
    shapes = {"0.weight": (64, 64), "0.bias": (64,), "2.weight": (count, 64), "2.bias": (count,)}
    head = {f"score.{key}": random.standard_normal(shape, "f4") for key, shape in shapes.items()}
    tiny_model(tmp_path, "qwen2", architectures=[f"Qwen2For{name}Model"], pad_token_id=0)
    network, [x] = states.from_dunnock(edit_tensors(tmp_path, lambda t: t | head), [TOKENS])
    first, first_bias, second, second_bias = head.values()
    expected = np.maximum(x @ first.T + first_bias, 0) @ second.T + second_bias
    actual = states.classified(network.classifier, x)
    np.testing.assert_allclose(actual, expected if count == 2 else expected[-1], atol=1e-3)
    assert (network.head, network.classifier.padding) == (None, 0)


def test_a_gguf_that_has_lost_the_axis_of_single_rows(tmp_path):
    ranker = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    tiny_model(tmp_path, "bert", type_vocab_size=1, **ranker)
    path = edit_gguf(
        tmp_path, lambda _, t: t.update({k: v[0] for k, v in t.items() if v.shape == (1, 64)})
    )
    np.testing.assert_array_equal(hidden(path), hidden(tmp_path))
    assert build(path).classifier.layers[-1].weight.shape == (1, 64)


def test_a_classifier_needs_all_its_layers(tmp_path, caplog):
    tiny_model(tmp_path, "bert", architectures=["BertForSequenceClassification"])
    path = edit_gguf(tmp_path, lambda _, t: [t.pop(f"cls.{end}") for end in ("weight", "bias")])
    assert len(build(path).classifier.layers) == 1
    assert "no pooler layer" in caplog.text
    edit_tensors(tmp_path, lambda t: {k: v for k, v in t.items() if "pooler" not in k})
    with pytest.raises(BadModel, match=r"pooler\.dense\.weight"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"is_causal": True}),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}),
        ("granitehybrid", {"layer_types": ["mamba", "sliding_attention", "mamba"]}),
        ("granitehybrid", {"position_embedding_type": "alibi"}),
        ("granitehybrid", {"mamba_n_groups": 2}),
        ("granitehybrid", {"time_step_limit": [0.0, 0.1]}),
        ("qwen35", {"attn_output_gate": False}),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused(tmp_path, family, changes):
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        build(edit_config(tiny_model(tmp_path, family), changes))
