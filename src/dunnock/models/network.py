"""What a family makes of a checkpoint, and all that a backend needs to run it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np

from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.blocks import Layer, LayerTap, PerLayerStack, Stack
from dunnock.models.classifier import Classifier, Dense
from dunnock.models.ops import Convolution, Experts, Heads, Linear, Ops, Origin, Recurrence, T

Part = TypeVar("Part")
Stateful = Heads | Convolution | Recurrence


class Backbone(Protocol):
    """A dataclass of blocks."""

    def __call__(self, ops: Ops[T]) -> T:
        """The final hidden states of the rows that the step wants."""


@dataclass(frozen=True)
class Network:
    """Every shape in it has been checked against every other: backends rely on that."""

    family: str
    body: Backbone
    head: Linear | None  # hidden states -> logits; None if the model does not generate
    width: int  # of a hidden state
    vocabulary: int  # token ids are below this
    max_length: int  # positions are below this
    token_types: int = 1  # token type ids are below this
    logit_scale: float = 1.0
    logit_cap: float | None = None  # scaled logits become `cap * tanh(logits / cap)`
    classifier: Classifier | None = None
    projection: tuple[Dense, ...] = ()  # a GGUF's Dense modules, which follow pooling
    padding: int | None = None  # the token that RoBERTa's learned positions skip
    borrowed: frozenset[Tensor] = frozenset()  # in a draft head: those that its target holds

    @cached_property
    def caches(self) -> tuple[Heads, ...]:
        """The layers that keep every token's keys and values, in pages."""
        return tuple(heads for heads in self._caching if heads.window is None)

    @cached_property
    def states(self) -> tuple[Stateful, ...]:
        """The layers that keep a bounded state for each sequence. Dumps rely on this order."""
        windowed = (heads for heads in self._caching if heads.window is not None)
        return (*windowed, *self.parts(Convolution), *self.parts(Recurrence))

    @property
    def _caching(self) -> list[Heads]:
        return [heads for heads in self.parts(Heads) if heads.causal and heads.source is None]

    @property
    def depth(self) -> int:
        return len(self.parts(Layer))

    def body_for(self, layer: int | None) -> Backbone:
        """The body that gives the hidden states after so many layers, or with None the final ones.

        A decoder still runs whole, so the prefix cache can trust all that the step leaves behind.
        """
        if layer is None:
            return self.body
        assert isinstance(self.body, Stack | PerLayerStack)
        return LayerTap(self.body, layer, finishes=self.is_causal)

    def ranks(self, tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Each token's place in its whole sequence, from 1. Padding has 0, and takes no place."""
        counted = tokens != self.padding
        before = np.cumsum(counted) - counted
        ranks: np.ndarray = before - np.repeat(before[offsets[:-1]], np.diff(offsets)) + 1
        return np.where(counted, ranks, 0)

    def finish_logits(self, logits: Floats) -> Floats:
        """Scale and cap what `head` gave, in place."""
        if self.logit_cap is None and self.logit_scale == 1:
            return logits
        for row in logits:  # one at a time, so that NumPy treats each alike in any batch
            row *= np.float32(self.logit_scale / (self.logit_cap or 1))
            if self.logit_cap is not None:
                np.tanh(row, out=row)
                row *= np.float32(self.logit_cap)
        return logits

    @property
    def borrows_cache(self) -> bool:
        """Whether it is a draft head that attends to its target's keys and values."""
        return bool(self.borrowed) and any(heads.source for heads in self.parts(Heads))

    @property
    def is_causal(self) -> bool:
        return all(heads.causal for heads in self.parts(Heads))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those that a backend must load for it."""
        return tuple(tensor for tensor in self.parts(Tensor) if tensor not in self.borrowed)

    @property
    def active_parameters(self) -> int:
        """The values in all matrices, less those of the experts that a token does not use."""
        total = sum(tensor.rows * tensor.columns for tensor in self.tensors)
        for experts in self.parts(Experts):
            _, width, inner = experts.down.weight.shape
            total -= 3 * width * inner * (experts.count - experts.routing.active)
        return total

    def parts(self, kind: type[Part]) -> tuple[Part, ...]:
        """Each distinct `kind` of object in the network, in order."""
        return tuple(part for part in self._parts if isinstance(part, kind))

    @cached_property
    def _parts(self) -> tuple[object, ...]:
        return tuple({id(part): part for part in _walk(self)}.values())[1:]


def _walk(node: object) -> Iterator[object]:
    if isinstance(node, tuple) and not isinstance(node, Origin):
        for child in node:
            yield from _walk(child)
    elif isinstance(node, np.ndarray):
        yield node
    elif is_dataclass(node):
        yield node
        for field in fields(node):
            yield from _walk(getattr(node, field.name))
