"""BERT: an encoder with learned positions, and a norm after each sum."""

from dataclasses import replace

from dunnock.models.blocks import Embedding
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames, Weights
from dunnock.models.network import Network
from dunnock.models.ops import Heads

VARIANT = Variant(
    causal=False,
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    norm_bias=True,
    centered=True,
    norms="after",
    mlp="plain",
    activation="gelu",
    rope=None,
    classifier_activation="tanh",
    gguf_classifier=True,
)


def read_encoder(reader: Reader, family: str, heads: list[Heads], embedding: Embedding) -> Network:
    reader.settings.expect(is_decoder=False, position_embedding_type="absolute")
    embedding = replace(embedding, norm=reader.norm("token_embd_norm"))
    return reader.network(family, reader.layers(heads), embedding, final_norm=None)


def build(settings: Settings, weights: Weights, variant: Variant = VARIANT) -> Network:
    reader = Reader(settings, weights, variant)
    return read_encoder(reader, "bert", reader.heads(), reader.embedding(positions=True))


DEFAULTS = {"max_position_embeddings": 512, "layer_norm_eps": 1e-12}
TENSORS = TensorNames(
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
BERT = Family("bert", {"bert": DEFAULTS}, SETTING_NAMES, TENSORS, build)
