"""Llama 2 and 3, SmolLM2, Mistral and Mixtral."""

from dataclasses import replace

from dunnock.models.loading import windows
from dunnock.models.loading.family import DECODER_NAMES, Family, expert_stems, in_layers
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.variant import Variant

VARIANT = Variant(
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    mlp_bias="mlp_bias",
    mixture=MixtureVariant(),
    rope=RopeVariant(paired_rows=True),
    sliding=windows.no_layers,
)
LLAMA = Family("llama", {"llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}}, VARIANT)
_DEFAULTS = {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 4096}
MISTRAL = Family("llama", {"mistral": _DEFAULTS}, replace(VARIANT, sliding=windows.all_layers))
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
_STEMS = expert_stems("block_sparse_moe.experts", ("w1", "w3", "w2"))
MIXTRAL = replace(
    MISTRAL,
    model_types={"mixtral": _DEFAULTS | _MIXTRAL},
    settings={"expert_feed_forward_length": "intermediate_size"},
    tensors=DECODER_NAMES.with_stems(_STEMS | in_layers(ffn_gate_inp="block_sparse_moe.gate")),
)
