"""What a family's file declares, and the names that most Hugging Face folders use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import TensorNames
from dunnock.models.network import Network

SETTING_NAMES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_local_experts|num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "vocab_size": "vocab_size",
    "hidden_activation": "hidden_act",
    "attention.causal": "is_causal",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
}


def in_layers(layers: str = "model.layers", /, **stems: str) -> dict[str, str]:
    """Stems for each layer of the list that a folder calls `layers`."""
    return {
        f"blk.{{}}.{name}": "|".join(f"{layers}.{{}}.{each}" for each in stem.split("|"))
        for name, stem in stems.items()
    }


def expert_stems(
    experts: str, parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    """Stems for the module `experts`, with a tensor for each expert or with two stacks.

    `parts` are the names of one expert's gate, up and down matrices.
    """
    gate, up, down = (f"{experts}.*.{part}.weight" for part in parts)
    stack = f"{experts}.{{0}}|{experts}.{{0}}.weight"
    names = {
        "ffn_gate_exps.weight": gate,
        "ffn_up_exps.weight": up,
        "ffn_gate_up_exps.weight": stack.format("gate_up_proj"),
        "ffn_down_exps.weight": f"{down}|{stack.format('down_proj')}",
    }
    return in_layers(**names)


DECODER_NAMES = TensorNames(
    {
        "token_embd": "model.embed_tokens",
        **in_layers(
            attn_norm="input_layernorm",
            attn_q="self_attn.q_proj",
            attn_k="self_attn.k_proj",
            attn_v="self_attn.v_proj",
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_output="self_attn.o_proj",
            ffn_norm="post_attention_layernorm",
            ffn_gate="mlp.gate_proj",
            ffn_up="mlp.up_proj",
            ffn_down="mlp.down_proj",
        ),
        "output_norm": "model.norm",
        "output": "lm_head",
        "cls": "score.0",
        "cls.output": "score|score.2",
    },
    prefixes=("model.",),
    unused=r".*rotary_emb\.inv_freq$",
)


def _build_decoder(reader: Reader) -> Network:
    return reader.network(reader.layers(reader.heads()))


@dataclass(frozen=True)
class Family:
    """If several have one name, the one that the others are derived from reads GGUF files."""

    name: str  # GGUF's general.architecture
    model_types: Mapping[str, Mapping[str, Any]]  # config.json's, each with transformers' defaults
    variant: Variant | Callable[[ModelSettings], Variant]
    build: Callable[[Reader], Network] = _build_decoder  # whatever it leaves unread is refused
    # GGUF's name -> config.json's, for the keys that are not as in SETTING_NAMES.
    settings: Mapping[str, str] = field(default_factory=dict)
    tensors: TensorNames = DECODER_NAMES
    # Keys that are refused, unless they are absent or have these values.
    expects: Mapping[str, object] = field(default_factory=dict)
    # Fills in the keys that some published GGUF files leave out.
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict
    in_gguf: bool = True  # if not, GGUF has no such architecture
