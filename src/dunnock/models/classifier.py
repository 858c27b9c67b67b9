"""Small heads over final hidden states. `pooling` applies them in NumPy, not a backend."""

from dataclasses import dataclass
from typing import Literal

from dunnock.formats.tensor import Floats
from dunnock.models.ops import Norm

DenseActivation = Literal["identity", "tanh", "relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
Pooling = Literal["CLS", "LAST", "MEAN"]


@dataclass(frozen=True, eq=False)
class Dense:
    """`activation(x @ weight.T + bias)`"""

    weight: Floats  # [outputs, inputs]
    bias: Floats | None = None  # [outputs]
    activation: DenseActivation = "identity"


@dataclass(frozen=True, eq=False)
class Classifier:
    """`layers`, in order, turn a hidden state into one logit for each label."""

    layers: tuple[Dense | Norm, ...]
    labels: tuple[str, ...]
    per_token: bool = False  # every token is classified, and `pooling` has no part
    pooling: Pooling = "CLS"  # which hidden state stands for a text
    multi_label: bool = False  # labels are independent: a sigmoid for each, not one softmax
    padding: int | None = None  # as in transformers, "LAST" is the last token that is not this
