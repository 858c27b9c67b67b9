"""MPNet: RoBERTa with a learned bias for each head and distance between tokens."""

from dataclasses import replace

import numpy as np

from dunnock.models.families import bert, roberta
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network

# transformers fixes these, whatever a config says.
_BUCKETS, _REACH, _PADDING = 32, 128, 1


def _buckets() -> np.ndarray:
    """For each distance from -_REACH on. Each side has half: eight exact, then ever wider ones."""
    distances, side, exact = np.arange(-_REACH, _REACH + 1), _BUCKETS // 2, _BUCKETS // 4
    spans = np.abs(distances)
    wide = exact + (side - exact) * np.log2(np.maximum(spans / exact, 1)) / np.log2(_REACH / exact)
    buckets: np.ndarray = np.where(spans < exact, spans, np.minimum(wide.astype(int), side - 1))
    buckets[distances > 0] += side
    return buckets


def _build(settings: Settings, weights: Weights) -> Network:
    reader = Reader(settings, weights, bert.VARIANT)
    heads = reader.heads()
    bias = weights.array("attn_rel_b.weight", _BUCKETS, heads[0].count)[_buckets()].T.copy()
    heads = [replace(layer, distance_bias=bias) for layer in heads]
    return roberta.read_padded(reader, "mpnet", heads, _PADDING)


_STEMS = in_layers(
    "encoder.layer",
    attn_q="attention.attn.q",
    attn_k="attention.attn.k",
    attn_v="attention.attn.v",
    attn_output="attention.attn.o",
    attn_output_norm="attention.LayerNorm",
)
_TENSORS = replace(
    roberta.TENSORS.with_stems(_STEMS | {"attn_rel_b": "encoder.relative_attention_bias"}),
    prefixes=("mpnet.",),
)
MPNET = Family("mpnet", {"mpnet": bert.DEFAULTS}, SETTING_NAMES, _TENSORS, _build, in_gguf=False)
