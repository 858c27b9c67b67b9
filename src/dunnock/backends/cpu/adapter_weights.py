"""An adapter's updates, packed as `kernels.adapters` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit.isa import CACHE_LINE
from dunnock.backends.cpu.jit.trace import F32, I8, I16, Type
from dunnock.backends.cpu.kernels.adapters import (
    PANEL_VECTORS,
    RANK_GROUP,
    WEIGHT_LENGTH,
    UpdateEntry,
)
from dunnock.backends.cpu.kernels.layouts import SLICE, BFloat16, Float16, Float32, Int16
from dunnock.backends.cpu.weights import PackedWeights
from dunnock.checks import ceil_div
from dunnock.formats.tensor import Bytes, Floats
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Update

_ELEMENTS = {Float32: F32, Float16: I16, BFloat16: I16, Int16: I16}


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    memory: Bytes
    ranks: Mapping[Linear, int]  # padded

    @property
    def nbytes(self) -> int:
        return len(self.memory)


def element_for(linear: Linear, weights: PackedWeights, exact: bool) -> Type:
    """An update is held about as exactly as the matrix that it is added to, and in 8 bits or more.

    Decoding is bound by memory, so eight float32 adapters would cost as much as a quantized base.
    """
    return F32 if exact else _ELEMENTS.get(weights[linear.weight][0].layout, I8)


def pack_adapter(
    updates: Mapping[Linear, Update], network: Network, weights: PackedWeights, exact: bool
) -> PackedAdapter:
    linears, ranks = network.parts(Linear), {}
    entries = np.zeros((len(linears), len(UpdateEntry._fields)), np.int32)
    pieces: dict[int, np.ndarray] = {0: entries}  # by the cache line at which each starts
    end = ceil_div(entries.nbytes, CACHE_LINE)
    for entry, linear in zip(entries, linears, strict=True):
        if update := updates.get(linear):
            entry[0] = ranks[linear] = ceil_div(len(update.a), RANK_GROUP) * RANK_GROUP
            element = element_for(linear, weights, exact)
            for field, array in enumerate(_arrays(update, element, weights.isa.lanes), 1):
                if array is not None:
                    entry[field], pieces[end] = end, array
                    end += ceil_div(array.nbytes, CACHE_LINE)
    memory = machine.allocate(end * CACHE_LINE)
    for line, array in pieces.items():
        memory[line * CACHE_LINE :][: array.nbytes] = array.ravel().view(np.uint8)
    return PackedAdapter(memory, ranks)


def _arrays(update: Update, element: Type, lanes: int) -> list[np.ndarray | None]:
    """In the order of `UpdateEntry`."""
    panel, columns = PANEL_VECTORS * lanes, 1 if element.is_float else 2  # in a lane
    a, a_scales = _rounded(_padded(update.a, RANK_GROUP, SLICE), element)
    b, b_scales = _rounded(_padded(update.b, panel, RANK_GROUP) * a_scales, element)
    groups = a.reshape(len(a) // RANK_GROUP, RANK_GROUP, -1, columns * lanes).swapaxes(1, 2)
    panels = np.ascontiguousarray(b.reshape(len(b) // panel, panel, -1, columns).swapaxes(1, 2))
    halves = (b_scales.view(np.uint32) >> 16).astype(np.uint16)
    fields = panels.reshape(len(panels), -1), halves.reshape(-1, panel)
    vectors = (None if x is None else _padded(x, panel) for x in (update.gain, update.bias))
    return [groups, np.hstack([field.view(np.uint8) for field in fields]), *vectors]


def _padded(values: Floats, *multiples: int) -> Floats:
    sizes = zip(values.shape, multiples, strict=True)
    return np.pad(values, [(0, -size % multiple) for size, multiple in sizes])


def _rounded(rows: Floats, element: Type) -> tuple[np.ndarray, Floats]:
    """The values as `element`, and a scale for each row that bfloat16 holds."""
    if element.is_float:
        return rows, np.ones(len(rows), np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    largest = np.abs(rows).max(axis=1) / (2 ** (element.bits - 1) - 1)
    scales = np.maximum(largest, lengths / WEIGHT_LENGTH).astype(np.float32)
    scales = ((scales.view(np.uint32) + 0xFFFF) >> 16 << 16).view(np.float32)  # rounded up
    codes = np.rint(rows / np.maximum(scales, np.finfo(np.float32).tiny)[:, None])
    return codes.astype(f"i{element.size}"), scales
