"""A vision tower: networks on `Ops`, and the few steps between them that regroup rows.

A patch is a row. Rows are ordered so that the patches which merge into one token are adjacent.
Attention does not depend on that order, and merging is then only a reshape or a mean.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, cast

import numpy as np

from dunnock.formats.pictures import Size
from dunnock.formats.tensor import Floats
from dunnock.models.blocks import Layer, Mlp
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Norm, Ops, T
from dunnock.stopping import heed_stop
from dunnock.text.chat.image_prompt import Markup, View

MAX_PATCHES = 1 << 16  # in one crop

# From a picture's size and the most tokens that it should have, to its text and its crops.
Tiling = Callable[[Size, int], list[str | View]]
# Runs a network on some rows, given their positions for M-RoPE or None.
Run = Callable[[Network, Floats, np.ndarray | None], Floats]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Patches:
    """A row of the step is a patch's pixels, and then the embedding of its position."""

    linear: Linear
    norms: tuple[Norm | None, Norm | None] = (None, None)  # before and after it

    def __call__(self, ops: Ops[T]) -> T:
        width, pixels = self.linear.weight.shape
        x, positions = ops.given(0, pixels), ops.given(pixels, pixels + width)
        before, after = self.norms
        x = ops.norm(x, before) if before else x
        if after is None:
            return ops.linear(x, self.linear, positions)
        return ops.add(ops.norm(ops.linear(x, self.linear), after), positions)


@dataclass(frozen=True)
class Encoder:
    start: Patches | int  # or the width of the rows that the encoder before it gave
    layers: tuple[Layer, ...]
    norm: Norm | None = None
    clipped: Mapping[Linear, tuple[Bounds, Bounds]] | None = None  # inputs and outputs

    def __call__(self, ops: Ops[T]) -> T:
        x = ops.given(0, self.start) if isinstance(self.start, int) else self.start(ops)
        inner = cast(Ops[T], _Clipping(ops, self.clipped)) if self.clipped else ops
        for layer in self.layers:
            heed_stop()  # for the backends that compute each call at once
            x = layer(inner, x, last=False)
        return ops.outputs(ops.norm(x, self.norm) if self.norm else x)


@dataclass(frozen=True)
class _Clipping(Generic[T]):
    """`Ops` that clip the inputs and outputs of some linear layers."""

    ops: Ops[T]
    bounds: Mapping[Linear, tuple[Bounds, Bounds]]

    def linear(self, x: T, linear: Linear, residual: T | None = None) -> T:
        ops = self.ops
        if linear not in self.bounds:
            return ops.linear(x, linear, residual)
        inputs, outputs = self.bounds[linear]
        y = ops.clip(ops.linear(ops.clip(x, *inputs), linear), *outputs)
        return y if residual is None else ops.add(residual, y)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)


@dataclass(frozen=True)
class Projector:
    """From a token's merged patches to its embedding."""

    norm: Norm | None
    block: Linear | Mlp

    def __call__(self, ops: Ops[T]) -> T:
        block = self.block
        x = ops.given(0, (block if isinstance(block, Linear) else block.up).weight.columns)
        x = ops.norm(x, self.norm) if self.norm else x
        return ops.outputs(
            ops.linear(x, block) if isinstance(block, Linear) else block(ops, x, None)
        )


def side_by_side(patches: Floats) -> Floats:
    return patches.reshape(len(patches), -1)


def averaged(patches: Floats) -> Floats:
    return np.asarray(patches.mean(axis=1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Tower:
    """Each encoder goes on from the one before, and has a projector. Most towers have one pair."""

    stages: tuple[tuple[Network, Network], ...]
    markup: Markup
    tiling: Tiling
    most_tokens: int  # of one picture, by the model's own settings
    low_tokens: int  # the same, in low detail
    resample: int  # one of Pillow's filters
    mean: Floats  # [3], of pixels from 0 to 1
    deviation: Floats
    patch: int  # pixels on a side
    merge: int  # patches on a side of a token
    positions: Callable[[int, int], Floats]  # (rows, columns) -> [rows, columns, width]
    merged: Callable[[Floats], Floats] = side_by_side  # takes [tokens, patches, width]
    is_block: bool = False  # in the language model, a crop's tokens see one another
    filler: int = 0  # the token that the language model's other embeddings see in an image

    @property
    def networks(self) -> list[Network]:
        return [network for stage in self.stages for network in stage]

    @property
    def width(self) -> int:
        """Of all the embeddings of one token."""
        return sum(projector.width for _, projector in self.stages)

    def grid(self, size: Size) -> Size:
        """The tokens of a crop."""
        return Size(*(side // (self.patch * self.merge) for side in size))

    def embed(self, pixels: np.ndarray, run: Run) -> Floats:
        """From [height, width, 3] bytes to [tokens, `width`], the last projector's part first."""
        grid, patch = self.grid(Size(pixels.shape[1], pixels.shape[0])), self.patch
        rows, columns = grid.height * self.merge, grid.width * self.merge
        order = np.arange(rows * columns).reshape(grid.height, self.merge, grid.width, self.merge)
        row, column = np.divmod(order.swapaxes(1, 2).ravel(), columns)
        patches = pixels[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
        values = patches.transpose(0, 2, 4, 1, 3)[row, column].reshape(len(row), 3, -1)
        values = (values / np.float32(255) - self.mean[:, None]) / self.deviation[:, None]
        x = np.hstack([values.reshape(len(row), -1), self.positions(rows, columns)[row, column]])
        places, parts = np.stack([0 * row, row, column], axis=1), []
        for encoder, projector in self.stages:
            x = run(encoder, x, places)
            tokens = x.reshape(-1, self.merge**2, x.shape[1])
            parts.append(run(projector, self.merged(tokens), None))
        return np.hstack([parts[-1], *parts[:-1]])


def as_network(body: Encoder | Projector, width: int) -> Network:
    return Network("vision", body, None, width, vocabulary=1, max_length=MAX_PATCHES)
