"""Gemma 2: every other layer slides, and both attention scores and logits are capped."""

from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.models.families import gemma3
from dunnock.models.loading.family import Family
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_except
from dunnock.models.network import Network

_VARIANT = replace(gemma3.VARIANT, head_norms=False, rope=RopeVariant(), slides=True)
_DEPTH_OF_27B = 46
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _build(settings: Settings, weights: Weights) -> Network:
    settings.expect(attention_bias=False)
    reader = Reader(settings, weights, _VARIANT)
    heads = reader.heads(sliding_except(settings, reader.depth, 2, -1))
    scale = gemma3.read_score_scale(reader, heads[0], _DEPTH_OF_27B)
    score_cap, logit_cap = map(settings.optional, _CAPS)
    if not (score_cap and logit_cap):
        settings.inexpressible.append("Gemma 2 without its caps")
    layers = reader.layers(replace(layer, scale=scale, score_cap=score_cap) for layer in heads)
    network = reader.network("gemma2", layers, reader.embedding(reader.width**0.5))
    return replace(network, logit_cap=logit_cap)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """The first files have no caps or window, and later ones give the one RoPE twice."""
    if np.array_equal(keys.get("rope.freq_base_swa", 0), keys.get("rope.freq_base", 1e4)):
        keys.pop("rope.freq_base_swa", None)
    return _CAPS | {"attention.sliding_window": 4096} | keys


_DEFAULTS = gemma3.TEXT_DEFAULTS | _CAPS | {"max_position_embeddings": 8192, "rope_theta": 1e4}
GEMMA2 = Family(
    "gemma2", {"gemma2": _DEFAULTS}, gemma3.SETTINGS, gemma3.TENSORS, _build, complete=_complete
)
