"""Small random models, written as Hugging Face folders without PyTorch."""

import json
from functools import cache
from pathlib import Path

from safetensors.numpy import save_file

from tests.tiny_weights import random_weights

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_WORDS = (
    "Hello Ġworld Ġthe Ġand Ġof Ġto Ġis user assistant system Once Ġupon Ġtime ing Ġbird Ġsings "
    "Ġevery Ġmorning"
)
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_GEMMA = {"head_dim": 32, "sliding_window": 24, "tie_word_embeddings": True}
# Each family's class, model_type, and the settings in which it differs from Llama.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", "llama", {}),
    "mistral": ("MistralForCausalLM", "mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", {}),
    "qwen3": ("Qwen3ForCausalLM", "qwen3", {"head_dim": 32}),
    "qwen35": (
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,
            "layer_types": [_LINEAR] * 3 + [_FULL],
            "head_dim": 32,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        "gemma2",
        _GEMMA
        | {
            "num_hidden_layers": 3,
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 3,
            "layer_types": [_SLIDING, _FULL, _SLIDING],
            "query_pre_attn_scalar": 32,
            "rope_local_base_freq": 500.0,
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        "gemma4_text",
        _GEMMA
        | {
            "num_hidden_layers": 4,
            "layer_types": [_SLIDING, _FULL] * 2,
            "global_head_dim": 64,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 320,
            "final_logit_softcapping": 5.0,
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", _FULL, "conv"],
            "block_auto_adjust_ff_dim": False,
            "conv_L_cache": 3,
        },
    ),
    "phi3": ("Phi3ForCausalLM", "phi3", {"pad_token_id": 0}),
    "granite": (
        "GraniteForCausalLM",
        "granite",
        {
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "smollm3": ("SmolLM3ForCausalLM", "smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "ministral3": (
        "Ministral3ForCausalLM",
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": {
                "type": "yarn",
                "rope_theta": 3e3,
                "factor": 16.0,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        "gpt2",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    ),
    "bert": (
        "BertModel",
        "bert",
        {"hidden_act": "gelu", "type_vocab_size": 2, "num_key_value_heads": 4},
    ),
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GRANITE_MOE = _FAMILIES["granite"][2] | _LOCAL_EXPERTS
_FAMILIES |= {
    "mixtral": ("MixtralForCausalLM", "mixtral", _LOCAL_EXPERTS),
    "qwen3moe": (
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    ),
    "qwen35moe": (
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe_text",
        _FAMILIES["qwen35"][2] | _EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "gemma4moe": (
        "Gemma4ForCausalLM",
        "gemma4_text",
        _FAMILIES["gemma4"][2]
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "lfm2moe": (
        "Lfm2MoeForCausalLM",
        "lfm2_moe",
        _FAMILIES["lfm2"][2] | _EXPERTS | {"num_dense_layers": 1, "norm_eps": 1e-5},
    ),
    "granitemoe": ("GraniteMoeForCausalLM", "granitemoe", _GRANITE_MOE),
    "granitehybrid": (
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        _GRANITE_MOE
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "position_embedding_type": "nope",
            "intermediate_size": 32,
            "shared_intermediate_size": 96,
            "mamba_n_heads": 4,
            "mamba_d_head": 32,
            "mamba_n_groups": 1,
            "mamba_d_state": 16,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_chunk_size": 32,
        },
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        "gpt_oss",
        _LOCAL_EXPERTS
        | {
            "head_dim": 32,
            "sliding_window": 24,
            "attention_bias": True,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 64,
                "truncate": False,
            },
        },
    ),
}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def tiny_model(folder, family="llama", seed=0, **config_overrides):
    """Write a float32 model with a byte-level BPE tokenizer of 320 tokens, and return its folder.

    `family` is a key of `_FAMILIES`. qwen35, lfm2 and granitehybrid are hybrids, the Gemmas and
    gpt-oss have a window of 24, and bert is an encoder, with a head if `architectures` asks for
    one. Mixtures have six experts, of which two are active. The overrides are keys of config.json.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    name, model_type, own = _FAMILIES[family]
    config = {"architectures": [name], "model_type": model_type, "vocab_size": 320}
    config |= {"bos_token_id": 1, "eos_token_id": 2} | ({} if family == "gpt2" else _LLAMA) | own
    config |= config_overrides
    family = family.removesuffix("moe")  # the settings tell the rest
    if "rope_parameters" not in config and family not in ("gemma4", "gpt2", "bert"):
        config.setdefault("rope_theta", 50000.0)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    files = {"config": config, "tokenizer": _tokenizer(), "tokenizer_config": settings}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(
        random_weights(family, config, seed),
        folder / "model.safetensors",
        metadata={"format": "pt"},
    )
    return folder


@cache
def _tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    tokens, merges = [*SPECIAL_TOKENS, *alphabet], []
    for word in _WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < 320:
                tokens.append(word[:end])
                merges.append([word[: end - 1], word[end - 1]])
    assert len(tokens) == 320
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytewise = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(SPECIAL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": bytewise,
        "post_processor": None,
        "decoder": bytewise,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
