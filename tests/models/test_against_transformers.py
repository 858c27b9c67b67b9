import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock.export.quantize import write_gguf
from tests import logits
from tests.models.made import SIZES, made
from tests.tiny import tiny_model

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("backend", logits.BACKENDS)]
MODELS = logits.PORTABLE | logits.OURS_ALONE | logits.INEXPRESSIBLE
_TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= _TEXT | {"sliding_window": 24, "num_hidden_layers": 4}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "num_key_value_heads": 2}
SAVED = {
    "Qwen3_5ForConditionalGeneration": {
        "text_config": _TEXT | _DELTA,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": _GEMMA | {"query_pre_attn_scalar": 32},
        "vision_config": _VISION,
    },
    "Gemma4ForConditionalGeneration": {
        "text_config": _GEMMA
        | {
            "global_head_dim": 64,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 320,
        },
        "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8},
    },
    "Mistral3ForConditionalGeneration": {
        "text_config": _TEXT | {"model_type": "ministral3"},
        "vision_config": _VISION | {"model_type": "pixtral"},
        "image_token_index": 0,
    },
    "GraniteMoeHybridForCausalLM": SIZES
    | {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 2,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.3,
    },
    "GptOssForCausalLM": _TEXT | _LOCAL_EXPERTS | {"sliding_window": 24},
    "GraniteMoeSharedForCausalLM": SIZES | _LOCAL_EXPERTS | {"shared_intermediate_size": 32},
    "GraniteMoeHybridForCausalLM with Mamba": SIZES
    | _LOCAL_EXPERTS
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16}
    | {"shared_intermediate_size": 32, "attention_multiplier": 0.1},
    "Lfm2MoeForCausalLM": SIZES
    | _EXPERTS
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_key_value_heads": 2},
    "MixtralForCausalLM": SIZES | _LOCAL_EXPERTS,
    "Qwen3MoeForCausalLM": _TEXT | _EXPERTS,
}
SAVED["Qwen3_5MoeForConditionalGeneration"] = SAVED["Qwen3_5ForConditionalGeneration"] | {
    "text_config": _TEXT | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}
}
_GEMMA4 = SAVED["Gemma4ForConditionalGeneration"]
SAVED["Gemma4ForConditionalGeneration with experts"] = _GEMMA4 | {
    "text_config": _GEMMA4["text_config"]
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
}


def assert_agrees(folder, backend):
    actual = logits.from_dunnock(folder, backend=backend)
    np.testing.assert_allclose(actual, logits.from_transformers(folder), atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("name", MODELS)
def test_random_models(tmp_path, name, backend):
    assert_agrees(tiny_model(tmp_path, **MODELS[name]), backend)


@pytest.mark.parametrize("family", ["gemma4", "ministral3", "smollm3"])
def test_null_rope_parameters_are_the_familys_own(tmp_path, family, backend):
    assert_agrees(tiny_model(tmp_path, family, rope_parameters=None), backend)


def test_a_stored_head_that_differs_from_the_tied_embeddings(tmp_path, backend):
    path = tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, path, metadata={"format": "pt"})
    assert_agrees(tmp_path, backend)


def test_shards_as_transformers_saves_them(tmp_path, backend):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny_model(tmp_path, **MODELS["qwen3-yarn-older"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_agrees(folder, backend)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name, backend):
    tokens = logits.prose(name)
    actual = logits.from_dunnock(name, tokens, backend)
    assert logits.mean_kl(logits.from_transformers(name, tokens), actual) < 1e-6


def test_longrope_is_short_within_the_original_length(tmp_path, backend):
    folder, tokens = tiny_model(tmp_path, **MODELS["phi4-long"]), logits.TOKENS[:64]
    expected = logits.from_transformers(folder, tokens)
    write_gguf(folder, path := tmp_path / "model.gguf", "F32")
    for source in (folder, path):
        actual = logits.from_dunnock(source, tokens, backend, max_model_len=64)
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert (
        abs(logits.from_dunnock(folder, tokens, backend, max_model_len=65) - expected).max() > 0.1
    )


@pytest.mark.parametrize("name", SAVED)
def test_models_as_transformers_saves_them(tmp_path, name, backend):
    import torch

    model = made(tmp_path, name.split()[0], **SAVED[name])
    expected = model(input_ids=torch.tensor([logits.TOKENS]), use_cache=False).logits[0]
    write_gguf(tmp_path, path := tmp_path / "model.gguf", "F32")
    for source in (tmp_path, path):
        np.testing.assert_allclose(
            logits.from_dunnock(source, backend=backend), expected, atol=2e-4
        )
