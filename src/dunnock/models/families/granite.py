"""Granite 3 and 4: Llama with four multipliers, and in some models experts or Mamba-2 layers."""

import math
from dataclasses import replace

import numpy as np

from dunnock.models.blocks import Mamba
from dunnock.models.families import llama
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, Experts, StateSpace

# Granite 4's converter writes these even for a model with no Mamba layers.
_SSM_KEYS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def _is_granite4_folder(settings: ModelSettings) -> bool:
    return bool(settings.get("model_type") == "granitemoehybrid")


def _variant(settings: ModelSettings) -> Variant:
    scale = settings.number("residual_scale", 1.0)
    variant = replace(llama.VARIANT, residual_scale=scale, sliding=None)
    settings.ignore("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in _SSM_KEYS))
    if not _is_granite4_folder(settings):
        return variant
    settings.expect_layers("attention", "full_attention", "mamba", "linear_attention")
    return replace(variant, mlp="fused", mlp_bias=False)


def _has_rope(settings: ModelSettings) -> bool:
    if _is_granite4_folder(settings):
        return settings.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return settings.flag("rope.scaling.finetuned", True)  # llama.cpp's switch for RoPE here


def _mamba(reader: Reader, index: int) -> Mamba:
    settings, weights, width = reader.settings, reader.weights, reader.width
    if settings.count("ssm.group_count") > 1:
        raise settings.unsupported("ssm.group_count", " (only one group of Mamba heads)")
    if settings.get("time_step_limit") not in _NO_LIMITS:
        raise settings.unsupported("time_step_limit")
    count, state = settings.count("ssm.time_step_rank"), settings.count("ssm.state_size")
    if settings.from_gguf:
        inner = settings.count("ssm.inner_size")
    else:
        inner = settings.count("mamba_expand", 2) * width
    if inner % count:
        raise settings.bad("ssm.time_step_rank", f"a divisor of {inner}")
    name, mixed, bias = f"blk.{index}.ssm_", inner + 2 * state, settings.switch("mamba_proj_bias")
    gate, inputs, decay = weights.fused(f"{name}in", [inner, mixed, count], width, bias)
    taps = weights.array(f"{name}conv1d.weight", mixed, settings.count("ssm.conv_kernel"))
    taps_bias = weights.bias(f"{name}conv1d", mixed, settings.switch("mamba_conv_bias"))
    shape = (count, 1) if settings.from_gguf else (count,)
    rates, skips = (weights.array(name + part, *shape).ravel() for part in "ad")
    if not settings.from_gguf:
        with np.errstate(over="ignore"):
            rates = -np.exp(rates)
    decay_bias = weights.array(f"{name}dt.bias", count)
    return Mamba(
        gate,
        inputs,
        decay,
        Convolution(taps.T.copy(), taps_bias, reader.activation),
        StateSpace(count, 1, state, inner // count, rates, decay_bias, skips),
        reader.norm(f"{name}norm", inner),
        weights.linear(f"{name}out", width, inner, bias),
    )


def _build(reader: Reader) -> Network:
    settings, layers = reader.settings, []
    for index, heads in enumerate(reader.heads()):
        scale = settings.number("attention.scale", heads.scale)
        heads = replace(heads, scale=scale, rope=heads.rope if _has_rope(settings) else None)
        mlp, attends = reader.feed_forward(index), f"blk.{index}.ssm_a" not in reader.weights
        mixer = reader.attention(index, heads) if attends else _mamba(reader, index)
        layers.append(reader.layer(index, mixer, mlp))
    network = reader.network(layers, reader.embedding(settings.number("embedding_scale", 1.0)))
    family = network.family
    if _is_granite4_folder(settings):  # GGUF has three names for what is one `model_type`
        family = "granitemoe" if network.parts(Experts) else family
        family = "granitehybrid" if network.parts(Mamba) else family
    return replace(network, family=family, logit_scale=1 / settings.number("logit_scale", 1.0))


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1}
_SETTINGS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = Family("granite", {"granite": _DEFAULTS}, _variant, _build, _SETTINGS)

_MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_MOE_SETTINGS = _SETTINGS | {
    "expert_feed_forward_length": "intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
}
_STACK = "block_sparse_moe.{}_linear.weight|block_sparse_moe.experts.{}_proj"
_MOE_STEMS = in_layers(
    ffn_gate_inp="block_sparse_moe.router.layer|block_sparse_moe.router",
    ffn_gate_up_shexp="shared_mlp.input_linear",
    ffn_down_shexp="shared_mlp.output_linear",
    **{
        "ffn_gate_up_exps.weight": _STACK.format("input", "gate_up"),
        "ffn_down_exps.weight": _STACK.format("output", "down"),
    },
)
GRANITE_MOE = Family(
    "granitemoe",
    dict.fromkeys(("granitemoe", "granitemoeshared"), _MOE_DEFAULTS),
    _variant,
    _build,
    _MOE_SETTINGS,
    DECODER_NAMES.with_stems(_MOE_STEMS),
)

_GRANITE4_DEFAULTS = {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
}
_GRANITE4_SETTINGS = {
    "feed_forward_length": "shared_intermediate_size",
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.group_count": "mamba_n_groups",
    "ssm.state_size": "mamba_d_state",
    "ssm.conv_kernel": "mamba_d_conv",
}
_GRANITE4_STEMS = in_layers(
    ffn_up="shared_mlp.input_linear",
    ffn_down="shared_mlp.output_linear",
    ssm_in="mamba.in_proj",
    ssm_conv1d="mamba.conv1d",
    ssm_a="mamba.A_log",
    ssm_d="mamba.D",
    ssm_norm="mamba.norm",
    ssm_out="mamba.out_proj",
    **{"ssm_dt.bias": "mamba.dt_bias"},
)
GRANITE4 = replace(
    GRANITE,
    model_types={"granitemoehybrid": _MOE_DEFAULTS | _GRANITE4_DEFAULTS},
    settings=_MOE_SETTINGS | _GRANITE4_SETTINGS,
    tensors=GRANITE_MOE.tensors.with_stems(_GRANITE4_STEMS),
)
GRANITE_HYBRID = replace(GRANITE, name="granitehybrid", model_types={})
