"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from dunnock.models.families import llama
from dunnock.models.loading.family import Family
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network


def _build(reader: Reader) -> Network:
    period = reader.settings.count("no_rope_layer_interval", 4)
    usual = [(index + 1) % period != 0 for index in range(reader.depth)]
    has_rope = reader.settings.flags("attention.rope_pattern", usual)
    pairs = zip(reader.heads(), has_rope, strict=True)
    heads = [layer if rotates else replace(layer, rope=None) for layer, rotates in pairs]
    return reader.network(reader.layers(heads))


_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
SMOLLM3 = Family(
    "smollm3",
    {"smollm3": _DEFAULTS},
    llama.VARIANT,
    _build,
    settings={"attention.rope_pattern": "no_rope_layers"},  # where 1 means that a layer has RoPE
    expects={"use_sliding_window": False},
)
