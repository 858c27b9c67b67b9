"""Qwen3 and Bonsai: Qwen2 with normed queries and keys in place of the biases."""

from dunnock.models.decoder import SETTING_NAMES, TENSOR_NAMES, Variant, read_decoder
from dunnock.models.family import Family
from dunnock.models.network import Network
from dunnock.models.qwen2 import DEFAULTS, first_window
from dunnock.models.settings import Settings
from dunnock.models.weights import Weights


def _build(settings: Settings, weights: Weights) -> Network:
    bias = settings.switch("attention_bias")
    if bias:
        settings.inexpressible.append("attention biases in this family")
    variant = Variant(
        qkv_bias=bias, output_bias=bias, head_norms=True, first_window=first_window(settings)
    )
    return read_decoder("qwen3", settings, weights, variant)


_MODEL_TYPES = {"qwen3": DEFAULTS | {"head_dim": 128}}
QWEN3 = Family("qwen3", _MODEL_TYPES, SETTING_NAMES, TENSOR_NAMES, _build)
