"""Ministral 3: Mistral with YaRN, and queries that grow at far positions."""

from dunnock.models.loading import windows
from dunnock.models.loading.family import Family
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant

_VARIANT = Variant(
    rope=RopeVariant(paired_rows=True, query_growth=True), sliding=windows.all_layers
)
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": _YARN,
}
MINISTRAL3 = Family("mistral3", {"ministral3": _DEFAULTS}, _VARIANT)
