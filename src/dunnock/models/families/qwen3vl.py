"""Qwen3-VL, dense or with experts: Qwen3 with M-RoPE, and images that enter at several layers."""

from dataclasses import replace

from dunnock.models.blocks import Stack
from dunnock.models.families.qwen3 import MOE_STEMS
from dunnock.models.loading.family import DECODER_NAMES, Family
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network

DEEPSTACK = "n_deepstack_layers"
_VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    head_norms=True,
    rope=RopeVariant(sections=(24, 20, 20)),
)


def _build(reader: Reader) -> Network:
    settings, network = reader.settings, reader.network(reader.layers(reader.heads()))
    settings.ignore("rope.mrope_interleaved")
    taps = settings.table("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    usual = len(taps) if isinstance(taps, list) else 0
    assert isinstance(network.body, Stack)
    body = replace(network.body, deepstack=settings.count(DEEPSTACK, usual, least=0))
    return replace(network, body=body)


def _build_moe(reader: Reader) -> Network:
    down = "blk.0.ffn_down_exps.weight"
    if down in reader.weights and reader.weights.stored(down).shape[-2:-1] != (reader.width,):
        reader.weights.mark_transposed(r"experts\.(gate_up|down)_proj(\.weight)?$")  # as published
    return _build(reader)


_DEFAULTS = {"max_position_embeddings": 128_000, "rms_norm_eps": 1e-6, "rope_theta": 5e5}
_SETTINGS = {DEEPSTACK: DEEPSTACK}
QWEN3_VL = Family(
    "qwen3vl", {"qwen3_vl_text": _DEFAULTS | {"head_dim": 128}}, _VARIANT, _build, _SETTINGS
)
QWEN3_VL_MOE = Family(
    "qwen3vlmoe",
    {"qwen3_vl_moe_text": _DEFAULTS},
    replace(_VARIANT, mixture=MixtureVariant()),
    _build_moe,
    _SETTINGS,
    DECODER_NAMES.with_stems(MOE_STEMS),
)
