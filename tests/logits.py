"""A prompt's logits, [tokens, vocabulary], from dunnock and from its two oracles."""

import numpy as np

from dunnock import ModelConfig, Tokenizer

BACKENDS = ["reference", "cpu"]
TOKENS = np.random.default_rng(0).integers(3, 320, 96).tolist()  # for tests.tiny's models

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_LAYERS = {"use_sliding_window": True, "sliding_window": 24}
_LONG = {
    "type": "longrope",
    "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1, 2, 3, 5, 8, 13],
}
_PHI4 = {
    "family": "phi3",
    "partial_rotary_factor": 0.75,
    "rope_scaling": _LONG,
    "sliding_window": 512,
}
_GEMMA3_4B = {"family": "gemma3", "layer_types": None, "num_hidden_layers": 7}
_GEMMA4_31B = {"family": "gemma4", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE_SHARED = {"family": "granitemoe", "model_type": "granitemoeshared"}
_GRANITE_SHARED |= {"architectures": ["GraniteMoeSharedForCausalLM"]}
_GRANITE4_DENSE = {"family": "granitehybrid", "num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE4_DENSE |= {"intermediate_size": 96}
_MROPE = {
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
# Overrides for `tiny_model`. TOKENS runs past every window and original length in them.
PORTABLE = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 24},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "llama-linear-older": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 3e3}},
    "llama3-older": {"rope_scaling": _LLAMA3},
    "llama3": {"rope_parameters": _LLAMA3 | {"rope_theta": 3e3}},
    "llama-yarn": {"rope_scaling": _YARN | {"attention_factor": 1.5}},
    "mistral": {"family": "mistral"},
    "qwen2": {"family": "qwen2", "sliding_window": 24, "max_window_layers": 0},
    "qwen2-yarn": {"family": "qwen2", "rope_scaling": _YARN | {"mscale": 2, "mscale_all_dim": 1}},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "qwen3-yarn-older": {"family": "qwen3", "rope_scaling": _YARN},
    "qwen3-yarn": {"family": "qwen3", "rope_parameters": _YARN | {"rope_theta": 3e3}},
    "qwen35": {"family": "qwen35"},
    "qwen35-even": {"family": "qwen35", "linear_num_key_heads": 4, "rope_parameters": _MROPE},
    "qwen35-thirds": {"family": "qwen35", "linear_num_value_heads": 6, "tie_word_embeddings": True},
    "gemma2": {"family": "gemma2"},
    "gemma3": {"family": "gemma3"},
    "gemma3-scaled": _GEMMA3_4B | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3-capped": {"family": "gemma3", "final_logit_softcapping": 3.0},
    "gemma4": {"family": "gemma4"},
    "gemma4-dense": _GEMMA4_31B | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    "lfm2": {"family": "lfm2", "tie_word_embeddings": True},
    "phi3": {"family": "phi3"},
    "phi4-long": _PHI4 | {"original_max_position_embeddings": 64},
    "granite": {"family": "granite"},
    "smollm3": {"family": "smollm3"},
    "ministral3": {"family": "ministral3"},
    "gpt2": {"family": "gpt2"},
    "mixtral": {"family": "mixtral"},
    "qwen3moe": {"family": "qwen3moe"},
    "qwen35moe": {"family": "qwen35moe"},
    "gemma4moe": {"family": "gemma4moe"},
    "lfm2moe": {"family": "lfm2moe", "tie_word_embeddings": True},
    "granitemoe": {"family": "granitemoe", "tie_word_embeddings": True},
    "granitemoe-shared": _GRANITE_SHARED | {"shared_intermediate_size": 32},
    "granitehybrid": {"family": "granitehybrid"},
    "granitehybrid-dense": _GRANITE4_DENSE | {"position_embedding_type": "rope"},
    "granite4-nope": _GRANITE4_DENSE | {"layer_types": ["attention"] * 3},
    "gpt-oss-truncated": {"family": "gpt-oss", "rope_scaling": _YARN | {"truncate": True}},
}
# GGUF holds these, but llama.cpp does not run them.
OURS_ALONE = {
    "mistral-window": {"family": "mistral", "sliding_window": 24},
    "qwen2-window": {"family": "qwen2", **_LAYERS, "max_window_layers": 1},
    "qwen3-betas": {"family": "qwen3", "rope_scaling": _YARN | {"beta_fast": 4, "beta_slow": 0.5}},
    "phi3-window": {"family": "phi3", "sliding_window": 24},
    "smollm3-pattern": {"family": "smollm3", "no_rope_layers": [1, 0, 1, 1]},
    "qwen3moe-unnormalized": {"family": "qwen3moe", "norm_topk_prob": False},
    "qwen3moe-window": {"family": "qwen3moe", **_LAYERS},
    "gpt-oss": {"family": "gpt-oss"},
    "lfm2moe-scaled": {"family": "lfm2moe", "routed_scaling_factor": 2.5},
}
INEXPRESSIBLE = {
    "qwen3-biases": {"family": "qwen3", "attention_bias": True},
    "qwen2-llama3": {"family": "qwen2", "rope_scaling": _LLAMA3},
    "llama-gelu": {"hidden_act": "gelu"},
    "llama-gelu-tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "llama-relu": {"hidden_act": "relu"},
    "qwen3-untruncated": {"family": "qwen3", "rope_scaling": _YARN | {"truncate": False}},
    "qwen35-narrow-keys": {"family": "qwen35", "linear_key_head_dim": 8},
    "gemma3-scalar": {"family": "gemma3", "query_pre_attn_scalar": 20},
    "lfm2-biases": {"family": "lfm2", "conv_bias": True},
    "qwen3moe-mixed": {"family": "qwen3moe", "mlp_only_layers": [1]},
    "lfm2moe-unbiased": {"family": "lfm2moe", "use_expert_bias": False},
    "granitemoe-nope": {"family": "granitehybrid", "layer_types": ["attention"] * 3},
    "granitehybrid-biases": {"family": "granitehybrid", "mamba_proj_bias": True},
    "granitehybrid-narrow": {"family": "granitehybrid", "mamba_expand": 1, "mamba_d_head": 16},
    "gpt-oss-limit": {"family": "gpt-oss", "swiglu_limit": 2.0, "swiglu_alpha": 1.2},
    "gpt-oss-unbiased": {"family": "gpt-oss", "attention_bias": False},
}


def from_dunnock(source, tokens=TOKENS, backend="reference", precision="f32", **options):
    model = ModelConfig(backend=backend, precision=precision, **options).load(source)
    context = model.context().with_n_ctx(len(tokens)).with_n_batch(len(tokens)).build()
    batch = context.new_batch(tokens=len(tokens), sequences=1)
    for position, token in enumerate(tokens):
        batch.add(token, position, seq_ids=[0], logits=True)
    context.decode(batch)
    return np.stack([context.logits(index) for index in range(len(tokens))])


def from_transformers(source, tokens=TOKENS):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if model.config.model_type == "gemma2":  # its default attention leaves out the cap on scores
        model.set_attn_implementation("eager")
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def from_llama_cpp(path, tokens=TOKENS):
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
        verbose=False,
    )
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits


def requantize(source, out, kind):
    """Have llama.cpp write `source` again as `kind`, such as Q4_K_M."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(
        llama_cpp, "LLAMA_FTYPE_" + ("ALL_" if kind == "F32" else "MOSTLY_") + kind
    )
    options.allow_requantize, options.nthread = True, 2
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), options) == 0
    return out


def mean_kl(expected, actual):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


def prose(source):
    """About a hundred tokens of English."""
    return Tokenizer.load(source).encode(
        "The dunnock is a small brown bird that spends most of its day under hedges, where it "
        "looks for beetles, spiders and seeds. People often take it for a sparrow, although its "
        "bill is thinner and its head is grey. In spring the female builds a nest of twigs and "
        "moss, and lays 4 or 5 bright blue eggs, which hatch after about 14 days.\n\n"
        "Question: What colour are the eggs?\nAnswer: They are bright blue."
    )
