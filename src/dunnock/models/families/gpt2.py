"""GPT-2: learned positions, LayerNorm, and matrices stored as [inputs, outputs]."""

from dunnock.models.loading.family import Family, in_layers
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames
from dunnock.models.network import Network

_VARIANT = Variant(
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    norm_bias=True,
    centered=True,
    mlp="plain",
    activation="gelu_tanh",
    rope=None,
)


def _build(reader: Reader) -> Network:
    reader.settings.expect({"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False})
    inner = reader.settings.count("feed_forward_length", 4 * reader.width)
    layers = [
        reader.layer(index, reader.attention(index, heads), reader.mlp(index, inner))
        for index, heads in enumerate(reader.heads())
    ]
    return reader.network(layers)


_DEFAULTS = {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
_SETTINGS = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "hidden_activation": "activation_function",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    # transformers ignores the usual keys for these, so they are read under names that never occur.
    **{f"attention.{key}": key for key in ("head_count_kv", "key_length", "value_length")},
}
_TENSORS = TensorNames(
    {
        "token_embd": "wte",
        "position_embd": "wpe",
        **in_layers(
            "h",
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
        "output_norm": "ln_f",
        "output": "lm_head",
        "cls.output": "score|classifier",
    },
    prefixes=("transformer.",),
    unused=r".*\.attn\.(masked_)?bias$",  # causal masks
    transposed=r"\.c_(attn|proj|fc)\.weight$",
)
GPT2 = Family("gpt2", {"gpt2": _DEFAULTS}, _VARIANT, _build, _SETTINGS, _TENSORS)
