"""What outlasts a step: keys and values, and each slot's states.

There is one page and one slot more than the context knows of, for padding rows to write to.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from dunnock.backends.torch.device import Device
from dunnock.core.executor import PAGE_TOKENS, Capacity, ring_pages
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, Heads, Recurrence

Q8_BLOCK = 32
LARGEST_HALF = 65504.0
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "q8_0": torch.int8}
Cells: TypeAlias = torch.Tensor | slice


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values. A cell holds a token's, and unwritten cells hold anything.

    Position `p` is in cell `page * PAGE_TOKENS + p % PAGE_TOKENS`, or with a `ring`, in cell
    `slot * ring + p % ring`.
    """

    values: torch.Tensor  # [cells, 2, KV heads, head size]: keys, then values
    scales: torch.Tensor | None = None  # float16 [cells, 2, KV heads, blocks], for int8 values
    ring: int = 0

    def store(self, cells: Cells, new: torch.Tensor) -> None:
        if self.values.dtype != torch.float32:
            new = new.clamp(-LARGEST_HALF, LARGEST_HALF)
        if self.scales is not None:
            blocks = new.unflatten(-1, (-1, Q8_BLOCK))
            scales = blocks.abs().amax(-1, keepdim=True) / 127
            codes = blocks * torch.where(scales == 0, 0, 1 / scales)
            new = (codes + 0.49999997 * codes.sign()).flatten(-2)  # halves go away from zero
            self.scales[cells] = scales[..., 0].half()
        self.values[cells] = new.to(self.values.dtype)

    def load(self, cells: Cells) -> torch.Tensor:
        values = self.values[cells].float()
        if self.scales is None:
            return values
        return values * self.scales[cells].float().repeat_interleave(Q8_BLOCK, -1)

    def read(self, cells: Cells) -> np.ndarray:
        """A copy, laid out as `Executor.read_page` describes."""
        stored = self.values[cells]
        if self.scales is not None:
            scales = self.scales[cells][..., None].contiguous().view(torch.int8)
            blocks = stored.unflatten(-1, (-1, Q8_BLOCK))
            stored = torch.cat([scales, blocks], -1).flatten(-2).view(torch.uint8)
        return np.array(stored.cpu().numpy().swapaxes(0, 1), order="C")

    def write(self, cells: Cells, layer: np.ndarray) -> None:
        if not layer.size:
            return
        stored = torch.from_numpy(np.array(layer.swapaxes(0, 1), order="C")).to(self.values.device)
        if self.scales is not None:
            blocks = stored.view(torch.int8).unflatten(-1, (-1, 2 + Q8_BLOCK))
            self.scales[cells] = blocks[..., :2].contiguous().view(torch.float16)[..., 0]
            stored = blocks[..., 2:].flatten(-2)
        self.values[cells] = stored


class TorchMemory:
    def __init__(self, network: Network, capacity: Capacity, device: Device) -> None:
        self._network, self._device = network, device
        self.spare_page, self.spare_slot = capacity.pages, capacity.sequences
        slots, dtype = capacity.sequences + 1, _DTYPES[capacity.kv_type]

        def cache(heads: Heads, cells: int, ring: int = 0) -> Cache:
            shape, scales = (cells, 2, heads.kv_count), None
            if capacity.kv_type == "q8_0":
                scales = device.empty(*shape, heads.size // Q8_BLOCK, dtype=torch.float16)
            return Cache(device.empty(*shape, heads.size, dtype=dtype), scales, ring)

        self.caches = {h: cache(h, (capacity.pages + 1) * PAGE_TOKENS) for h in network.caches}
        self.states: dict[Convolution | Recurrence, torch.Tensor] = {}  # float32 [slots, ...]
        for layer in network.states:
            if isinstance(layer, Convolution):
                taps, width = layer.weight.shape
                self.states[layer] = device.empty(slots, taps - 1, width)
            elif isinstance(layer, Recurrence):
                shape = (layer.count, layer.key_size, layer.value_size)
                self.states[layer] = device.empty(slots, *shape)
            else:
                assert layer.window is not None
                ring = PAGE_TOKENS * ring_pages(layer.window, capacity.tokens, network.max_length)
                self.caches[layer] = cache(layer, slots * ring, ring)

    def read_page(self, page: int) -> list[np.ndarray]:
        return [self.caches[heads].read(_page(page)) for heads in self._network.caches]

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        for heads, layer in zip(self._network.caches, layers, strict=True):
            self.caches[heads].write(_page(page), layer)

    def copy_page(self, source: int, target: int) -> None:
        for heads in self._network.caches:
            for array in (self.caches[heads].values, self.caches[heads].scales):
                if array is not None:
                    array[_page(target)] = array[_page(source)]

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        return [
            self.caches[layer].read(self._window(layer, slot, length))
            if isinstance(layer, Heads)
            else self.states[layer][slot].cpu().numpy().copy()
            for layer in self._network.states
        ]

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        for layer, state in zip(self._network.states, layers, strict=True):
            if isinstance(layer, Heads):
                self.caches[layer].write(self._window(layer, slot, length), state)
            else:
                self.states[layer][slot] = self._device.upload(state)

    def _window(self, heads: Heads, slot: int, length: int) -> torch.Tensor:
        """The cells that the token after `length` others will see."""
        assert heads.window is not None
        ring = self.caches[heads].ring
        positions = np.arange(max(0, length - heads.window + 1), length)
        return self._device.upload(slot * ring + positions % ring)


def _page(page: int) -> slice:
    return slice(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
