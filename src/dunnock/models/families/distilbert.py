"""DistilBERT: BERT under other names, with no token types."""

from dataclasses import replace

from dunnock.models.families.bert import BERT, VARIANT
from dunnock.models.loading.family import in_layers

_SETTINGS = {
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
DISTILBERT = replace(
    BERT,
    model_types={"distilbert": _DEFAULTS},
    variant=replace(VARIANT, classifier_activation="relu"),
    settings=_SETTINGS,
    tensors=BERT.tensors.with_stems(
        _STEMS | {"cls": "pre_classifier"},
        prefixes=("distilbert.",),
        unused=r"embeddings\.position_ids$|vocab_(transform|layer_norm|projector)\.",
    ),
)
