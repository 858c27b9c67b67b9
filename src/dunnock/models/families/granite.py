"""Granite 3, and Granite 4 with no Mamba layers or experts: Llama with four multipliers."""

from dataclasses import replace

from dunnock.models.families import llama
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network

# What Granite 4's converter writes for the layers that a dense model lacks.
_UNUSED = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def _variant(settings: ModelSettings) -> Variant:
    scale = settings.number("residual_scale", 1.0)
    variant = replace(llama.VARIANT, residual_scale=scale, sliding=None)
    if settings.from_gguf:
        kv_counts = settings.get("attention.head_count_kv")
        if isinstance(kv_counts, list) and 0 in kv_counts:
            raise settings.unsupported("attention.head_count_kv", ": a 0 is a Mamba layer")
        settings.expect({"expert_count": 0})
        settings.ignore("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in _UNUSED))
        if not settings.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE here
            raise settings.unsupported("rope.scaling.finetuned")
    elif settings.get("model_type") == "granitemoehybrid":
        settings.expect_layers("attention", "full_attention")
        settings.expect({"num_local_experts": 0})
        settings.choice("position_embedding_type", ["rope"], "nope")
        return replace(variant, mlp="fused", mlp_bias=False)
    return variant


def _build(reader: Reader) -> Network:
    settings, layers = reader.settings, []
    for index, heads in enumerate(reader.heads()):
        heads = replace(heads, scale=settings.number("attention.scale", heads.scale))
        mlp = reader.mlp(index)
        layers.append(reader.layer(index, reader.attention(index, heads), mlp))
    network = reader.network(layers, reader.embedding(settings.number("embedding_scale", 1.0)))
    return replace(network, logit_scale=1 / settings.number("logit_scale", 1.0))


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1}
_SETTINGS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = Family("granite", {"granite": _DEFAULTS}, _variant, _build, _SETTINGS)
_STEMS = in_layers(ffn_up="shared_mlp.input_linear", ffn_down="shared_mlp.output_linear")
GRANITE4 = replace(
    GRANITE,
    model_types={"granitemoehybrid": _DEFAULTS | {"num_local_experts": 8}},
    settings=_SETTINGS | {"feed_forward_length": "shared_intermediate_size"},
    tensors=DECODER_NAMES.with_stems(_STEMS),
)
# Some GGUF files of a dense Granite 4 bear the name of the hybrids.
GRANITE_HYBRID = replace(GRANITE, name="granitehybrid", model_types={})
