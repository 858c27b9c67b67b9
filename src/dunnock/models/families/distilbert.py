"""DistilBERT: BERT under other names, with no token types."""

from dataclasses import replace
from functools import partial

from dunnock.models.families import bert
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import SETTING_NAMES, in_layers

_SETTINGS = SETTING_NAMES | {
    "block_count": "n_layers",
    "embedding_length": "dim",
    "feed_forward_length": "hidden_dim",
    "hidden_activation": "activation",
    "attention.head_count": "n_heads",
    "attention.layer_norm_epsilon": "fixed_epsilon",  # transformers has no key for it
}
_DEFAULTS = {"max_position_embeddings": 512, "fixed_epsilon": 1e-12}
_STEMS = in_layers(
    "transformer.layer",
    attn_q="attention.q_lin",
    attn_k="attention.k_lin",
    attn_v="attention.v_lin",
    attn_output="attention.out_lin",
    attn_output_norm="sa_layer_norm",
    ffn_up="ffn.lin1",
    ffn_down="ffn.lin2",
    layer_output_norm="output_layer_norm",
)
_TENSORS = replace(
    bert.TENSORS.with_stems(_STEMS | {"cls": "pre_classifier"}),
    prefixes=("distilbert.",),
    unused=r"embeddings\.position_ids$|vocab_(transform|layer_norm|projector)\.",
)
_build = partial(bert.build, variant=replace(bert.VARIANT, classifier_activation="relu"))
DISTILBERT = Family("bert", {"distilbert": _DEFAULTS}, _SETTINGS, _TENSORS, _build)
