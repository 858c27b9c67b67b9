"""Phi-3, Phi-3.5 and Phi-4-mini: fused matrices, and LongRoPE on all or part of each head."""

from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_from
from dunnock.models.network import Network

_VARIANT = Variant(mlp="fused", rope=RopeVariant(partial=True, long=True))


def _build(settings: Settings, weights: Weights) -> Network:
    reader = Reader(settings, weights, _VARIANT)
    heads = reader.heads(sliding_from(settings, reader.depth, 0))
    if heads[0].count * heads[0].size != reader.width:
        settings.inexpressible.append("heads that do not add up to the width in this family")
    return reader.network("phi3", reader.layers(heads))


_DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "original_max_position_embeddings": 4096,
}
_TENSORS = DECODER_NAMES.with_stems(
    in_layers("model.layers", attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
)
PHI3 = Family("phi3", {"phi3": _DEFAULTS}, SETTING_NAMES, _TENSORS, _build)
