"""Llama 2 and 3, SmolLM2 and Mistral."""

from dunnock.models.decoder import SETTING_NAMES, TENSOR_NAMES, Variant, read_decoder
from dunnock.models.family import Family
from dunnock.models.network import Network
from dunnock.models.settings import Settings
from dunnock.models.weights import Weights


def _build(settings: Settings, weights: Weights) -> Network:
    variant = Variant(
        qkv_bias=settings.switch("attention_bias"),
        output_bias=settings.switch("attention_bias"),
        mlp_bias=settings.switch("mlp_bias"),
        paired_rows=True,
        rope_divisors=True,
        first_window=0 if settings.stored.get("model_type") == "mistral" else None,
    )
    return read_decoder("llama", settings, weights, variant)


_MODEL_TYPES = {
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    "mistral": {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 4096},
}
LLAMA = Family("llama", _MODEL_TYPES, SETTING_NAMES, TENSOR_NAMES, _build)
