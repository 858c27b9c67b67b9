"""How a family departs from the decoder that Llama made usual."""

from dataclasses import dataclass, field
from typing import Literal

from dunnock.models.classifier import DenseActivation
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.ops import Activation


@dataclass(frozen=True)
class Variant:
    """A bias that is None is there if the file has it."""

    causal: bool = True
    qkv_bias: bool | None = False
    output_bias: bool | None = False
    mlp_bias: bool | None = False
    norm_bias: bool | None = False
    centered: bool = False  # LayerNorm, not RMSNorm
    norms: Literal["before", "around", "after"] = "before"  # each block; "after" is on the sum
    norm_offset: float = 0.0  # safetensors store a norm's weights less this
    head_norms: bool = False  # queries and keys are normed head by head
    mlp: Literal["gated", "fused", "plain"] = "gated"  # "fused" has the gate on top of `ffn_up`
    mlp_norm: str = "ffn_norm"  # GGUF's name
    activation: Activation = "silu"  # what GGUF means, and config.json if it names none
    residual_scale: float = 1.0
    rope: RopeVariant | None = field(default_factory=RopeVariant)
    slides: bool = False  # llama.cpp applies its window, as it does wherever RoPE is `local`
    # The activation inside a classifier of two layers.
    classifier_activation: DenseActivation = "relu"
    gguf_classifier: bool = False  # GGUF has a place for a classifier of whole texts
