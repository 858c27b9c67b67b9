"""BERT: an encoder with learned positions, and a norm after each sum."""

from dunnock.models.loading.family import Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames
from dunnock.models.network import Network

VARIANT = Variant(
    causal=False,
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    norm_bias=True,
    centered=True,
    norms="after",
    embedding_norm=True,
    final_norm=None,
    mlp="plain",
    activation="gelu",
    rope=None,
    classifier_activation="tanh",
    gguf_classifier=True,
)


def _build(reader: Reader) -> Network:
    heads, embedding = reader.heads(), reader.embedding()
    return reader.network(reader.layers(heads), embedding)


DEFAULTS = {"max_position_embeddings": 512, "layer_norm_eps": 1e-12}
_TENSORS = TensorNames(
    {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        **in_layers(
            "encoder.layer",
            attn_q="attention.self.query",
            attn_k="attention.self.key",
            attn_v="attention.self.value",
            attn_output="attention.output.dense",
            attn_output_norm="attention.output.LayerNorm",
            ffn_up="intermediate.dense",
            ffn_down="output.dense",
            layer_output_norm="output.LayerNorm",
        ),
        "cls": "pooler.dense",
        "cls.output": "classifier",
    },
    prefixes=("bert.",),
    unused=r"embeddings\.(position|token_type)_ids$|cls\.(predictions|seq_relationship)\.",
)
_EXPECTS = {"is_decoder": False, "position_embedding_type": "absolute"}
BERT = Family("bert", {"bert": DEFAULTS}, VARIANT, _build, tensors=_TENSORS, expects=_EXPECTS)
