"""Llama 2 and 3, SmolLM2 and Mistral."""

from dataclasses import replace

from dunnock.models.loading import windows
from dunnock.models.loading.family import Family
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant

VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    mlp_bias="mlp_bias",
    rope=RopeVariant(paired_rows=True),
    sliding=windows.no_layers,
)
LLAMA = Family("llama", {"llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}}, VARIANT)
_DEFAULTS = {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 4096}
MISTRAL = Family("llama", {"mistral": _DEFAULTS}, replace(VARIANT, sliding=windows.all_layers))
