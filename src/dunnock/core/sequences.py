"""What a backend does for a context, and all that the scheduler asks of one.

This protocol is provisional: it may change in any release, and `VERSION` then goes up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dunnock.formats.tensor import Floats

VERSION = 1


@dataclass(frozen=True)
class Limits:
    """The checked settings of one context."""

    n_ctx: int  # tokens held, over all sequences
    n_batch: int  # tokens in one forward pass
    n_seq_max: int  # sequence ids are below this
    kv_type: str  # never "auto"


class Chunk(NamedTuple):
    """One sequence's part in a forward pass."""

    seq_id: int
    start: int  # the position of the first token, which is the sequence's length
    tokens: Sequence[int]
    outputs: Sequence[int]  # ascending indexes into `tokens`: the rows to return
    logits: bool = True  # if not, those rows are final hidden states
    remember: bool = False  # let `reuse` find these tokens; set on all of a sequence or none
    token_types: Sequence[int] | None = None  # one for each token; 0 by default
    snapshot: bool = False  # if the model `has_states`: let `reuse` find a prefix that ends here
    # If only this many of each row's largest logits matter, a backend may return rows of
    # [2, candidates] instead: ascending ids that include those, and then their logits.
    top: int = 0
    drafts: int = 0  # how many of the last tokens are guesses, which `truncate` may soon take back


class Sequences(Protocol):
    """Token sequences with their computed state. The caller holds the context's lock.

    Only `forward` and `restore` check their arguments. A call that raises changes no sequence.
    """

    version: int

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats]:
        """Extend distinct sequences in one pass. Raises `NoKvCacheSlot` past `n_ctx`.

        Unless the model `is_causal`, each chunk must be a whole sequence.

        Returns each chunk's rows, [outputs, vocabulary or width], valid until the next pass.
        """

    def tokens(self, seq_id: int) -> Sequence[int]:
        """The sequence's ids, to be read before the next call."""

    def used(self) -> int:
        """Tokens that count against `n_ctx`. Computing a token adds at most one."""

    def truncate(self, seq_id: int, length: int) -> None:
        """Keep at most `length` tokens."""

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of another sequence."""

    def reuse(self, seq_id: int, tokens: Sequence[int]) -> int:
        """Start an empty sequence on the longest remembered prefix of `tokens`; its length."""

    @property
    def reuse_unit(self) -> int:
        """`reuse` finds multiples of this many tokens; 0 if nothing is ever remembered."""

    def cached(self) -> int:
        """Remembered tokens that no sequence holds. They give way to new ones."""

    def dump(self, seq_id: int) -> bytes:
        """The sequence's computed state, without its ids."""

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        """Replace a sequence. The ids are valid, but `state` may hold anything."""
