"""A checkpoint whose matrices have an adapter added to them, for writing to a file."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from dunnock.errors import InvalidRequest, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.checkpoint import FolderCheckpoint, GgufCheckpoint, open_adapter
from dunnock.formats.tensor import Bytes, Tensor
from dunnock.models.adapters.fitting import fit_adapter
from dunnock.models.ops import Linear, Update
from dunnock.models.registry import read_model

C = TypeVar("C", bound=GgufCheckpoint | FolderCheckpoint)
_Part = tuple[np.ndarray, Linear, Update]  # a linear layer, with its rows in the stored matrix


def with_adapter_merged(checkpoint: C, source: str | os.PathLike[str] | None = None) -> C:
    """The checkpoint with the adapter at `source`, or else with its own, if it has one.

    A changed tensor is read as float32, a piece at a time.
    """
    if source is not None and checkpoint.adapter:
        raise InvalidRequest(
            f"{checkpoint.adapter.name} has an adapter already, and only one can be merged",
            param="adapter",
        )
    if (adapter := checkpoint.adapter if source is None else open_adapter(source)) is None:
        return checkpoint
    network, reader = read_model(checkpoint)
    stored: dict[str, list[_Part]] = defaultdict(list)
    for linear, update in fit_adapter(adapter, network, checkpoint.name).items():
        origin = linear.origin
        assert origin is not None
        if obstacle := _obstacle(linear, update, f"{origin.stored}.weight" in reader.weights.taken):
            raise UnsupportedModel(
                f"{adapter.name} cannot be merged into {origin.stored} of {checkpoint.name}, "
                f"which {obstacle}; load it beside the model with --adapter instead"
            )
        rows = np.arange(origin.size) if origin.rows is None else origin.rows
        stored[origin.stored].append((origin.start + rows, linear, update))
    changes = {}
    for stem, parts in stored.items():
        changes[f"{stem}.weight"] = partial(_matrix, parts)
        changes[f"{stem}.bias"] = partial(_bias, parts)
    return replace(checkpoint, changes=changes)


def _obstacle(linear: Linear, update: Update, is_stored: bool) -> str:
    if not is_stored:
        return "is tied to the embeddings"
    if linear.rotation:
        return "is stored rotated"
    return "has no bias" if update.bias is not None and linear.bias is None else ""


def _matrix(parts: list[_Part], tensor: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        values = np.array(quants.decode(tensor.read(start, stop), tensor.kind))
        for rows, linear, update in parts:
            own = np.flatnonzero((start <= rows) & (rows < stop))
            places, delta = rows[own] - start, update.b[own] @ update.a
            if update.gain is not None:
                values[places] *= 1 + update.gain[own, None]
            values[places] += delta if linear.scale is None else delta / linear.scale
        return values.view(np.uint8)

    return Tensor(tensor.name, "F32", tensor.shape, read)


def _bias(parts: list[_Part], tensor: Tensor) -> Tensor:
    values = tensor.floats()
    for rows, _, update in parts:
        if update.gain is not None:
            values[rows] *= 1 + update.gain
        if update.bias is not None:
            values[rows] += update.bias
    return Tensor.of(tensor.name, values)
