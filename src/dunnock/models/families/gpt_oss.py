"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from dataclasses import replace
from typing import Any

from dunnock.models.loading import windows
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network
from dunnock.models.ops import ClampedSwiglu

SWIGLU = ClampedSwiglu(slope=1.702, limit=7.0)  # GGUF has no keys for these
_VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    mixture=MixtureVariant(biases=True, interleaved=True),
    mlp_norm="post_attention_norm",
    sliding=windows.all_but_one_in(2, place=-1),
)


def _build(reader: Reader) -> Network:
    settings, layers = reader.settings, []
    slope = settings.number("swiglu_alpha", SWIGLU.slope)
    activation = ClampedSwiglu(slope, settings.number("swiglu_limit", SWIGLU.limit))
    for index, heads in enumerate(reader.heads()):
        sinks = reader.weights.array(f"blk.{index}.attn_sinks.weight", heads.count)
        attention = reader.attention(index, replace(heads, sinks=sinks))
        mixture = reader.mixture(index)
        experts = replace(mixture.experts, activation=activation)
        layers.append(reader.layer(index, attention, replace(mixture, experts=experts)))
    return reader.network(layers)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """The model's YaRN does not truncate, but the first converters had no key to say so."""
    is_yarn = str(keys.get("rope.scaling.type")) == "yarn"
    return {"rope.scaling.yarn_truncate": False} | keys if is_yarn else keys


_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150_000.0,
    "rope_parameters": _YARN | {"truncate": False},
}
# MXFP4 ends in `_blocks`, which some releases of transformers doubled when they saved a model.
_STACK = "mlp.experts.{0}|mlp.experts.{0}_blocks|mlp.experts.{0}_blocks_blocks"
_STEMS = in_layers(
    post_attention_norm="post_attention_layernorm",
    ffn_gate_inp="mlp.router",
    **{
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_up_exps.weight": _STACK.format("gate_up_proj"),
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.weight": _STACK.format("down_proj"),
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
)
GPT_OSS = Family(
    "gpt-oss",
    {"gpt_oss": _DEFAULTS},
    _VARIANT,
    _build,
    {"expert_feed_forward_length": "intermediate_size"},
    DECODER_NAMES.with_stems(_STEMS, transposed=r"experts\.\w+_proj$"),
    complete=_complete,
)
