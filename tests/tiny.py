"""Small random models, written as Hugging Face folders without PyTorch."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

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
_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}


def tiny_model(folder, family="llama", seed=0, **config_overrides):
    """Write a float32 model with a byte-level BPE tokenizer of 320 tokens, and return its folder.

    `family` is llama, mistral, qwen2 or qwen3. The overrides are keys of config.json.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        "model_type": family,
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **({} if "rope_parameters" in config_overrides else {"rope_theta": 50000.0}),
        **({"head_dim": 32} if family == "qwen3" else {}),
        **({"sliding_window": None} if family == "mistral" else {}),
        **config_overrides,
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    files = {"config": config, "tokenizer": _tokenizer(), "tokenizer_config": settings}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(_weights(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _weights(config, seed):
    random = np.random.default_rng(seed)
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    weights = {}

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        weights[f"{name}.weight"] = normal(outputs, inputs) * (gain * inputs**-0.5)
        if bias:
            weights[f"{name}.bias"] = 0.3 * normal(outputs)

    def norm(name, count):
        weights[f"{name}.weight"] = 1 + 0.2 * normal(count)

    linear("model.embed_tokens", config["vocab_size"], width, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer, bias = f"model.layers.{index}", config.get("attention_bias")
        for name, outputs in {"q": queries, "k": keys, "v": keys}.items():
            linear(f"{layer}.self_attn.{name}_proj", outputs, width, bias or family == "qwen2")
        linear(f"{layer}.self_attn.o_proj", width, queries, bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", size)
            norm(f"{layer}.self_attn.k_norm", size)
        linear(f"{layer}.mlp.gate_proj", inner, width, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", inner, width, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", width, inner, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", width)
        norm(f"{layer}.post_attention_layernorm", width)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width, gain=2.0)
    return weights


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
