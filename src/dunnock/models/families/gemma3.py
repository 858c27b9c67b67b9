"""Gemma 3, and EmbeddingGemma, which looks both ways: five layers of six slide."""

from dataclasses import replace
from functools import partial
from typing import Any

from dunnock.models.loading.family import Family
from dunnock.models.loading.names import DECODER_NAMES, SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.loading.windows import sliding_except
from dunnock.models.network import Network
from dunnock.models.ops import Heads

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
    scale = read_score_scale(reader, heads[0], _DEPTH_OF_27B)
    layers = reader.layers(replace(layer, scale=scale) for layer in heads)
    family = "gemma3" if causal else "gemma-embedding"
    network = reader.network(family, layers, reader.embedding(reader.width**0.5))
    return replace(network, logit_cap=settings.optional("final_logit_softcapping"))


def read_score_scale(reader: Reader, heads: Heads, depth_of_27b: int) -> float:
    """GGUF has no key for it, so llama.cpp tells the one exception by its depth."""
    usual = reader.width // heads.count if reader.depth == depth_of_27b else heads.size
    scalar = reader.settings.stored.number("query_pre_attn_scalar", usual)
    if scalar != usual:
        reader.settings.inexpressible.append(f"a query_pre_attn_scalar other than {usual}")
    return float(scalar**-0.5)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """Ollama's files of the models that see leave out what all of those have in common."""
    if "mm.tokens_per_image" not in keys or "rope.freq_base" in keys:
        return keys
    usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    return usual | {"rope.scaling.factor": 8.0} | keys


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
TEXT_DEFAULTS = DEFAULTS | _SIZES | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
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
GEMMA3 = Family(
    "gemma3", {"gemma3_text": TEXT_DEFAULTS}, SETTINGS, TENSORS, _build, complete=_complete
)
GEMMA_EMBEDDING = Family("gemma-embedding", {}, SETTINGS, TENSORS, partial(_build, causal=False))
