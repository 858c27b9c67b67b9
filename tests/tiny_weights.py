"""Random tensors under transformers' names, with norms and biases that are not trivial."""

import numpy as np


class _Tensors(dict):
    def __init__(self, seed, norm_mean):
        self._random, self._norm_mean = np.random.default_rng(seed), norm_mean

    def normal(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def linear(self, name, outputs, inputs, bias=False, gain=1.0):
        self[f"{name}.weight"] = self.normal(outputs, inputs) * (gain * inputs**-0.5)
        if bias:
            self[f"{name}.bias"] = 0.3 * self.normal(outputs)

    def stack(self, name, count, outputs, inputs, gain=1.0):
        self[name] = self.normal(count, outputs, inputs) * (gain * inputs**-0.5)

    def norm(self, name, count, bias=False):
        self[f"{name}.weight"] = self._norm_mean + 0.2 * self.normal(count)
        if bias:
            self[f"{name}.bias"] = 0.2 * self.normal(count)


def random_weights(family, config, seed):
    tensors = _Tensors(seed, 0 if family in ("gemma2", "gemma3", "qwen35") else 1)
    {"gpt2": _gpt2, "bert": _bert}.get(family, _decoder)(tensors, family, config)
    return dict(tensors)


def _labels(config):
    return len(config.get("id2label", "01"))


def _decoder(t, family, config):
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    t.linear("model.embed_tokens", config["vocab_size"], width, gain=2.0)
    for index in range(depth):
        layer, kind = f"model.layers.{index}", (config.get("layer_types") or [""] * depth)[index]
        shared = index >= depth - config.get("num_kv_shared_layers", 0)
        if kind == "linear_attention":
            _delta_net(t, f"{layer}.linear_attn", config)
        elif kind == "mamba":
            _mamba(t, f"{layer}.mamba", config)
        elif kind == "conv":
            _convolution(t, f"{layer}.conv", config)
        else:
            _attention(t, f"{layer}.self_attn", family, config, kind, shared)
        inner = config["intermediate_size"] * (1 + (shared and config["use_double_wide_mlp"]))
        ups, down = {"mlp.gate_proj": inner, "mlp.up_proj": inner}, "mlp.down_proj"
        norms = ["input_layernorm", "post_attention_layernorm"]
        if family == "phi3":
            ups = {"mlp.gate_up_proj": 2 * inner}
        elif family == "lfm2":
            ups, down = {"feed_forward.w1": inner, "feed_forward.w3": inner}, "feed_forward.w2"
            norms = ["operator_norm", "ffn_norm"]
        elif family.startswith("gemma"):
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        dense = [*range(config.get("num_dense_layers", 0)), *config.get("mlp_only_layers", [])]
        routed = config.get("num_experts", config.get("num_local_experts")) and index not in dense
        if routed:
            _mixture(t, layer, family, config)
        if inner_shared := config.get("shared_intermediate_size"):
            t.linear(f"{layer}.shared_mlp.input_linear", 2 * inner_shared, width)
            t.linear(f"{layer}.shared_mlp.output_linear", width, inner_shared)
        elif not routed or family == "gemma4":
            for name, outputs in ups.items():
                t.linear(f"{layer}.{name}", outputs, width, config.get("mlp_bias"))
            t.linear(f"{layer}.{down}", width, inner, config.get("mlp_bias"))
        for name in norms:
            t.norm(f"{layer}.{name}", width)
    t.norm("model.embedding_norm" if family == "lfm2" else "model.norm", width)
    if family == "gemma4":
        _layer_inputs(t, config)
    if (name := config["architectures"][0]).endswith("Classification"):
        t.linear("score", _labels(config), width, bias="Token" in name)
    elif not config["tie_word_embeddings"]:
        t.linear("lm_head", config["vocab_size"], width, gain=2.0)


def _attention(t, name, family, config, kind, shared):
    width, bias, lfm2 = config["hidden_size"], config.get("attention_bias"), family == "lfm2"
    size = config.get("head_dim") or width // config["num_attention_heads"]
    kv_count, whole = config["num_key_value_heads"], family == "gemma4" and kind == "full_attention"
    if whole:
        size, kv_count = (
            config["global_head_dim"],
            config.get("num_global_key_value_heads", kv_count),
        )
    queries, keys = size * config["num_attention_heads"], size * kv_count
    parts = {"q": queries * (1 + (family == "qwen35"))} | ({} if shared else {"k": keys, "v": keys})
    if whole and config.get("attention_k_eq_v"):
        parts.pop("v", None)
    for part, outputs in ({"qkv": sum(parts.values())} if family == "phi3" else parts).items():
        t.linear(f"{name}.{part}_proj", outputs, width, bias or family == "qwen2")
    t.linear(f"{name}.{'out' if lfm2 else 'o'}_proj", width, queries, bias)
    if family in ("qwen3", "qwen35", "gemma3", "gemma4", "lfm2"):
        for part in "q" if shared else "qk":
            t.norm(f"{name}.{part}_{'layernorm' if lfm2 else 'norm'}", size)
    if family == "gpt-oss":
        t[f"{name}.sinks"] = 1 + t.normal(config["num_attention_heads"])
    if family == "gemma4":  # its scores have no other scale
        t[f"{name}.q_norm.weight"] *= size**-0.5


def _mixture(t, layer, family, config):
    """Each family's experts are laid out as in its published files."""
    width, count = config["hidden_size"], config.get("num_experts") or config["num_local_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]

    def mlp(name, inner, parts=("gate_proj", "up_proj", "down_proj")):
        for part, shape in zip(parts, [(inner, width)] * 2 + [(width, inner)], strict=True):
            t.linear(f"{name}.{part}", *shape)

    def stacks(gate_up, down, gain=1.0):
        t.stack(f"{layer}.{gate_up}", count, 2 * inner, width, gain)
        t.stack(f"{layer}.{down}", count, width, inner, gain**-2)

    if family in ("mixtral", "qwen3", "lfm2"):
        block = {"mixtral": "block_sparse_moe", "qwen3": "mlp", "lfm2": "feed_forward"}[family]
        router, parts = f"{block}.gate", [] if family == "qwen3" else [("w1", "w3", "w2")]
        for expert in range(count):
            mlp(f"{layer}.{block}.experts.{expert}", inner, *parts)
        if family == "lfm2" and config.get("use_expert_bias", True):
            t[f"{layer}.{block}.expert_bias"] = 0.2 * t.normal(count)
    elif family == "qwen35":
        router = "mlp.gate"
        stacks("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
        mlp(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"])
        t.linear(f"{layer}.mlp.shared_expert_gate", 1, width)
    elif family == "gemma4":
        router = "router.proj"
        stacks("experts.gate_up_proj", "experts.down_proj")
        t[f"{layer}.router.scale"] = 8 + t.normal(width)
        t[f"{layer}.router.per_expert_scale"] = 1 + 0.3 * t.normal(count)
        for name in ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
            t.norm(f"{layer}.{name}", width)
        t.norm(f"{layer}.pre_feedforward_layernorm_2", width)
    elif family == "gpt-oss":
        router, names = "mlp.router", ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
        stacks(*names, gain=3.0)  # so that some values reach the activation's limit
        for name in (f"{layer}.{name}" for name in names):
            t[f"{name}_bias"] = 0.3 * t.normal(*t[name].shape[:2])
            t[name] = t[name].swapaxes(1, 2).copy()
    else:
        router = "block_sparse_moe.router.layer"
        stacks("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")
    t.linear(f"{layer}.{router}", count, width, bias=family == "gpt-oss")


def _mamba(t, name, config):
    width, count, bias = config["hidden_size"], config["mamba_n_heads"], "mamba_proj_bias" in config
    inner = config["mamba_expand"] * width
    mixed = inner + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    t.linear(f"{name}.in_proj", inner + mixed + count, width, bias)
    t.linear(f"{name}.conv1d", mixed, config["mamba_d_conv"], config.get("mamba_conv_bias", True))
    t[f"{name}.conv1d.weight"] = t[f"{name}.conv1d.weight"][:, None].copy()
    t[f"{name}.A_log"], t[f"{name}.dt_bias"] = t.normal(count) - 2, t.normal(count)
    t[f"{name}.D"] = t.normal(count)
    t.norm(f"{name}.norm", inner)
    t.linear(f"{name}.out_proj", width, inner, bias)


def _delta_net(t, name, config):
    width, count = config["hidden_size"], config["linear_num_value_heads"]
    values = count * config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, outputs in {"qkv": mixed, "z": values, "a": count, "b": count}.items():
        t.linear(f"{name}.in_proj_{part}", outputs, width)
    t[f"{name}.conv1d.weight"] = 0.5 * t.normal(mixed, 1, config["linear_conv_kernel_dim"])
    t[f"{name}.A_log"], t[f"{name}.dt_bias"] = t.normal(count) - 2, t.normal(count)
    t[f"{name}.norm.weight"] = 1 + 0.2 * t.normal(config["linear_value_head_dim"])
    t.linear(f"{name}.out_proj", width, values)


def _convolution(t, name, config):
    width, bias = config["hidden_size"], config.get("conv_bias")
    t.linear(f"{name}.in_proj", 3 * width, width, bias)
    t.linear(f"{name}.conv", width, config["conv_L_cache"], bias)
    t[f"{name}.conv.weight"] = t[f"{name}.conv.weight"][:, None].copy()
    t.linear(f"{name}.out_proj", width, width, bias)


def _layer_inputs(t, config):
    width, size = config["hidden_size"], config["hidden_size_per_layer_input"]
    layers = [f"model.layers.{index}" for index in range(config["num_hidden_layers"])]
    for layer in layers:
        t[f"{layer}.layer_scalar"] = 0.8 + 0.1 * t.normal(1)
    if size:
        t.linear("model.embed_tokens_per_layer", config["vocab_size"], len(layers) * size)
        t.linear("model.per_layer_model_projection", len(layers) * size, width)
        t.norm("model.per_layer_projection_norm", size)
        for layer in layers:
            t.linear(f"{layer}.per_layer_input_gate", size, width)
            t.linear(f"{layer}.per_layer_projection", width, size)
            t.norm(f"{layer}.post_per_layer_input_norm", width)


def _gpt2(t, family, config):
    width = config["n_embd"]
    t.linear("transformer.wte", config["vocab_size"], width, gain=2.0)
    t.linear("transformer.wpe", config["n_positions"], width)
    shapes = {
        "attn.c_attn": (3, 1),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (4, 1),
        "mlp.c_proj": (1, 4),
    }
    for index in range(config["n_layer"]):
        layer = f"transformer.h.{index}"
        for name, (outputs, inputs) in shapes.items():
            t.linear(f"{layer}.{name}", outputs * width, inputs * width, bias=True)
            t[f"{layer}.{name}.weight"] = t[f"{layer}.{name}.weight"].T.copy()
        t.norm(f"{layer}.ln_1", width, bias=True)
        t.norm(f"{layer}.ln_2", width, bias=True)
    t.norm("transformer.ln_f", width, bias=True)


def _bert(t, family, config):
    width, inner, name = (
        config["hidden_size"],
        config["intermediate_size"],
        config["architectures"][0],
    )
    body = "" if name == "BertModel" else "bert."
    tables = {
        "word": "vocab_size",
        "position": "max_position_embeddings",
        "token_type": "type_vocab_size",
    }
    for table, key in tables.items():
        t.linear(f"{body}embeddings.{table}_embeddings", config[key], width)
    t.norm(f"{body}embeddings.LayerNorm", width, bias=True)
    for index in range(config["num_hidden_layers"]):
        layer = f"{body}encoder.layer.{index}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            t.linear(f"{layer}.attention.{part}", width, width, bias=True)
        t.linear(f"{layer}.intermediate.dense", inner, width, bias=True)
        t.linear(f"{layer}.output.dense", width, inner, bias=True)
        t.norm(f"{layer}.attention.output.LayerNorm", width, bias=True)
        t.norm(f"{layer}.output.LayerNorm", width, bias=True)
    t.linear(f"{body}pooler.dense", width, width, bias=True)
    if name.endswith("Classification"):
        t.linear("classifier", _labels(config), width, bias=True)
