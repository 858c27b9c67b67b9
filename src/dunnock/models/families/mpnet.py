"""MPNet: RoBERTa with a learned bias for each head and distance between tokens."""

from dataclasses import replace

import numpy as np

from dunnock.models.families.roberta import ROBERTA
from dunnock.models.loading.family import in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network

# transformers fixes these, whatever a config says.
_BUCKETS, _REACH, _PADDING = 32, 128, 1


def _buckets() -> np.ndarray:
    """The bucket of each distance from -_REACH to _REACH.

    Each direction has half of the buckets: eight for exact distances, then ever wider ones.
    """
    distances, side, exact = np.arange(-_REACH, _REACH + 1), _BUCKETS // 2, _BUCKETS // 4
    spans = np.abs(distances)
    wide = exact + (side - exact) * np.log2(np.maximum(spans / exact, 1)) / np.log2(_REACH / exact)
    buckets: np.ndarray = np.where(spans < exact, spans, np.minimum(wide.astype(int), side - 1))
    buckets[distances > 0] += side
    return buckets


def _build(reader: Reader) -> Network:
    heads = reader.heads()
    table = reader.weights.array("attn_rel_b.weight", _BUCKETS, heads[0].count)
    bias, embedding = table[_buckets()].T.copy(), reader.embedding(padding=_PADDING)
    layers = reader.layers(replace(layer, distance_bias=bias) for layer in heads)
    return replace(reader.network(layers, embedding), padding=_PADDING)


_STEMS = in_layers(
    "encoder.layer",
    attn_q="attention.attn.q",
    attn_k="attention.attn.k",
    attn_v="attention.attn.v",
    attn_output="attention.attn.o",
    attn_output_norm="attention.LayerNorm",
)
_STEMS["attn_rel_b"] = "encoder.relative_attention_bias"
MPNET = replace(
    ROBERTA,
    name="mpnet",
    model_types={"mpnet": ROBERTA.model_types["roberta"]},
    build=_build,
    tensors=ROBERTA.tensors.with_stems(_STEMS, prefixes=("mpnet.",)),
    in_gguf=False,
)
