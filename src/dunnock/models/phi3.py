"""Phi-3, Phi-3.5 and Phi-4-mini: fused matrices, and LongRoPE on all or part of each head."""

from dunnock.models.family import Family
from dunnock.models.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.network import Network
from dunnock.models.reader import Reader
from dunnock.models.rope import RopeVariant
from dunnock.models.settings import Settings
from dunnock.models.variant import Variant
from dunnock.models.weights import Weights
from dunnock.models.windows import sliding_from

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
