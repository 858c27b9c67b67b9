"""What a backend does for a context, and all that the scheduler asks of one.

This protocol is provisional: it may change in any release, and `VERSION` then goes up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from dunnock.formats.tensor import Floats
from dunnock.text.chat.image_prompt import Span

VERSION = 4
MOST_DRAFTS = 15  # at the end of one sequence

KvType = Literal["f32", "f16", "q8_0", "q4_0"]


@dataclass(frozen=True)
class Limits:
    """The checked settings of one context."""

    n_ctx: int  # tokens held, over all sequences
    n_batch: int  # tokens in one forward pass
    n_seq_max: int  # sequence ids are below this
    kv_type: KvType


class AdapterWeights(Protocol):
    """An adapter's updates as one program holds them."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Adapter:
    """A loaded adapter. Two are equal if they compute the same, whatever their names."""

    digest: bytes
    weights: AdapterWeights = field(compare=False, repr=False)


class Chunk(NamedTuple):
    """One sequence's part in a forward pass."""

    seq_id: int
    start: int  # the position of the first token, which is the sequence's length
    tokens: Sequence[int]
    outputs: Sequence[int]  # ascending indexes into `tokens`: the rows to return
    logits: bool = True  # if not, those rows are final hidden states
    remember: bool = False  # let `reuse` find these tokens; set on all of a sequence or none
    token_types: Sequence[int] | None = None  # one for each token; 0 by default
    snapshot: bool = False  # where `needs_snapshots`: let `reuse` find a prefix that ends here
    top: int = 0  # if only this many of each row's largest logits matter, a shortlist will do
    # How many of the sequence's last tokens, with this chunk's, are guesses. `truncate` can take
    # those back at little cost.
    drafts: int = 0
    spans: Sequence[Span] = ()  # all of the sequence's images, in this chunk or not
    hidden: int = 0  # for a draft head: how many of the last tokens' hidden states to return too
    # The rows are the hidden states after so many layers, fewer than `Recipe.depth`, in place of
    # the final ones. All the chunks of a pass must agree on it.
    layer: int | None = None
    # The same in all of a sequence's chunks; by default, the model's own. Only the sequences of a
    # `PagedModel` are given one, and their `reuse` then gets it too.
    adapter: Adapter | None = None


class Rows(NamedTuple):
    """Logits or hidden states, valid until the next pass."""

    values: Floats  # [rows, vocabulary or width], or for a shortlist [rows, candidates]
    ids: np.ndarray | None = None  # of a shortlist's candidates, ascending in each row
    hidden: Floats | None = None  # those that `Chunk.hidden` asked for, in a copy of their own

    def part(self, start: int, stop: int) -> "Rows":
        return Rows(self.values[start:stop], None if self.ids is None else self.ids[start:stop])

    def copy(self) -> "Rows":
        return Rows(self.values.copy(), None if self.ids is None else self.ids.copy())


class Sequences(Protocol):
    """Token sequences with their computed state. The caller holds the context's lock.

    Only `forward` and `restore` check their arguments. A call that raises changes no sequence.
    """

    version: int
    reuse_unit: int  # `reuse` finds multiples of this many tokens; 0 if nothing is remembered
    needs_snapshots: bool  # `reuse` finds only prefixes at which a snapshot was taken

    def forward(self, chunks: Sequence[Chunk]) -> list[Rows]:
        """Extend distinct sequences in one pass. Raises `NoKvCacheSlot` past `n_ctx`.

        For an encoder, each chunk must be a whole sequence.
        """

    def tokens(self, seq_id: int) -> Sequence[int]:
        """The sequence's ids, to be read before the next call."""

    def used(self) -> int:
        """Tokens that count against `n_ctx`. Computing a token adds at most one."""

    def truncate(self, seq_id: int, length: int) -> None:
        """Keep at most `length` tokens."""

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of another sequence."""

    def reuse(self, seq_id: int, tokens: Sequence[int], spans: Sequence[Span] = ()) -> int:
        """Start an empty sequence on the longest remembered prefix of `tokens`; its length."""

    def cached(self) -> int:
        """Remembered tokens that no sequence holds. With `used`, they never pass `n_ctx`."""

    def dump(self, seq_id: int) -> bytes:
        """The sequence's computed state, without its ids."""

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        """Replace a sequence. The ids are valid, but `state` may hold anything."""
