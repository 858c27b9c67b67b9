"""The switches in which a family differs from a plain decoder such as Llama."""

from dataclasses import dataclass, field
from typing import Literal

from dunnock.models.classifier import DenseActivation
from dunnock.models.loading.mixtures import MixtureVariant
from dunnock.models.loading.rope import RopeVariant
from dunnock.models.loading.windows import SlidingRule
from dunnock.models.ops import Activation

# A string names the flag in config.json that decides. A GGUF then has the bias if it holds one.
Bias = bool | str


@dataclass(frozen=True)
class Variant:
    causal: bool = True
    qkv_bias: Bias = False
    output_bias: Bias = False
    mlp_bias: Bias = False
    norm_bias: Bias = False
    centered: bool = False  # LayerNorm, not RMSNorm
    # Where each block has its norms. "after" is post-norm, on the sum with the residual.
    norms: Literal["before", "around", "after"] = "before"
    norm_offset: float = 0.0  # safetensors store a norm's weights less this
    head_norms: bool = False  # queries and keys are normed head by head
    embedding_norm: bool = False
    mlp: Literal["gated", "fused", "plain"] = "gated"  # "fused" has the gate on top of `ffn_up`
    mixture: MixtureVariant | None = None  # a layer that has a router has experts for its MLP
    mlp_norm: str = "ffn_norm"  # this and the next are GGUF's names
    final_norm: str | None = "output_norm"
    activation: Activation = "silu"  # what GGUF means, and config.json if it names none
    residual_scale: float = 1.0
    rope: RopeVariant | None = field(default_factory=RopeVariant)  # None for learned positions
    sliding: SlidingRule | None = None
    mtp_layers: bool = False  # GGUF's count of layers includes those of the draft head
    classifier_activation: DenseActivation = "relu"  # between a classifier's two layers
    gguf_classifier: bool = False  # a GGUF can hold a classifier of whole texts
