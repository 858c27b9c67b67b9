"""ModernBERT: an encoder with RoPE and gated MLPs, in which two layers of three slide."""

from dataclasses import replace

from dunnock.models.blocks import Branch, Layer
from dunnock.models.loading.family import Family
from dunnock.models.loading.names import SETTING_NAMES, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames, Weights
from dunnock.models.loading.windows import sliding_except
from dunnock.models.network import Network


def _build(settings: Settings, weights: Weights) -> Network:
    biases = [settings.switch(f"{part}_bias") for part in ("attention", "mlp", "norm")]
    if any(biases) or ("cls.bias" in weights and "cls.output.weight" in weights):
        settings.inexpressible.append("biases in this family")
    variant = Variant(
        causal=False,
        qkv_bias=biases[0],
        output_bias=biases[0],
        mlp_bias=biases[1],
        norm_bias=biases[2],
        centered=True,
        mlp="fused",
        activation="gelu",
        rope=RopeVariant(local=True, local_scaling=True),
        classifier_activation="gelu",
        gguf_classifier=True,
    )
    reader = Reader(settings, weights, variant)
    first, *others = reader.heads(sliding_except(settings, reader.depth, 3, 0))
    # The norm of the embeddings stands in for that of the first attention.
    embedding = replace(reader.embedding(), norm=reader.norm("token_embd_norm"))
    mlp = Branch(reader.norm("blk.0.ffn_norm"), reader.mlp(0))
    layers = [Layer(Branch(None, reader.attention(0, first)), mlp)]
    layers += [reader.layer(i, reader.attention(i, heads)) for i, heads in enumerate(others, 1)]
    if settings.from_gguf:
        settings.exported["classifier.pooling_type"] = 1  # files that name none mean the mean
    return reader.network("modern-bert", layers, embedding)


_DEFAULTS = {
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_rope_theta": 160_000,
    "local_rope_theta": 10_000,
}
_SETTINGS = SETTING_NAMES | {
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
MODERNBERT = Family("modern-bert", {"modernbert": _DEFAULTS}, _SETTINGS, _TENSORS, _build)
