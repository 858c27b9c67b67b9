"""nomic-bert: BERT with RoPE and gated MLPs. Configs use GPT-2's keys, or transformers' own."""

from dataclasses import replace

from dunnock.models.families.bert import BERT, VARIANT
from dunnock.models.loading.family import Family, in_layers
from dunnock.models.loading.rope import RopeVariant

_VARIANT = replace(
    VARIANT,
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    mlp="gated",
    activation="silu",
    rope=RopeVariant(),
    gguf_classifier=False,
)
_EXPECTS = {
    **BERT.expects,
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": None,
}
_DEFAULTS = {"max_trained_positions": 2048, "layer_norm_epsilon": 1e-12, "rotary_emb_base": 1000}
_SETTINGS = {
    "block_count": "num_hidden_layers|n_layer",
    "context_length": "max_position_embeddings|max_trained_positions",
    "embedding_length": "hidden_size|n_embd",
    "feed_forward_length": "intermediate_size|n_inner",
    "attention.head_count": "num_attention_heads|n_head",
    "attention.layer_norm_epsilon": "layer_norm_eps|layer_norm_epsilon",
    "rope.freq_base": "rope_theta|rotary_emb_base",
}
_STEMS = in_layers(
    "encoder.layers",
    attn_qkv="attn.Wqkv",
    attn_output="attn.out_proj",
    attn_output_norm="norm1",
    ffn_up="mlp.fc11",
    ffn_gate="mlp.fc12",
    ffn_down="mlp.fc2",
    layer_output_norm="norm2",
)
_TENSORS = BERT.tensors.with_stems(
    _STEMS | {"token_embd_norm": "emb_ln"}, prefixes=("nomic_bert.", "bert.")
)
# transformers renames the modules as it loads them, so an adapter may have these names.
LOADED_NAMES = _TENSORS.with_stems(
    in_layers(
        "layers",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_output="self_attn.o_proj",
        ffn_up="mlp.up_proj",
        ffn_gate="mlp.gate_proj",
        ffn_down="mlp.down_proj",
    )
)
NOMIC_BERT = Family(
    "nomic-bert", {"nomic_bert": _DEFAULTS}, _VARIANT, BERT.build, _SETTINGS, _TENSORS, _EXPECTS
)
