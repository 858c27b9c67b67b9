"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dunnock.models.decoder import SETTING_NAMES, TENSOR_NAMES, Variant, read_decoder
from dunnock.models.family import Family
from dunnock.models.network import Network
from dunnock.models.settings import Settings
from dunnock.models.weights import Weights

DEFAULTS = {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


def first_window(settings: Settings) -> int | None:
    """Qwen's configs all name a window, and nearly all switch it off."""
    if not settings.switch("use_sliding_window"):
        return None
    return settings.stored.count("max_window_layers", 28, least=0)


def _build(settings: Settings, weights: Weights) -> Network:
    variant = Variant(qkv_bias=True, first_window=first_window(settings))
    return read_decoder("qwen2", settings, weights, variant)


QWEN2 = Family("qwen2", {"qwen2": DEFAULTS}, SETTING_NAMES, TENSOR_NAMES, _build)
