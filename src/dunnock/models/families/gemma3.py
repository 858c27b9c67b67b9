"""Gemma 3, and EmbeddingGemma, which looks both ways: five layers of six slide."""

from dataclasses import replace
from typing import Any

from dunnock.models.loading import windows
from dunnock.models.loading.family import DECODER_NAMES, Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant
from dunnock.models.network import Network
from dunnock.models.ops import Heads

VARIANT = Variant(
    norms="around",
    norm_offset=1,
    head_norms=True,
    activation="gelu_tanh",
    rope=RopeVariant(local=True),
    sliding=windows.all_but_one_in(6, place=-1),
)


def usual_query_scalar(reader: Reader, heads: Heads) -> int:
    """GGUF has no key for it. The 27B models differ, and llama.cpp tells them by their depth."""
    is_27b = reader.depth == (46 if reader.family == "gemma2" else 62)
    return reader.width // heads.count if is_27b else heads.size


def scaled_heads(reader: Reader) -> list[Heads]:
    heads = reader.heads()
    scalar = reader.settings.number("query_pre_attn_scalar", usual_query_scalar(reader, heads[0]))
    return [replace(layer, scale=scalar**-0.5) for layer in heads]


def _variant(settings: ModelSettings) -> Variant:
    return replace(VARIANT, causal=not settings.switch("use_bidirectional_attention"))


def _build(reader: Reader) -> Network:
    causal = reader.variant.causal
    layers = reader.layers(replace(each, looks_ahead=causal) for each in scaled_heads(reader))
    network = reader.network(layers, reader.embedding(reader.width**0.5))
    cap = reader.settings.optional("final_logit_softcapping")
    family = "gemma3" if causal else "gemma-embedding"
    return replace(network, family=family, logit_cap=cap)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """Ollama's multimodal files leave out the settings that all such models have in common."""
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
_SETTINGS = {
    "hidden_activation": "hidden_activation",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_STEMS = in_layers(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
GEMMA3 = Family(
    "gemma3",
    {"gemma3_text": TEXT_DEFAULTS},
    _variant,
    _build,
    _SETTINGS,
    DECODER_NAMES.with_stems(_STEMS),
    expects={"attention_bias": False},
    complete=_complete,
)
GEMMA_EMBEDDING = replace(
    GEMMA3, name="gemma-embedding", model_types={}, variant=replace(VARIANT, causal=False)
)
