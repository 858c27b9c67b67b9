"""The shapes and sizes of what sequences keep, as the executor's seam and dumps hold it."""

import math
from typing import NamedTuple

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, ring_pages
from dunnock.errors import ContextBuilderError, InvalidRequest
from dunnock.models.network import Network, Stateful
from dunnock.models.ops import Convolution, Heads

_FLOAT = np.dtype("<f4")
_BYTE = np.dtype("u1")
_KV_DTYPES: dict[str, np.dtype] = {"f16": np.dtype("<f2"), "f32": _FLOAT, "q8_0": _BYTE}
_BLOCK_VALUES, _BLOCK_BYTES = 32, 34  # Q8_0: a float16 scale, then a byte for each value


class _Layer(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def token_bytes(network: Network, kv_type: str) -> int:
    """The size of one token's keys and values in pages."""
    odd = [heads.size for heads in network.parts(Heads) if heads.size % _BLOCK_VALUES]
    if odd and kv_type == "q8_0":
        raise ContextBuilderError(
            f"kv_type q8_0 needs a head size that is a multiple of {_BLOCK_VALUES}, "
            f"and this model's is {odd[0]}"
        )
    return sum(_cache(heads, kv_type, 1).nbytes for heads in network.caches)


def slot_bytes(network: Network, step_tokens: int, longest: int, kv_type: str) -> int:
    """The most that one sequence's states take in an executor."""
    total = 0
    for layer in network.states:
        if isinstance(layer, Heads) and layer.window:
            tokens = PAGE_TOKENS * ring_pages(layer.window, step_tokens, longest)
            total += _cache(layer, kv_type, tokens).nbytes
        else:
            total += _state(layer, kv_type, longest).nbytes
    return total


def state_bytes(network: Network, kv_type: str, length: int) -> int:
    """The size of a snapshot."""
    return sum(_state(layer, kv_type, length).nbytes for layer in network.states)


def stored_bytes(network: Network, kv_type: str, length: int) -> int:
    """The size of a dump's state."""
    return sum(layer.nbytes for layer in _layers(network, kv_type, length))


def stored_views(
    network: Network, kv_type: str, length: int, state: memoryview
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """A dump's state as the network's caches, and its states."""
    if len(state) != stored_bytes(network, kv_type, length):
        raise InvalidRequest(f"the dump's keys and values are not those of {length} tokens")
    views, start = [], 0
    for layer in _layers(network, kv_type, length):
        part = state[start : (start := start + layer.nbytes)]
        views.append(np.frombuffer(part, layer.dtype).reshape(layer.shape))
    return views[: len(network.caches)], views[len(network.caches) :]


def is_finite(view: np.ndarray) -> bool:
    if view.dtype == _BYTE:
        view = view.reshape(-1, _BLOCK_BYTES).view("<f2")[:, 0]
    return bool(np.isfinite(view).all())


def _layers(network: Network, kv_type: str, length: int) -> list[_Layer]:
    states = [_state(layer, kv_type, length) for layer in network.states if length]
    return [_cache(heads, kv_type, length) for heads in network.caches] + states


def _cache(heads: Heads, kv_type: str, tokens: int) -> _Layer:
    size = heads.size // _BLOCK_VALUES * _BLOCK_BYTES if kv_type == "q8_0" else heads.size
    return _Layer((2, tokens, heads.kv_count, size), _KV_DTYPES[kv_type])


def _state(layer: Stateful, kv_type: str, length: int) -> _Layer:
    if isinstance(layer, Heads):
        assert layer.window is not None
        return _cache(layer, kv_type, min(length, layer.window - 1))
    if isinstance(layer, Convolution):
        taps, width = layer.weight.shape
        return _Layer((taps - 1, width), _FLOAT)
    return _Layer((layer.count, layer.key_size, layer.value_size), _FLOAT)
