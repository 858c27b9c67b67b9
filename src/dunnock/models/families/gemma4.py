"""Gemma 4 without experts: per-layer embeddings, shared keys and values, and two head sizes."""

from dataclasses import replace

import numpy as np

from dunnock.models.blocks import Stack
from dunnock.models.families import gemma3
from dunnock.models.loading.family import Family
from dunnock.models.loading.layer_inputs import read_fed_stack
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_except
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Norm

_VARIANT = replace(gemma3.VARIANT, norm_offset=0, rope=RopeVariant(local=True, divisors=True))
_SHARED = "attention.shared_kv_layers"


def _shape(reader: Reader, index: int, suffix: str) -> Heads:
    """The sizes that this layer's tensors have. Files list them in several ways."""
    settings, stored, name = reader.settings, reader.weights.stored, f"blk.{index}.attn_"
    count, size = settings.count("attention.head_count"), stored(f"{name}q_norm.weight").columns
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings.shown(key + suffix, size)
    heads = reader.checked(Heads(count, stored(f"{name}k.weight").rows // (size or 1), size, 1.0))
    return replace(heads, value_norm=Norm(np.ones(size, np.float32), reader.epsilon))


def _build(settings: Settings, weights: Weights) -> Network:
    settings.expect(
        attention_bias=False, enable_moe_block=False, use_bidirectional_attention="vision"
    )
    settings.pass_over("use_bidirectional_attention", "expert_feed_forward_length")
    for sizes in settings.stored.table("per_layer_config").values():
        if not isinstance(sizes, dict) or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise settings.stored.unsupported("per_layer_config")
    reader = Reader(settings, weights, _VARIANT)
    sliding = sliding_except(settings, reader.depth, 6, -1)
    sliding[-1] &= settings.from_gguf  # as transformers has it
    own = sliding[: max(reader.depth - settings.count(_SHARED, 0, least=0), 0)]
    if set(own) != set(sliding):
        raise settings.stored.bad(
            settings.name(_SHARED), "few enough to leave a layer of each type"
        )
    if len(own) < reader.depth and own[-2:] != [True, False]:
        settings.inexpressible.append("this way of sharing keys and values")
    shapes = {slides: _shape(reader, own.index(slides), "_swa" * slides) for slides in set(own)}
    settings.shown("attention.head_count_kv", [shapes[slides].kv_count for slides in sliding])
    layers, sources = [], dict[bool, Heads]()
    plans = zip(sliding, reader.heads(sliding, shapes), reader.stored_mlps(), strict=True)
    for index, (slides, heads, mlp) in enumerate(plans):
        if index < len(own):
            attention = reader.attention(index, heads)
            sources[slides] = attention.heads
        else:
            weights.skip(*(f"blk.{index}.attn_{part}." for part in ("k", "v", "k_norm")))
            attention = reader.attention(index, replace(heads, source=sources[slides]))
        layers.append(reader.layer(index, attention, mlp))
    network = reader.network("gemma4", layers, reader.embedding(reader.width**0.5))
    assert isinstance(network.body, Stack)
    cap = settings.optional("final_logit_softcapping")
    return replace(network, body=read_fed_stack(reader, network.body), logit_cap=cap)


_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    "sliding_attention": {},
}
_DEFAULTS = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "rope_parameters": _ROPES}
_SETTINGS = gemma3.SETTINGS | {
    _SHARED: "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_TENSORS = gemma3.TENSORS.with_stems(
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "blk.{}.layer_output_scale.weight": "model.layers.{}.layer_scalar",
        "blk.{}.inp_gate": "model.layers.{}.per_layer_input_gate",
        "blk.{}.proj": "model.layers.{}.per_layer_projection",
        "blk.{}.post_norm": "model.layers.{}.post_per_layer_input_norm",
    }
)
GEMMA4 = Family("gemma4", {"gemma4_text": gemma3.DEFAULTS | _DEFAULTS}, _SETTINGS, _TENSORS, _build)
