"""What a sequence keeps between steps, in three kinds behind one protocol.

| Kind | Layers | Lives in | Takes back a draft by | A cached prefix ends at |
| --- | --- | --- | --- | --- |
| Paged | Full attention | `Pages` | Letting go of pages | Any page |
| Ring | Sliding windows | `Slots` | Writing over it | A snapshot |
| Recurrent | Convolution, DeltaNet | `Slots` | Going on from a checkpoint | A snapshot |
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from dunnock.core.prefixes import History
from dunnock.core.sequences import Chunk


class Memory(Protocol):
    """The bookkeeping for some of a network's layers. The executor holds their values."""

    def find(self, keys: Iterable[bytes]) -> list[bytes]:
        """Of a prompt's prefix keys, those up to the last that a sequence could resume from."""

    def resume(self, seq_id: int, history: History) -> None:
        """Start an empty sequence on a prefix that `find` gave."""

    def prepare(self, chunk: Chunk, history: History) -> None:
        """Get ready for a step with this chunk, and checkpoint what its drafts would destroy."""

    def commit(self, chunk: Chunk, history: History) -> None:
        """The step has succeeded, and `history` has the chunk's tokens."""

    def roll_back(self, seq_id: int, length: int) -> None:
        """Keep at most `length` tokens, also after a step that failed. This never computes."""

    def fork(self, source: int, target: int) -> None:
        """Make the empty sequence `target` a copy."""

    def read(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        """Fill in its own layers of a dump."""

    def write(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        """Fill an empty sequence from its own layers of a dump."""

    def audit(self, histories: dict[int, History]) -> None:
        """Assert that it agrees with the sequences that hold anything."""
