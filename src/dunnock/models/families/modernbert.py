"""ModernBERT: an encoder with RoPE and gated MLPs, in which two layers of three slide."""

from typing import Any

from dunnock.models.blocks import Branch, Layer
from dunnock.models.loading import windows
from dunnock.models.loading.family import Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames
from dunnock.models.network import Network

_VARIANT = Variant(
    causal=False,
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    mlp_bias="mlp_bias",
    norm_bias="norm_bias",
    centered=True,
    embedding_norm=True,
    mlp="fused",
    activation="gelu",
    rope=RopeVariant(local=True, local_scaling=True),
    sliding=windows.all_but_one_in(3, place=0),
    classifier_activation="gelu",
    gguf_classifier=True,
)


def _build(reader: Reader) -> Network:
    first, *others = reader.heads()
    embedding = reader.embedding()  # its norm stands in for that of the first attention
    mlp = Branch(reader.norm("blk.0.ffn_norm"), reader.mlp(0))
    layers = [Layer(Branch(None, reader.attention(0, first)), mlp)]
    layers += [reader.layer(i, reader.attention(i, heads)) for i, heads in enumerate(others, 1)]
    return reader.network(layers, embedding)


def _complete(keys: dict[str, Any]) -> dict[str, Any]:
    """A file that names no pooling for its classifier takes the mean."""
    return {"classifier.pooling_type": 1} | keys


_DEFAULTS = {
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_rope_theta": 160_000,
    "local_rope_theta": 10_000,
}
_SETTINGS = {
    "hidden_activation": "hidden_activation",
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.sliding_window": "local_attention",
    "attention.sliding_window_pattern": "global_attn_every_n_layers",
    "rope.freq_base": "global_rope_theta",
    "rope.freq_base_swa": "local_rope_theta",
    "classifier.activation": "classifier_activation",
    "classifier.pooling_type": "classifier_pooling",
}
_TENSORS = TensorNames(
    {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        **in_layers(
            "layers",
            attn_norm="attn_norm",
            attn_qkv="attn.Wqkv",
            attn_output="attn.Wo",
            ffn_norm="mlp_norm",
            ffn_up="mlp.Wi",
            ffn_down="mlp.Wo",
        ),
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
    prefixes=("model.",),
    unused=r"decoder\.",
)
MODERNBERT = Family(
    "modern-bert",
    {"modernbert": _DEFAULTS},
    _VARIANT,
    _build,
    _SETTINGS,
    _TENSORS,
    complete=_complete,
)
