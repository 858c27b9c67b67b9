"""LFM2, dense or with experts: gated short convolutions in most layers, attention in the rest."""

from dataclasses import replace

from dunnock.models.blocks import ShortConvolution
from dunnock.models.loading.family import DECODER_NAMES, Family, expert_stems, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network
from dunnock.models.ops import Convolution


def _convolution(reader: Reader, index: int, taps: int) -> ShortConvolution:
    name, weights, width = f"blk.{index}.shortconv.", reader.weights, reader.width
    bias = reader.settings.switch("conv_bias") or False
    first, second, inputs = weights.fused(f"{name}in_proj", [width] * 3, width, bias)
    weight = weights.array(f"{name}conv.weight", width, taps).T.copy()
    convolution = Convolution(weight, weights.bias(f"{name}conv", width, bias))
    output = weights.linear(f"{name}out_proj", width, width, bias)
    return ShortConvolution(first, second, inputs, convolution, output)


def _build(reader: Reader) -> Network:
    reader.settings.expect_layers("conv", "full_attention")
    reader.settings.ignore("leading_dense_block_count")  # the tensors show which layers are dense
    mlps = (None if reader.has_experts(i) else reader.stored_mlp(i) for i in range(reader.depth))
    plans = zip(reader.heads(), list(mlps), strict=True)
    layers, taps = [], reader.settings.count("shortconv.l_cache")
    for index, (heads, mlp) in enumerate(plans):
        attends = f"blk.{index}.shortconv.conv.weight" not in reader.weights
        mixer = reader.attention(index, heads) if attends else _convolution(reader, index, taps)
        layers.append(reader.layer(index, mixer, mlp))
    return reader.network(layers)


_VARIANT = Variant(head_norms=True, final_norm="token_embd_norm")
_DEFAULTS = {
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_SETTINGS = {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"}
_STEMS = in_layers(
    attn_norm="operator_norm",
    attn_q_norm="self_attn.q_layernorm",
    attn_k_norm="self_attn.k_layernorm",
    attn_output="self_attn.out_proj",
    ffn_norm="ffn_norm",
    ffn_gate="feed_forward.w1",
    ffn_up="feed_forward.w3",
    ffn_down="feed_forward.w2",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
)
_TENSORS = DECODER_NAMES.with_stems(_STEMS | {"token_embd_norm": "model.embedding_norm"})
LFM2 = Family("lfm2", {"lfm2": _DEFAULTS}, _VARIANT, _build, _SETTINGS, _TENSORS)

_MOE_DEFAULTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
_ROUTING = {
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}
_MOE_STEMS = expert_stems("feed_forward.experts", ("w1", "w3", "w2")) | in_layers(
    ffn_gate_inp="feed_forward.gate", **{"exp_probs_b.bias": "feed_forward.expert_bias"}
)
LFM2_MOE = Family(
    "lfm2moe",
    {"lfm2_moe": _DEFAULTS | _MOE_DEFAULTS | {"use_expert_bias": True}},
    replace(_VARIANT, mixture=MixtureVariant("sigmoid", epsilon=1e-6, selection_bias=True)),
    _build,
    _SETTINGS | _ROUTING,
    _TENSORS.with_stems(_MOE_STEMS),
)
