"""Qwen3, Qwen3 MoE and Bonsai: Qwen2 with normed queries and keys in place of the biases."""

from dataclasses import replace

from dunnock.models.families.qwen2 import QWEN2
from dunnock.models.loading import windows
from dunnock.models.loading.family import DECODER_NAMES, Family, expert_stems, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant

_VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    head_norms=True,
    sliding=windows.late_layers,
    gguf_classifier=True,
)
QWEN3 = Family("qwen3", {"qwen3": {**QWEN2.model_types["qwen2"], "head_dim": 128}}, _VARIANT)


def _moe_variant(settings: ModelSettings) -> Variant:
    sliding = windows.all_layers if settings.switch("use_sliding_window") else windows.no_layers
    return replace(_VARIANT, mixture=MixtureVariant(), sliding=sliding, gguf_classifier=False)


_MOE_DEFAULTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MOE_STEMS = expert_stems("mlp.experts") | in_layers(ffn_gate_inp="mlp.gate")
QWEN3_MOE = Family(
    "qwen3moe",
    {"qwen3_moe": {**QWEN2.model_types["qwen2"], **_MOE_DEFAULTS, "norm_topk_prob": False}},
    _moe_variant,
    settings={"expert_weights_norm": "norm_topk_prob"},
    tensors=DECODER_NAMES.with_stems(MOE_STEMS),
)
