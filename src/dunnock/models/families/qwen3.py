"""Qwen3 and Bonsai: Qwen2 with normed queries and keys in place of the biases."""

from dunnock.models.families.qwen2 import QWEN2
from dunnock.models.loading import windows
from dunnock.models.loading.family import Family
from dunnock.models.loading.variant import Variant

_VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    head_norms=True,
    sliding=windows.late_layers,
    gguf_classifier=True,
)
QWEN3 = Family("qwen3", {"qwen3": {**QWEN2.model_types["qwen2"], "head_dim": 128}}, _VARIANT)
