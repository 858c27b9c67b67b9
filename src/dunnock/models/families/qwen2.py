"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_from
from dunnock.models.network import Network

DEFAULTS = {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


def read_qwen(family: str, settings: Settings, weights: Weights, variant: Variant) -> Network:
    reader, first = Reader(settings, weights, variant), None
    if settings.switch("use_sliding_window"):  # every config names a window, and few switch it on
        first = settings.stored.count("max_window_layers", 28, least=0)
    heads = reader.heads(sliding_from(settings, reader.depth, first))
    return reader.network(family, reader.layers(heads))


def _build(settings: Settings, weights: Weights) -> Network:
    return read_qwen("qwen2", settings, weights, Variant(qkv_bias=True))


QWEN2 = Family("qwen2", {"qwen2": DEFAULTS}, SETTING_NAMES, DECODER_NAMES, _build)
