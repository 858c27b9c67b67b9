"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dunnock.models.loading import windows
from dunnock.models.loading.family import Family
from dunnock.models.loading.variant import Variant

_DEFAULTS = {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "sliding_window": 4096}
QWEN2 = Family("qwen2", {"qwen2": _DEFAULTS}, Variant(qkv_bias=True, sliding=windows.late_layers))
