"""The small layers that follow pooling.

They see one text at a time and call no BLAS routine. Its sums change order with a matrix's shape,
and its threads spin on the cores that the kernels need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dunnock.formats.tensor import Floats
from dunnock.models.classifier import Dense, DenseActivation
from dunnock.models.ops import Norm


class Calibration(NamedTuple):
    """`(x - mean) / sigma`"""

    mean: float
    sigma: float


Activation = DenseActivation | Literal["softmax", "normalize"]
Layer = Dense | Norm | Calibration | Activation

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _normalize(x: np.ndarray) -> np.ndarray:
    squares = np.add.reduce(np.square(x, dtype=np.float64), axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt(squares + 1e-60), np.float32)  # zeros stay zeros


_ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (0.5 + 0.5 * _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "softmax": _softmax,
    "normalize": _normalize,
}


def apply(layers: Sequence[Layer], x: Floats) -> Floats:
    """`x` is one text's vector, or its rows."""
    for layer in layers:
        match layer:
            case Dense(weight, bias, activation):
                x = _ACTIVATIONS[activation](_biased(dot_products(x, weight), bias))
            case Norm(weight, epsilon, bias, centered):
                x = x - x.mean(axis=-1, keepdims=True) if centered else x
                spread = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)
                x = _biased(x / spread * weight, bias)
            case Calibration(mean, sigma):
                x = (x - np.float32(mean)) / np.float32(sigma)
            case _:
                x = _ACTIVATIONS[layer](x)
    return x


def _biased(x: Floats, bias: Floats | None) -> Floats:
    return x if bias is None else x + bias


def dot_products(x: Floats, rows: Floats) -> Floats:
    """`x @ rows.T`"""
    return np.asarray(np.einsum("...j,ij->...i", x, rows, optimize=False))


def output_width(layers: Sequence[Layer], width: int) -> int:
    return next((len(each.weight) for each in reversed(layers) if isinstance(each, Dense)), width)
