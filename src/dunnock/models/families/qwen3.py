"""Qwen3 and Bonsai: Qwen2 with normed queries and keys in place of the biases."""

from dunnock.models.families.qwen2 import DEFAULTS, read_qwen
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network


def _build(settings: Settings, weights: Weights) -> Network:
    bias = settings.switch("attention_bias")
    if bias:
        settings.inexpressible.append("attention biases in this family")
    variant = Variant(qkv_bias=bias, output_bias=bias, head_norms=True, gguf_classifier=True)
    return read_qwen("qwen3", settings, weights, variant)


_MODEL_TYPES = {"qwen3": DEFAULTS | {"head_dim": 128}}
QWEN3 = Family("qwen3", _MODEL_TYPES, SETTING_NAMES, DECODER_NAMES, _build)
