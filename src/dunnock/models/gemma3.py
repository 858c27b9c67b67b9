"""Gemma 3, and EmbeddingGemma, which looks both ways: five layers of six slide."""

from dataclasses import replace
from functools import partial

from dunnock.models.family import Family
from dunnock.models.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.network import Network
from dunnock.models.reader import Reader
from dunnock.models.rope import RopeVariant
from dunnock.models.settings import Settings
from dunnock.models.variant import Variant
from dunnock.models.weights import Weights
from dunnock.models.windows import sliding_except

VARIANT = Variant(
    norms="around",
    norm_offset=1,
    head_norms=True,
    activation="gelu_tanh",
    rope=RopeVariant(local=True),
)
_DEPTH_OF_27B = 62


def _build(settings: Settings, weights: Weights, causal: bool = True) -> Network:
    settings.expect(attention_bias=False)
    causal = causal and not settings.switch("use_bidirectional_attention")
    reader = Reader(settings, weights, replace(VARIANT, causal=causal))
    heads = reader.heads(sliding_except(settings, reader.depth, 6, -1))
    # GGUF has no key for the scale, so llama.cpp tells the one exception by its depth.
    usual = reader.width // heads[0].count if reader.depth == _DEPTH_OF_27B else heads[0].size
    scalar = settings.stored.number("query_pre_attn_scalar", usual)
    if scalar != usual:
        settings.inexpressible.append(f"a query_pre_attn_scalar other than {usual}")
    layers = reader.layers(replace(layer, scale=scalar**-0.5) for layer in heads)
    family = "gemma3" if causal else "gemma-embedding"
    network = reader.network(family, layers, reader.embedding(reader.width**0.5))
    return replace(network, logit_cap=settings.optional("final_logit_softcapping"))


# The multimodal checkpoints leave out every setting that has its default.
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
_SIZES = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_MODEL_TYPES = {
    "gemma3_text": DEFAULTS | _SIZES | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
}
SETTINGS = SETTING_NAMES | {
    "hidden_activation": "hidden_activation",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
}
TENSORS = DECODER_NAMES.with_stems(
    in_layers(
        "model.layers",
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    )
)
GEMMA3 = Family("gemma3", _MODEL_TYPES, SETTINGS, TENSORS, _build)
GEMMA_EMBEDDING = Family("gemma-embedding", {}, SETTINGS, TENSORS, partial(_build, causal=False))
