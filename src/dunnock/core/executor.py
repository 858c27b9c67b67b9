"""Where the paged context meets a backend that implements `Ops`.

The context owns the bookkeeping: which page holds which tokens. An executor owns the memory and
the arithmetic. The context checks every id, position and page before it builds a `Step`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from dunnock.checks import ceil_div
from dunnock.core.sequences import MOST_DRAFTS, AdapterWeights, KvType, Rows
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Update

Ints = NDArray[np.int32]

PAGE_TOKENS = 32


@dataclass(frozen=True)
class Capacity:
    """The most that an executor will be asked for. It takes memory only as it is used."""

    tokens: int  # in one step
    sequences: int  # in one step, and the number of slots for their states
    pages: int  # of KV cache; 0 for a network that keeps nothing
    kv_type: KvType


def ring_pages(window: int, step_tokens: int, max_length: int) -> int:
    """The pages that a windowed layer cycles through in each slot: its window, and one step or
    the drafts that may be taken back.
    """
    tokens = window - 1 + max(step_tokens, MOST_DRAFTS)
    return min(ceil_div(tokens, PAGE_TOKENS) + 1, ceil_div(max_length, PAGE_TOKENS))


@dataclass(frozen=True)
class Step:
    """One forward pass. Each sequence's tokens are adjacent, at consecutive positions."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    token_types: Ints  # [tokens]
    offsets: Ints  # [sequences + 1]: sequence s has rows offsets[s] to offsets[s + 1]
    pages: Ints  # [sequences, pages]: position p is in pages[s, p // PAGE_TOKENS]; 0 past the end
    slots: Ints  # [sequences]: where each keeps its state, which starts afresh at position 0
    outputs: Ints  # [outputs]: the distinct rows whose hidden state is wanted, in any order
    logits: int  # how many of `outputs`, from the first, get logits too
    top: int = 0  # as in `Chunk`, for all of the logits
    layer: int | None = None  # as in `Chunk`: the step runs `Network.body_for(layer)`
    drafts: Mapping[int, int] = field(default_factory=dict)  # as in `Chunk`, by slot
    # The rest are for images, and a draft head gets its hidden states as `embeddings`. That has a
    # row for each of the step's rows in `embedded`.
    embeddings: Floats | None = None
    embedded: Ints | None = None
    rope_positions: Ints | None = None  # [tokens, 3], for M-RoPE; by default, `positions` thrice
    horizons: Ints | None = None  # [tokens]: the last position that each sees; by default, its own
    adapters: Sequence[AdapterWeights | None] | None = None  # [sequences], if any has one


def sequences_of(step: Step, rows: int, follows_outputs: bool) -> np.ndarray:
    """The sequence of each row of a value, for a backend that computes each operation at once.

    Once `Ops.outputs` has been called, rows are the step's outputs, of which the first get logits.
    Only the layers after a step's `layer` go on with every token.
    """
    has_all = rows == len(step.tokens) and not (follows_outputs and step.layer is None)
    tokens = np.arange(rows) if has_all else step.outputs[:rows]
    return np.asarray(step.offsets[1:].searchsorted(tokens, "right"))


@dataclass(frozen=True)
class StepResult:
    """Views that the next step may overwrite."""

    hidden: Floats  # [outputs, width]
    logits: Rows


class Executor(Protocol):
    """The KV cache and scratch memory of one context. One thread uses it at a time."""

    # Whether a slot's next step may start at any of its drafts. A ring allows that as it is. A
    # recurrence must keep a checkpoint of its state from before the first draft.
    rolls_back: bool

    def forward(self, step: Step) -> StepResult:
        """If this raises, the step's states are lost, and pages have changed at most at the
        step's own positions.
        """

    def read_page(self, page: int) -> list[np.ndarray]:
        """For each of the network's caches, [2, PAGE_TOKENS, KV heads, head size] in `kv_type`.

        Keys come first, then values. Positions that were never written hold anything. In q8_0 and
        q4_0, the last axis is a head's bytes, as GGUF's blocks of that name.
        """

    def write_page(self, page: int, layers: list[np.ndarray]) -> None:
        """The inverse of `read_page`."""

    def copy_page(self, source: int, target: int) -> None: ...

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        """A copy of each of the network's states, for the sequence of `length` tokens in `slot`.
        If it `rolls_back`, these are all of the slot's tokens but its drafts.

        A windowed layer's is like a page of its last `min(length, window - 1)` tokens. The others
        are float32, in the shapes that their operations give.
        """

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        """The inverse of `read_state`."""

    def draft_head(self, network: Network, capacity: Capacity) -> "Executor":
        """Load a draft head, and make an executor for its steps.

        That shares the tensors which the head has `borrowed`. If the head's layers have a `source`,
        it reads this executor's keys and values, and writes none.
        """


@runtime_checkable
class InPlace(Protocol):
    """An executor whose pages lie in the host's memory. Only these can be cached on disk."""

    def page_memory(self, page: int) -> list[np.ndarray]:
        """Contiguous views of a page, in any layout. Another thread may read a full page's."""

    def fingerprint(self) -> str:
        """What its bits depend on, beside the model, NumPy and dunnock's own source."""


class Program(Protocol):
    """A network's weights as a backend holds them. Immutable, and shared by its executors."""

    def executor(self, capacity: Capacity) -> Executor: ...


@runtime_checkable
class Adapting(Protocol):
    """A program that runs adapters. The executors of any other never get a step with one."""

    def adapter(self, updates: Mapping[Linear, Update]) -> AdapterWeights:
        """Any thread may call this, while executors run too."""
