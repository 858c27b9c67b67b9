"""Qwen3 and Bonsai: Qwen2 with normed queries and keys in place of the biases."""

from dunnock.models.family import Family
from dunnock.models.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.network import Network
from dunnock.models.qwen2 import DEFAULTS, read_qwen
from dunnock.models.settings import Settings
from dunnock.models.variant import Variant
from dunnock.models.weights import Weights


def _build(settings: Settings, weights: Weights) -> Network:
    bias = settings.switch("attention_bias")
    if bias:
        settings.inexpressible.append("attention biases in this family")
    variant = Variant(qkv_bias=bias, output_bias=bias, head_norms=True, gguf_classifier=True)
    return read_qwen("qwen3", settings, weights, variant)


_MODEL_TYPES = {"qwen3": DEFAULTS | {"head_dim": 128}}
QWEN3 = Family("qwen3", _MODEL_TYPES, SETTING_NAMES, DECODER_NAMES, _build)
