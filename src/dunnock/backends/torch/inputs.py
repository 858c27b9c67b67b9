"""A step's arrays on the device. They travel there together, in one copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dunnock.core.executor import Ints, Step

_ALIGNMENT = 4  # values: Triton compiles a kernel anew for a pointer that is not on 16 bytes


@dataclass(frozen=True)
class Inputs:
    """As in `Step`, all int32."""

    tokens: torch.Tensor
    positions: torch.Tensor
    token_types: torch.Tensor
    owners: torch.Tensor  # [tokens]: the sequence of each
    rope_positions: torch.Tensor
    horizons: torch.Tensor
    outputs: torch.Tensor
    offsets: torch.Tensor
    slots: torch.Tensor
    pages: torch.Tensor  # [pages, sequences]: last and transposed, so a short step is a prefix
    longest: int  # the most tokens that one sequence has in the step
    ranks: torch.Tensor | None = None  # [tokens], for a network with `padding`
    embeddings: torch.Tensor | None = None  # float32
    embedded: torch.Tensor | None = None


def upload(step: Step, place: torch.device) -> Inputs:
    arrays = _arrays(step)
    buffer = torch.from_numpy(_packed(arrays)).to(place)
    return _views(buffer, arrays, int(np.diff(step.offsets).max()))


class PaddedInputs:
    """Inputs at fixed addresses, for `size` sequences of one token each.

    A padding row is a sequence at position 0, in a page and a slot that no real one is given.
    """

    def __init__(
        self, size: int, width: int, spare_page: int, spare_slot: int, place: torch.device
    ) -> None:
        self._size, self._spare_page, self._spare_slot = size, spare_page, spare_slot
        none = np.zeros(0, np.int32)
        blank = Step(none, none, none, none, np.zeros((0, width), np.int32), none, none, 0)
        arrays = _arrays(self._padded(blank))
        self._buffer = torch.from_numpy(_packed(arrays)).to(place)
        self.inputs = _views(self._buffer, arrays, 1)

    def fill(self, step: Step) -> None:
        packed = _packed(_arrays(self._padded(step)))
        self._buffer[: len(packed)].copy_(torch.from_numpy(packed))

    def _padded(self, step: Step) -> Step:
        def padded(array: Ints, filler: int = 0) -> Ints:
            whole = np.full((self._size, *array.shape[1:]), filler, np.int32)
            whole[: len(array)] = array
            return whole

        return Step(
            tokens=padded(step.tokens),
            positions=padded(step.positions),
            token_types=padded(step.token_types),
            offsets=np.arange(self._size + 1, dtype=np.int32),
            pages=padded(step.pages, self._spare_page),
            slots=padded(step.slots, self._spare_slot),
            outputs=padded(step.outputs),
            logits=step.logits,
            rope_positions=padded(_rope_positions(step)),
        )


def _rope_positions(step: Step) -> Ints:
    own = step.rope_positions
    return np.repeat(step.positions[:, None], 3, axis=1) if own is None else own


def _arrays(step: Step) -> list[Ints]:
    """In the order of `Inputs`."""
    owners = np.repeat(np.arange(len(step.slots), dtype=np.int32), np.diff(step.offsets))
    by_token = [step.tokens, step.positions, step.token_types, owners, _rope_positions(step)]
    by_token.append(step.positions if step.horizons is None else step.horizons)
    return [*by_token, step.outputs, step.offsets, step.slots, step.pages.T]


def _starts(arrays: list[Ints]) -> list[int]:
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + array.size + -array.size % _ALIGNMENT)
    return starts


def _packed(arrays: list[Ints]) -> Ints:
    *starts, size = _starts(arrays)
    packed = np.zeros(size, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        packed[start : start + array.size] = array.ravel()
    return packed


def _views(buffer: torch.Tensor, arrays: list[Ints], longest: int) -> Inputs:
    views: list[Any] = [
        buffer[start : start + array.size].view(array.shape)
        for start, array in zip(_starts(arrays), arrays, strict=False)
    ]
    return Inputs(*[*views, longest])
