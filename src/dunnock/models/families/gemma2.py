"""Gemma 2: every other layer slides, and both attention scores and logits are capped."""

from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.models.families import gemma3
from dunnock.models.loading import windows
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.network import Network

_VARIANT = replace(
    gemma3.VARIANT,
    head_norms=False,
    rope=RopeVariant(),
    sliding=windows.all_but_one_in(2, place=-1),
)
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _build(reader: Reader) -> Network:
    heads = gemma3.scaled_heads(reader)
    score_cap, logit_cap = map(reader.settings.optional, _CAPS)
    layers = reader.layers(replace(layer, score_cap=score_cap) for layer in heads)
    return replace(reader.network(layers, reader.embedding(reader.width**0.5)), logit_cap=logit_cap)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """The first files have no caps or window, and later ones give the one RoPE twice."""
    if np.array_equal(keys.get("rope.freq_base_swa", 0), keys.get("rope.freq_base", 1e4)):
        keys.pop("rope.freq_base_swa", None)
    return _CAPS | {"attention.sliding_window": 4096} | keys


_DEFAULTS = gemma3.TEXT_DEFAULTS | _CAPS | {"max_position_embeddings": 8192, "rope_theta": 1e4}
GEMMA2 = replace(
    gemma3.GEMMA3,
    name="gemma2",
    model_types={"gemma2": _DEFAULTS},
    variant=_VARIANT,
    build=_build,
    complete=_complete,
)
