"""What Hugging Face folders usually call GGUF's settings and tensors. Families add the rest."""

from dunnock.models.loading.weights import TensorNames

SETTING_NAMES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "hidden_activation": "hidden_act",
    "attention.causal": "is_causal",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
}


def in_layers(layers: str, **stems: str) -> dict[str, str]:
    """Stems for each layer of the list that a folder calls `layers`."""
    return {
        f"blk.{{}}.{name}": "|".join(f"{layers}.{{}}.{choice}" for choice in stem.split("|"))
        for name, stem in stems.items()
    }


DECODER_NAMES = TensorNames(
    {
        "token_embd": "model.embed_tokens",
        **in_layers(
            "model.layers",
            attn_norm="input_layernorm",
            attn_q="self_attn.q_proj",
            attn_k="self_attn.k_proj",
            attn_v="self_attn.v_proj",
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_output="self_attn.o_proj",
            ffn_norm="post_attention_layernorm",
            ffn_gate="mlp.gate_proj",
            ffn_up="mlp.up_proj",
            ffn_down="mlp.down_proj",
        ),
        "output_norm": "model.norm",
        "output": "lm_head",
        "cls": "score.0",
        "cls.output": "score|score.2",
    },
    prefixes=("model.",),
    unused=r".*rotary_emb\.inv_freq$",
)
