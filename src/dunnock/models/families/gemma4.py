"""Gemma 4: per-layer embeddings or experts, shared keys and values, and two head sizes."""

from dataclasses import replace

import numpy as np

from dunnock.models.blocks import (
    Layer,
    Mlp,
    ParallelMixture,
    PerLayerEmbeddings,
    PerLayerGate,
    PerLayerStack,
    Stack,
)
from dunnock.models.families import gemma3
from dunnock.models.loading.family import Family, expert_stems, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Norm

_SHARED, _EXPERTS = "attention.shared_kv_layers", "enable_moe_block"


def _shape(reader: Reader, index: int, suffix: str) -> Heads:
    """The sizes come from this layer's tensors, because files list them in several ways."""
    settings, stored, name = reader.settings, reader.weights.stored, f"blk.{index}.attn_"
    keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
    settings.ignore("attention.head_count_kv", *(key + suffix for key in keys))
    count, size = settings.count("attention.head_count"), stored(f"{name}q_norm.weight").columns
    heads = reader.shape(count, stored(f"{name}k.weight").rows // (size or 1), size)
    norm = Norm(np.ones(size, np.float32), reader.epsilon)
    return replace(heads, scale=1.0, value_norm=norm, looks_ahead=bool(suffix))


def _with_experts(reader: Reader, index: int, layer: Layer, mlp: Mlp) -> Layer:
    name, mixture, width = f"blk.{index}.", reader.mixture(index), reader.width
    reader.weights.stored(f"{name}ffn_down_exps.scale")  # other families may go without it
    scale = reader.weights.array(f"{name}ffn_gate_inp.scale", width) * np.float32(width**-0.5)
    block = ParallelMixture(
        mlp,
        (layer.mlp.input_norm, reader.norm(f"{name}post_ffw_norm_1")),
        mixture.router,
        Norm(scale, reader.epsilon),
        mixture.experts,
        (reader.norm(f"{name}pre_ffw_norm_2"), reader.norm(f"{name}post_ffw_norm_2")),
    )
    return replace(layer, mlp=replace(layer.mlp, input_norm=None, block=block))


def per_layer_stack(reader: Reader, stack: Stack) -> PerLayerStack:
    weights, width, names = reader.weights, reader.width, [f"blk.{i}." for i in range(reader.depth)]
    scalars = (f"{name}layer_output_scale.weight" for name in names)
    scales = tuple(float(weights.array(n, 1)[0]) if n in weights else 1.0 for n in scalars)
    if not (size := reader.settings.count("embedding_length_per_layer_input", 0, least=0)):
        return PerLayerStack(stack, None, scales)
    total = reader.depth * size
    table = weights.matrix("per_layer_token_embd.weight", stack.embedding.tokens.rows, total)
    projection = weights.linear("per_layer_model_proj", total, width)
    # The model divides the projection by sqrt(width) before this norm, and by sqrt(2) after it.
    norm = reader.norm("per_layer_proj_norm", size)
    norm = replace(norm, weight=norm.weight * np.float32(0.5**0.5), epsilon=norm.epsilon * width)
    gates = tuple(
        PerLayerGate(
            weights.linear(f"{name}inp_gate", size, width),
            reader.activation,
            weights.linear(f"{name}proj", width, size),
            reader.norm(f"{name}post_norm"),
        )
        for name in names
    )
    return PerLayerStack(stack, PerLayerEmbeddings(table, projection, norm, gates), scales)


def _build(reader: Reader) -> Network:
    settings, sliding = reader.settings, reader.sliding
    settings.ignore("use_bidirectional_attention", "expert_feed_forward_length")
    for sizes in settings.table("per_layer_config").values():
        if not isinstance(sizes, dict) or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise settings.unsupported("per_layer_config")
    sliding[-1] &= settings.from_gguf  # transformers gives the last layer full attention
    own = sliding[: max(reader.depth - settings.count(_SHARED, 0, least=0), 0)]
    if set(own) != set(sliding):
        raise settings.bad(_SHARED, "few enough to leave a layer of each type")
    shapes = {slides: _shape(reader, own.index(slides), "_swa" * slides) for slides in set(own)}
    layers, sources = [], dict[bool, Heads]()
    mlps = map(reader.stored_mlp, range(reader.depth))
    plans = zip(sliding, reader.heads(shapes), list(mlps), strict=True)
    for index, (slides, heads, mlp) in enumerate(plans):
        if index < len(own):
            attention = reader.attention(index, heads)
            sources[slides] = attention.heads
        else:
            reader.weights.skip(*(f"blk.{index}.attn_{part}." for part in ("k", "v", "k_norm")))
            attention = reader.attention(index, replace(heads, source=sources[slides]))
        layer = reader.layer(index, attention, mlp)
        routes = reader.has_experts(index) if settings.from_gguf else settings.flag(_EXPERTS)
        layers.append(_with_experts(reader, index, layer, mlp) if routes else layer)
    network = reader.network(layers, reader.embedding(reader.width**0.5))
    assert isinstance(network.body, Stack)
    cap = settings.optional("final_logit_softcapping")
    return replace(network, body=per_layer_stack(reader, network.body), logit_cap=cap)


_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    "sliding_attention": {},
}
_DEFAULTS = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "rope_parameters": _ROPES}
_UNIFIED = {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
_SETTINGS = {
    _SHARED: "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size|expert_intermediate_size",
}
_STEMS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.{}.layer_output_scale.weight": "model.layers.{}.layer_scalar",
    "blk.{}.inp_gate": "model.layers.{}.per_layer_input_gate",
    "blk.{}.proj": "model.layers.{}.per_layer_projection",
    "blk.{}.post_norm": "model.layers.{}.post_per_layer_input_norm",
    "blk.{}.ffn_gate_inp.scale": "model.layers.{}.router.scale",
    "blk.{}.ffn_down_exps.scale": "model.layers.{}.router.per_expert_scale",
    **expert_stems("experts"),
    **in_layers(
        ffn_gate_inp="router.proj",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
}
GEMMA4 = Family(
    "gemma4",
    {
        "gemma4_text": gemma3.DEFAULTS | _DEFAULTS,
        "gemma4_unified_text": gemma3.DEFAULTS | _DEFAULTS | _UNIFIED,
    },
    replace(gemma3.VARIANT, norm_offset=0, mixture=MixtureVariant()),
    _build,
    {**gemma3.GEMMA3.settings, **_SETTINGS},
    gemma3.GEMMA3.tensors.with_stems(_STEMS),
    {"attention_bias": False, "use_bidirectional_attention": "vision"},
)
