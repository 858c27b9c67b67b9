"""Where the paged context meets a backend that implements `Ops`.

The context owns the bookkeeping: which page holds which tokens. An executor owns the memory and
the arithmetic. The context checks every id, position and page before it builds a `Step`.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from dunnock.formats.tensor import Floats

Ints = NDArray[np.int32]
KvType = Literal["f32", "f16"]

PAGE_TOKENS = 32


@dataclass(frozen=True)
class Capacity:
    """The most that an executor will be asked for. It takes memory only as it is used."""

    tokens: int  # in one step
    sequences: int  # in one step
    pages: int  # of KV cache; 0 for a network that keeps nothing
    kv_type: KvType


@dataclass(frozen=True)
class Step:
    """One forward pass. Each sequence's tokens are adjacent, at consecutive positions."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    token_types: Ints  # [tokens]
    offsets: Ints  # [sequences + 1]: sequence s has rows offsets[s] to offsets[s + 1]
    pages: Ints  # [sequences, pages]: position p is in pages[s, p // PAGE_TOKENS]; 0 past the end
    outputs: Ints  # [outputs]: the distinct rows whose hidden state is wanted, in any order
    logits: int  # how many of `outputs`, from the first, get logits too


@dataclass(frozen=True)
class StepResult:
    """Views that the next step may overwrite."""

    hidden: Floats  # [outputs, width]
    logits: Floats  # [logits, vocabulary]


class Executor(Protocol):
    """The KV cache and scratch memory of one context. One thread uses it at a time."""

    def forward(self, step: Step) -> StepResult:
        """If this raises, only the slots of the step's own tokens may have changed."""

    def read_page(self, page: int) -> list[np.ndarray]:
        """For each of the network's caches, [2, PAGE_TOKENS, KV heads, head size] in `kv_type`.

        Keys come first, then values. Slots that were never written hold anything.
        """

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        """The inverse of `read_page`."""

    def copy_page(self, source: int, target: int) -> None: ...


class Program(Protocol):
    """A network's weights as a backend holds them. Immutable, and shared by its executors."""

    def executor(self, capacity: Capacity) -> Executor: ...
