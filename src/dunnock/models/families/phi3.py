"""Phi-3, Phi-3.5 and Phi-4-mini: fused matrices, and LongRoPE on all or part of each head."""

from dunnock.models.loading import windows
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant

_VARIANT = Variant(
    mlp="fused", rope=RopeVariant(partial=True, long=True), sliding=windows.all_layers
)
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "original_max_position_embeddings": 4096,
}
_STEMS = in_layers(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
PHI3 = Family("phi3", {"phi3": _DEFAULTS}, _VARIANT, tensors=DECODER_NAMES.with_stems(_STEMS))
