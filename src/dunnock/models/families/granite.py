"""Granite 3, and Granite 4 with no Mamba layers or experts: Llama with four multipliers."""

from dataclasses import replace
from functools import partial

from dunnock.models.families.llama import llama_variant
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network

# What Granite 4's converter writes for the layers that a dense model lacks.
_UNUSED = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def _build(settings: Settings, weights: Weights, family: str = "granite") -> Network:
    stored = settings.stored
    variant = replace(
        llama_variant(settings), residual_scale=settings.number("residual_scale", 1.0)
    )
    if settings.from_gguf:
        kv_counts = stored.get("attention.head_count_kv")
        if isinstance(kv_counts, list) and 0 in kv_counts:
            raise stored.unsupported("attention.head_count_kv", ": a 0 is a Mamba layer")
        settings.expect(expert_count=0)
        settings.pass_over("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in _UNUSED))
        if not stored.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE here
            raise stored.unsupported("rope.scaling.finetuned")
    elif stored.get("model_type") == "granitemoehybrid":
        settings.expect_layers("attention", "full_attention")
        settings.expect(num_local_experts=0)
        stored.choice("position_embedding_type", ["rope"], "nope")
        variant = replace(variant, mlp="fused", mlp_bias=False)
    reader = Reader(settings, weights, variant)
    layers = []
    for index, heads in enumerate(reader.heads()):
        heads = replace(heads, scale=settings.number("attention.scale", heads.scale))
        mlp = reader.mlp(index)
        if variant.mlp == "fused" and mlp.gate:  # GGUF keeps the two apart
            weights.exported[f"blk.{index}.ffn_gate.weight"] = mlp.gate.weight
            weights.exported[f"blk.{index}.ffn_up.weight"] = mlp.up.weight
        layers.append(reader.layer(index, reader.attention(index, heads), mlp))
    embedding = reader.embedding(settings.number("embedding_scale", 1.0))
    network = reader.network(family, layers, embedding)
    return replace(network, logit_scale=1 / settings.number("logit_scale", 1.0))


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1}
_SETTINGS = SETTING_NAMES | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = Family("granite", {"granite": _DEFAULTS}, _SETTINGS, DECODER_NAMES, _build)
GRANITE4 = Family(
    "granite",
    {"granitemoehybrid": _DEFAULTS | {"num_local_experts": 8}},
    _SETTINGS | {"feed_forward_length": "shared_intermediate_size"},
    DECODER_NAMES.with_stems(
        in_layers(
            "model.layers", ffn_up="shared_mlp.input_linear", ffn_down="shared_mlp.output_linear"
        )
    ),
    _build,
)
# Some GGUF files of a dense Granite 4 bear the name of the hybrids.
GRANITE_HYBRID = Family(
    "granitehybrid", {}, _SETTINGS, DECODER_NAMES, partial(_build, family="granitehybrid")
)
