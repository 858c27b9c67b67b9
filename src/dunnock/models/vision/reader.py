"""Reads a tower's blocks from the keys and tensors of an mmproj file.

A Hugging Face folder is first put in that form, so one reader serves both, and so does the writer.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.blocks import Attention, Branch, Layer, Mlp
from dunnock.models.loading.reader import ACTIVATIONS
from dunnock.models.loading.rope import unscaled
from dunnock.models.loading.values import Values
from dunnock.models.loading.weights import picked
from dunnock.models.ops import Activation, Heads, Linear, Norm, Rope
from dunnock.models.vision.tower import MAX_PATCHES, Encoder, Patches, Projector, Tower, as_network

PREFIX = "clip.vision."
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_LARGEST_PATCH = 256

Keys = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TowerSource:
    name: str  # for messages
    kind: str  # the file's projector type
    keys: Keys  # without their prefix
    tensors: Tensors


@dataclass(frozen=True)
class TowerKind:
    """What a file in this folder declares."""

    name: str  # GGUF's projector type
    model_types: tuple[str, ...]  # config.json's
    families: tuple[str, ...]  # of the language models that it can serve
    build: Callable[["TowerReader"], Tower]
    # Gives the keys, from config.json, its vision_config and the image processor's settings.
    translate: Callable[[Values, Values, Values], Keys]
    names: Mapping[str, str]  # a pattern for the start of a folder's name, and GGUF's for it
    rearrange: Callable[[Tensors, Keys], None] = lambda tensors, keys: None


class TowerReader:
    def __init__(self, source: TowerSource, convert: Callable[[Tensor], Tensor]) -> None:
        self.settings = settings = Values(source.name, source.keys, PREFIX)
        self.tensors, self._unread = dict(source.tensors), set(source.tensors)
        self._name, self._convert = source.name, convert
        self.width = settings.count("embedding_length")
        self.output_width = settings.count("projection_dim")
        self.epsilon = settings.number("attention.layer_norm_epsilon", 1e-6)
        self.patch = self.bounded("patch_size", _LARGEST_PATCH)
        self.depth = settings.count("block_count", least=0)

    def bounded(self, key: str, most: int, default: int | None = None) -> int:
        if (value := self.settings.count(key, default)) > most:
            raise self.settings.bad(key, f"at most {most}")
        return value

    def side(self, key: str, merge: int, default: int | None = None) -> int:
        """The side of a square crop, in pixels."""
        side = self.bounded(key, math.isqrt(MAX_PATCHES) * self.patch, default)
        if side < self.patch or side // self.patch % merge:
            raise self.settings.bad(key, f"a whole number of tokens of {merge} by {merge} patches")
        return side

    def stored(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise BadModel(f"{self._name} lacks the tensor {name!r} of its vision tower")
        return self.tensors[name]

    def take(self, name: str, *shape: int) -> Tensor:
        """A convolution's kernels are taken as rows."""
        tensor, where = self.stored(name), f"{self._name}: tensor {name!r}"
        if tensor.kind not in quants.DECODABLE:
            raise UnsupportedModel(f"{where} has type {tensor.kind}, which is not supported")
        if len(tensor.shape) == 4 and tensor.nbytes:
            tensor = Tensor.of(name, tensor.floats().reshape(tensor.shape[0], -1))
        if tensor.shape != shape or not tensor.nbytes:
            raise BadModel(f"{where} has shape {list(tensor.shape)}, but needs {list(shape)}")
        self._unread.discard(name)
        return tensor

    def skip(self, start: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(start)}

    def array(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats()

    def bias(self, stem: str, size: int) -> Floats | None:
        return self.array(f"{stem}.bias", size) if f"{stem}.bias" in self.tensors else None

    def linear(self, stem: str, outputs: int, inputs: int) -> Linear:
        weight = self.take(f"{stem}.weight", outputs, inputs)
        return Linear(self._convert(weight), self.bias(stem, outputs))

    def norm(self, stem: str, size: int = 0, epsilon: float = 0.0) -> Norm:
        """LayerNorm if it has a bias, and otherwise RMSNorm."""
        size = size or self.width
        bias = self.bias(stem, size)
        weight = self.array(f"{stem}.weight", size)
        return Norm(weight, epsilon or self.epsilon, bias, centered=bias is not None)

    def activation(self, key: str, default: Activation) -> Activation:
        return (
            ACTIVATIONS[self.settings.choice(key, ACTIVATIONS)] if key in self.settings else default
        )

    def mlp(self, up: str, down: str, inputs: int, outputs: int, activation: Activation) -> Mlp:
        inner = self.stored(f"{up}.weight").rows
        first, second = self.linear(up, inner, inputs), self.linear(down, outputs, inner)
        return Mlp(None, first, second, activation)

    def patches(self) -> Patches:
        weight = self.take("v.patch_embd.weight", self.width, 3 * self.patch**2)
        return Patches(Linear(weight, self.bias("v.patch_embd", self.width)))

    def position_grid(self, side: int = 0) -> Floats:
        """[side, side, width]. By default, the side is whatever the file has."""
        side = side or math.isqrt(self.stored("v.position_embd.weight").rows)
        return self.array("v.position_embd.weight", side**2, self.width).reshape(side, side, -1)

    def heads(self, size: int = 0) -> Heads:
        count = self.settings.count("attention.head_count")
        size = size or self.width // count
        if not size:
            raise self.settings.bad("attention.head_count", f"at most {self.width}")
        return Heads(count, count, size, size**-0.5, causal=False)

    def axial_rope(self, size: int, theta: float, axes: tuple[int, int]) -> Rope:
        """Half of a head's pairs rotate by each of two axes."""
        if size % 4:
            raise self.settings.bad("attention.head_count", "one whose heads are a multiple of 4")
        frequencies = unscaled(size // 2, self.settings.number("rope.freq_base", theta))
        return Rope(np.tile(frequencies, 2), axes=np.repeat(axes, size // 4))

    def layers(self, heads: Heads) -> list[Layer]:
        """The layers of a plain vision transformer, such as SigLIP."""
        return [self._layer(f"v.blk.{index}.", replace(heads)) for index in range(self.depth)]

    def _layer(self, name: str, heads: Heads) -> Layer:
        width, inner = self.width, heads.count * heads.size
        if f"{name}attn_qkv.weight" in self.tensors:
            fused = self.linear(f"{name}attn_qkv", 3 * inner, width)
            query, key, value = (picked(fused, np.arange(inner) + i * inner) for i in range(3))
        else:
            query, key, value = (self.linear(f"{name}attn_{p}", inner, width) for p in "qkv")
        attention = Attention(
            query, key, value, self.linear(f"{name}attn_out", width, inner), heads
        )
        up, down = f"{name}ffn_up", f"{name}ffn_down"
        if self.stored(f"{up}.weight").columns != width:  # older converters swapped the two
            up, down = down, up
        mlp = self.mlp(up, down, width, width, self.activation("hidden_activation", "gelu_tanh"))
        return Layer(
            Branch(self.norm(f"{name}ln1"), attention), Branch(self.norm(f"{name}ln2"), mlp)
        )

    def siglip(self) -> Encoder:
        return Encoder(self.patches(), tuple(self.layers(self.heads())), self.norm("v.post_ln"))

    def tower(self, stages: list[tuple[Encoder, Projector]], filter: str, **own: Any) -> Tower:
        """`filter` is the one for resizing, unless the file names another."""
        settings = self.settings
        if self._unread:
            raise UnsupportedModel(f"{self._name} has the unknown tensor {min(self._unread)!r}")
        mean = settings.get("image_mean")
        if not (isinstance(mean, list) and [type(x) in (int, float) for x in mean] == [True] * 3):
            raise settings.bad("image_mean", "a list of 3 numbers")
        usual: dict[str, Any] = {
            "resample": FILTERS[settings.choice("image_resize_algo", FILTERS, filter)],
            "mean": np.array(mean, np.float32),
            "deviation": np.array(settings.numbers("image_std", 3), np.float32),
            "patch": self.patch,
        }
        networks = tuple(
            (as_network(encoder, self.width), as_network(projector, self.output_width))
            for encoder, projector in stages
        )
        return Tower(stages=networks, **usual | own)


def resized_grid(grid: Floats, down: np.ndarray, across: np.ndarray) -> Floats:
    """A grid of embeddings, mixed by a matrix for its rows and one for its columns."""
    mixed = np.einsum("ij,jkw->ikw", down.astype(np.float32), grid, optimize=False)
    return np.asarray(np.einsum("lk,ikw->ilw", across.astype(np.float32), mixed), np.float32)
