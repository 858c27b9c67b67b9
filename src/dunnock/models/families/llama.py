"""Llama 2 and 3, SmolLM2 and Mistral."""

from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_from
from dunnock.models.network import Network


def llama_variant(settings: Settings) -> Variant:
    return Variant(
        qkv_bias=settings.switch("attention_bias"),
        output_bias=settings.switch("attention_bias"),
        mlp_bias=settings.switch("mlp_bias"),
        rope=RopeVariant(paired_rows=True, divisors=True),
    )


def _build(settings: Settings, weights: Weights) -> Network:
    reader = Reader(settings, weights, llama_variant(settings))
    first = 0 if settings.stored.get("model_type") == "mistral" else None
    heads = reader.heads(sliding_from(settings, reader.depth, first))
    return reader.network("llama", reader.layers(heads))


_MODEL_TYPES = {
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    "mistral": {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 4096},
}
LLAMA = Family("llama", _MODEL_TYPES, SETTING_NAMES, DECODER_NAMES, _build)
