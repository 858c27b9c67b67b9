"""Qwen3.5: Gated DeltaNet in three layers of four, and gated attention in the rest."""

from dataclasses import replace

from dunnock.models.loading.delta_net import read_delta_net
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network

_VARIANT = Variant(
    norm_offset=1, head_norms=True, mlp_norm="post_attention_norm", rope=RopeVariant(partial=True)
)


def _build(settings: Settings, weights: Weights) -> Network:
    settings.expect(attention_bias=False, attn_output_gate=True)
    settings.expect_layers("linear_attention", "full_attention")
    # GGUF counts the layers that predict further tokens, which only speculation would run.
    extra = settings.stored.count("nextn_predict_layers", 0, least=0) if settings.from_gguf else 0
    reader = Reader(settings, weights, _VARIANT, extra)
    weights.skip(*(f"blk.{reader.depth + index}." for index in range(min(extra, reader.depth))))
    recurrent = [f"blk.{index}.ssm_a" in weights for index in range(reader.depth)]
    layers = []
    for index, heads in enumerate(reader.heads()):
        if recurrent[index]:
            layers.append(reader.layer(index, read_delta_net(reader, index)))
        else:
            layers.append(reader.layer(index, reader.attention(index, heads, gated=True)))
    if not any(recurrent):
        settings.inexpressible.append("a model of this family with no DeltaNet layer")
    settings.shown("attention.recurrent_layers", recurrent)
    settings.shown("full_attention_interval", [*recurrent, False].index(False) + 1)
    pairs = settings.exported["rope.dimension_count"] // 2  # M-RoPE deals them out to three axes
    settings.shown("rope.dimension_sections", [len(range(i, pairs, 3)) for i in range(3)] + [0])
    return reader.network("qwen35", layers)


_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SETTINGS = SETTING_NAMES | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_STEMS = in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_conv1d="linear_attn.conv1d",
    ssm_a="linear_attn.A_log",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
    **{"ssm_dt.bias": "linear_attn.dt_bias"},
)
_TENSORS = replace(DECODER_NAMES.with_stems(_STEMS), unused=r"mtp\.")
QWEN35 = Family("qwen35", {"qwen3_5_text": _DEFAULTS}, _SETTINGS, _TENSORS, _build)
