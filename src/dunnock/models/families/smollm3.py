"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from dunnock.models.families.llama import llama_variant
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_from
from dunnock.models.network import Network

_PATTERN = "attention.rope_pattern"


def _build(settings: Settings, weights: Weights) -> Network:
    variant = replace(llama_variant(settings), rope=RopeVariant(paired_rows=True))
    if variant.qkv_bias or variant.mlp_bias:
        settings.inexpressible.append("biases in this family")
    settings.expect(use_sliding_window=False)
    reader = Reader(settings, weights, variant)

    def all_but_each(period: int) -> list[bool]:
        return [(index + 1) % period != 0 for index in range(reader.depth)]

    usual = all_but_each(settings.stored.count("no_rope_layer_interval", 4))
    turning = settings.stored.flags(settings.name(_PATTERN), usual)
    if turning != all_but_each(4):
        settings.exported[_PATTERN] = turning
        settings.ours_alone.add(_PATTERN)
    heads = zip(reader.heads(sliding_from(settings, reader.depth, None)), turning, strict=True)
    layers = reader.layers(layer if turns else replace(layer, rope=None) for layer, turns in heads)
    return reader.network("smollm3", layers)


_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_SETTINGS = SETTING_NAMES | {_PATTERN: "no_rope_layers"}  # where 1 means that a layer has RoPE
SMOLLM3 = Family("smollm3", {"smollm3": _DEFAULTS}, _SETTINGS, DECODER_NAMES, _build)
