"""What a family makes of a checkpoint, and all that a backend needs to run it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Heads, Linear, Ops, T

Part = TypeVar("Part")


class Body(Protocol):
    """A dataclass of blocks."""

    def __call__(self, ops: Ops[T]) -> T:
        """The final hidden states of the rows that the step wants."""


@dataclass(frozen=True)
class Network:
    """Every shape in it has been checked against every other: backends rely on that."""

    family: str
    body: Body
    head: Linear | None  # hidden states -> logits; None if the model does not generate
    width: int  # of a hidden state
    vocabulary: int  # token ids are below this
    max_length: int  # positions are below this

    @cached_property
    def caches(self) -> tuple[Heads, ...]:
        """The layers that keep keys and values, in order."""
        return tuple(heads for heads in self.parts(Heads) if heads.causal)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.parts(Tensor)

    def parts(self, kind: type[Part]) -> tuple[Part, ...]:
        """Each distinct `kind` of object in the network, in order."""
        return tuple({id(part): part for part in _walk(self, kind)}.values())


def _walk(node: object, kind: type[Part]) -> Iterator[Part]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for child in node:
            yield from _walk(child, kind)
    elif is_dataclass(node):
        for field in fields(node):
            yield from _walk(getattr(node, field.name), kind)
