"""Ministral 3: Mistral with YaRN, and queries that grow at far positions."""

from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_from
from dunnock.models.network import Network

_VARIANT = Variant(rope=RopeVariant(paired_rows=True, divisors=True, query_growth=True))


def _build(settings: Settings, weights: Weights) -> Network:
    reader = Reader(settings, weights, _VARIANT)
    heads = reader.heads(sliding_from(settings, reader.depth, 0))
    return reader.network("mistral3", reader.layers(heads))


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
MINISTRAL3 = Family("mistral3", {"ministral3": _DEFAULTS}, SETTING_NAMES, DECODER_NAMES, _build)
