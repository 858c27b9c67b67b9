"""Qwen3.5, dense or with experts: Gated DeltaNet in three layers of four, and gated attention."""

from dataclasses import replace

import numpy as np

from dunnock.models.blocks import DeltaNet
from dunnock.models.families.qwen3 import MOE_STEMS
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import picked
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, DeltaRule, Linear, Norm

_VARIANT = Variant(
    norm_offset=1,
    head_norms=True,
    mlp_norm="post_attention_norm",
    rope=RopeVariant(partial=True, sections=(11, 11, 10)),
    mtp_layers=True,
)


def _delta_net(reader: Reader, index: int) -> DeltaNet:
    settings, weights, width, name = reader.settings, reader.weights, reader.width, f"blk.{index}."
    count, key_count = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
    key_size = settings.count("ssm.state_size")
    if count % key_count:
        raise settings.bad("ssm.group_count", f"a divisor of {count}")
    if settings.from_gguf:
        size = max(settings.count("ssm.inner_size") // count, 1)
    else:
        size = settings.count("linear_value_head_dim", 128)
    values = count * size
    mixed = 2 * key_count * key_size + values

    def pair(joined: str, **outputs: int) -> list[Linear]:
        """Newer converters store these two matrices as one."""
        if f"{name}{joined}.weight" in weights:
            return weights.fused(name + joined, [*outputs.values()], width)
        return [weights.linear(name + stem, rows, width) for stem, rows in outputs.items()]

    inputs, gate = pair("attn_qkv_gate", attn_qkv=mixed, attn_gate=values)
    strength, decay = pair("ssm_beta_alpha", ssm_beta=count, ssm_alpha=count)
    taps = weights.array(f"{name}ssm_conv1d.weight", mixed, settings.count("ssm.conv_kernel"))
    rates, decay_bias = (weights.array(name + part, count) for part in ("ssm_a", "ssm_dt.bias"))
    norm = Norm(weights.array(f"{name}ssm_norm.weight", size), reader.epsilon)
    output = weights.linear(f"{name}ssm_out", width, values)
    if not settings.from_gguf:
        with np.errstate(over="ignore"):
            rates = -np.exp(rates)
    # The output's quantized blocks span heads, so the heads have to run in their file's order.
    tiled = settings.from_gguf and count > key_count
    rule = DeltaRule(count, key_count, key_size, size, rates, decay_bias, norm, tiled)
    convolution = Convolution(taps.T.copy(), activation=reader.activation)
    net = DeltaNet(inputs, gate, strength, decay, convolution, rule, output)
    return _grouped(net) if tiled and output.rotation and weights.rotations.grouped_heads else net


def head_orders(rule: DeltaRule, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the value heads in this order: the order of all values, and of the layer's inputs."""
    values = (heads[:, None] * rule.value_size + np.arange(rule.value_size)).ravel()
    first_value = 2 * rule.key_count * rule.key_size
    return values, np.concatenate([np.arange(first_value), first_value + values])


def _grouped(net: DeltaNet) -> DeltaNet:
    """Put GGUF's tiled heads back into transformers' order, which the output matrix has kept."""
    rule, taps = net.rule, net.convolution.weight
    heads = np.arange(rule.count).reshape(-1, rule.key_count).T.ravel()
    values, mixed = head_orders(rule, heads)
    return DeltaNet(
        picked(net.input, mixed),
        picked(net.gate, values),
        picked(net.strength, heads),
        picked(net.decay, heads),
        replace(net.convolution, weight=taps.take(mixed, axis=1)),
        replace(rule, rates=rule.rates[heads], decay_bias=rule.decay_bias[heads], tiled=False),
        net.output,
    )


def _build(reader: Reader) -> Network:
    settings, layers = reader.settings, []
    settings.expect(
        {"attention_bias": False, "attn_output_gate": True, "ssm.v_head_reordered": True}
    )
    settings.expect_layers("linear_attention", "full_attention")
    # The tensors show which layers are recurrent.
    settings.ignore("attention.recurrent_layers", "full_attention_interval")
    settings.ignore("ssm.v_head_reordered", "rope.mrope_interleaved")
    for index, heads in enumerate(reader.heads()):
        if f"blk.{index}.ssm_a" in reader.weights:
            layers.append(reader.layer(index, _delta_net(reader, index)))
        else:
            layers.append(reader.layer(index, reader.attention(index, heads, gated=True)))
    return reader.network(layers)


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
_SETTINGS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_STEMS = in_layers(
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
_TENSORS = DECODER_NAMES.with_stems(_STEMS, unused=r"mtp\.")
QWEN35 = Family("qwen35", {"qwen3_5_text": _DEFAULTS}, _VARIANT, _build, _SETTINGS, _TENSORS)

_MOE_DEFAULTS = {"num_experts": 256, "num_experts_per_tok": 8}
_MOE_DEFAULTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_SHARED_STEMS = in_layers(
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
)
QWEN35_MOE = Family(
    "qwen35moe",
    {"qwen3_5_moe_text": _DEFAULTS | _MOE_DEFAULTS},
    replace(_VARIANT, mixture=MixtureVariant(shared_gate=True)),
    _build,
    _SETTINGS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    _TENSORS.with_stems(MOE_STEMS | _SHARED_STEMS),
)
