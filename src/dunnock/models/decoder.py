"""Reading the decoder that Llama made usual. A family says only how it departs from it."""

from dataclasses import dataclass

from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import Attention, Decoder, DecoderLayer, GatedMlp
from dunnock.models.network import Network
from dunnock.models.ops import Activation, Heads, Linear, Rope
from dunnock.models.rope import DIVISORS, LAYER_TYPES, read_rope
from dunnock.models.settings import Settings
from dunnock.models.weights import TensorNames, Weights

SETTING_NAMES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
}
TENSOR_NAMES = TensorNames(
    {
        "token_embd": "model.embed_tokens",
        "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
        "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
        "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
        "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
        "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
        "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
        "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
        "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
        "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
        "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
        "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
        "output_norm": "model.norm",
        "output": "lm_head",
    },
    prefix="model.",
    buffers=("rotary_emb.inv_freq",),
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_EMBEDDING = "token_embd.weight"
_PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Variant:
    """A bias that is None is there if the file has it."""

    qkv_bias: bool | None = False
    output_bias: bool | None = False
    mlp_bias: bool | None = False
    head_norms: bool = False  # queries and keys are normed head by head
    paired_rows: bool = False  # GGUF stores Q and K with each RoPE pair side by side
    rope_divisors: bool = False  # GGUF has a place for Llama 3's RoPE scaling
    first_window: int | None = None  # config.json's sliding_window holds from this layer on


def read_decoder(family: str, settings: Settings, weights: Weights, variant: Variant) -> Network:
    width, inner = settings.count("embedding_length"), settings.count("feed_forward_length")
    count, kv_count, size = _head_shape(settings, width)
    epsilon = settings.number("attention.layer_norm_rms_epsilon")
    activation = _activation(settings)
    depth = settings.count("block_count")
    # The file must bear out these sizes before anything is allocated for them.
    for index in range(depth):
        weights.check(f"blk.{index}.attn_q.weight", (count * size, width))
    windows = _windows(settings, depth, variant.first_window)
    ropes, reach = _ropes(settings, weights, size, windows)
    if DIVISORS in weights.exported and not variant.rope_divisors:
        settings.inexpressible.append("Llama 3's RoPE scaling in this family")

    def layer(name: str, window: int | None) -> DecoderLayer:
        def linear(part: str, outputs: int, inputs: int, bias: bool | None) -> Linear:
            paired = size if variant.paired_rows and part in ("attn_q", "attn_k") else None
            return weights.linear(f"{name}.{part}", outputs, inputs, bias=bias, paired=paired)

        query_norm, key_norm = (
            weights.norm(f"{name}.{part}", size, epsilon) if variant.head_norms else None
            for part in ("attn_q_norm", "attn_k_norm")
        )
        return DecoderLayer(
            weights.norm(f"{name}.attn_norm", width, epsilon),
            Attention(
                linear("attn_q", count * size, width, variant.qkv_bias),
                linear("attn_k", kv_count * size, width, variant.qkv_bias),
                linear("attn_v", kv_count * size, width, variant.qkv_bias),
                linear("attn_output", width, count * size, variant.output_bias),
                Heads(
                    count, kv_count, size, size**-0.5, ropes[window], query_norm, key_norm, window
                ),
            ),
            weights.norm(f"{name}.ffn_norm", width, epsilon),
            GatedMlp(
                linear("ffn_gate", inner, width, variant.mlp_bias),
                linear("ffn_up", inner, width, variant.mlp_bias),
                linear("ffn_down", width, inner, variant.mlp_bias),
                activation,
            ),
        )

    vocabulary = settings.count("vocab_size", weights.stored(_EMBEDDING).rows)
    embedding = weights.matrix(_EMBEDDING, vocabulary, width)
    layers = tuple(layer(f"blk.{index}", window) for index, window in enumerate(windows))
    body = Decoder(embedding, layers, weights.norm("output_norm", width, epsilon))
    settings.exported["context_length"] = length = max(settings.count("context_length"), reach)
    return Network(family, body, read_head(settings, weights, embedding), width, vocabulary, length)


def read_head(settings: Settings, weights: Weights, embedding: Tensor) -> Linear | None:
    """The language-model head. Like transformers, it unties a stored head that differs."""
    tied = settings.switch("tie_word_embeddings")
    if "output.weight" in weights:
        if tied and weights.drop_if_copy("output.weight", _EMBEDDING):
            return Linear(embedding)
    elif tied is not False:
        return Linear(embedding)
    elif weights.bare:
        settings.inexpressible.append("a model with no head")
        return None
    bias = None if settings.from_gguf else False
    return weights.linear("output", embedding.rows, embedding.columns, bias=bias)


def _head_shape(settings: Settings, width: int) -> tuple[int, int, int]:
    count = settings.count("attention.head_count")
    kv_count = settings.count("attention.head_count_kv", count)
    size = settings.count("attention.key_length", width // count)
    if count % kv_count:
        name = settings.name("attention.head_count_kv")
        raise settings.stored.bad(name, f"a divisor of the {count} query heads")
    if size % 2:
        raise settings.stored.bad(settings.name("attention.key_length"), f"even, not {size}")
    if settings.count("attention.value_length", size) != size:
        raise settings.stored.unsupported("attention.value_length", f" beside keys of {size}")
    return count, kv_count, size


def _activation(settings: Settings) -> Activation:
    if settings.from_gguf:
        return "silu"
    activation = _ACTIVATIONS[settings.stored.choice("hidden_act", _ACTIVATIONS, "silu")]
    if activation != "silu":
        settings.inexpressible.append(f"the activation {activation} in this family")
    return activation


def _windows(settings: Settings, depth: int, first: int | None) -> list[int | None]:
    """Each layer's sliding window."""
    stored, key = settings.stored, "attention.sliding_window"
    given = bool(stored.get(settings.name(key))) and (settings.from_gguf or first is not None)
    choices: list[object]
    usual: list[object]
    if settings.from_gguf:
        name, choices, usual = _PATTERN, [False, True], [given] * depth
    else:
        name, choices = "layer_types", list(LAYER_TYPES)
        usual = [LAYER_TYPES[given and index >= (first or 0)] for index in range(depth)]
    types = stored.get(name, usual)
    if not isinstance(types, list) or any(kind not in choices for kind in types):
        raise stored.unsupported(name)
    sliding = [kind == choices[1] for kind in types]
    if len(sliding) != depth or (any(sliding) and not given):
        raise stored.bad(name, f"a list of {depth} layers, which slide only if a window is set")
    if any(sliding) and not all(sliding):
        settings.exported[_PATTERN] = sliding
    return [settings.count(key) if slides else None for slides in sliding]


def _ropes(
    settings: Settings, weights: Weights, size: int, windows: list[int | None]
) -> tuple[dict[int | None, Rope], int]:
    """The RoPE of the layers with each window, and the length that scaling reaches."""
    by_window = {
        window: read_rope(settings, weights, size, LAYER_TYPES[window is not None])
        for window in dict.fromkeys(windows)
    }
    built = {rope: rope.build() for rope in by_window.values()}
    if len(built) > 1:
        settings.inexpressible.append("a RoPE for each layer type in this family")
    return {w: built[rope] for w, rope in by_window.items()}, min(rope.reach for rope in built)
