"""From chunks to an executor's step, and from its result back to each chunk's rows."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Self

import numpy as np

from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Ints, Step, StepResult
from dunnock.core.sequences import MOST_DRAFTS, Adapter, Chunk, Limits, Rows
from dunnock.errors import DecodeError, NoKvCacheSlot, NTokensZero, NtokTooLarge
from dunnock.models.network import Network


@dataclass(frozen=True)
class Bounds:
    """What a chunk must keep within."""

    limits: Limits
    vocabulary: int
    max_length: int
    has_logits: bool
    token_types: int = 1

    @property
    def longest(self) -> int:
        return min(self.max_length, self.limits.n_ctx)

    @classmethod
    def of(cls, network: Network, limits: Limits) -> Self:
        types = 1 if network.states else network.token_types  # a replay would not know them
        return cls(limits, network.vocabulary, network.max_length, bool(network.head), types)


def check_chunks(
    chunks: Sequence[Chunk], bounds: Bounds, held: Callable[[int], Sized], used: int | None
) -> int:
    """Kernels trust a step, so this is the last check. Returns the number of tokens.

    `held` gives a sequence's tokens. `used` counts against `n_ctx`, unless nothing is cached.
    """
    if not chunks:
        raise NTokensZero("the batch is empty")
    seen: set[int] = set()
    count = 0
    for chunk in chunks:
        tokens, types = chunk.tokens, chunk.token_types
        if chunk.seq_id in seen or not 0 <= chunk.seq_id < bounds.limits.n_seq_max:
            raise DecodeError(f"sequence {chunk.seq_id} is out of range or named twice")
        seen.add(chunk.seq_id)
        if not tokens or min(tokens) < 0 or max(tokens) >= bounds.vocabulary:
            raise DecodeError("a chunk needs tokens, all of them in the vocabulary")
        if chunk.start != len(held(chunk.seq_id)):
            raise DecodeError(f"position {chunk.start} does not continue sequence {chunk.seq_id}")
        if not 0 <= chunk.drafts <= MOST_DRAFTS:
            raise DecodeError(f"a sequence may end in at most {MOST_DRAFTS} drafts")
        if not 0 <= chunk.hidden <= len(tokens):
            raise DecodeError("a chunk has only one hidden state for each token")
        if chunk.layer != chunks[0].layer or (chunk.layer is not None and chunk.logits):
            raise DecodeError("a pass gives the hidden states of one layer, or else logits")
        if types is not None:
            if len(types) != len(tokens) or min(types) < 0 or max(types) >= bounds.token_types:
                raise DecodeError(f"each token needs a type below {bounds.token_types}")
            if chunk.remember and any(types):
                raise DecodeError("token types are not kept, so these tokens cannot have any")
        if chunk.outputs:
            if not _ascends(chunk.outputs, len(tokens)):
                raise DecodeError("a chunk's outputs must be ascending rows of its own")
            if chunk.logits and not bounds.has_logits:
                raise DecodeError("this model gives no logits")
        count += len(tokens)
    if count > bounds.limits.n_batch:
        raise NtokTooLarge(count, bounds.limits.n_batch)
    if used is not None:
        check_room(count, used, bounds.limits)
    if any(chunk.start + len(chunk.tokens) > bounds.longest for chunk in chunks):
        raise DecodeError(f"the model takes at most {bounds.longest} tokens in a sequence")
    return count


def check_room(count: int, used: int, limits: Limits) -> None:
    if used + count > limits.n_ctx:
        raise NoKvCacheSlot(
            f"the KV cache is full: {count} tokens do not fit beside the {used} that it holds, "
            f"with n_ctx at {limits.n_ctx}"
        )


def with_adapter(chunks: Sequence[Chunk], adapter: Adapter | None) -> Sequence[Chunk]:
    """The chunks, with `adapter` in each that names none."""
    if adapter is None:
        return chunks
    return [chunk if chunk.adapter else chunk._replace(adapter=adapter) for chunk in chunks]


def build_step(chunks: Sequence[Chunk], page_table: Ints) -> Step:
    """`page_table` has a row for each sequence id."""
    tokens: list[int] = []
    positions: list[int] = []
    logits: list[int] = []
    hidden: list[int] = []
    others: list[int] = []
    offsets, longest = [0], 0
    for chunk in chunks:
        (logits if chunk.logits else hidden).extend([offsets[-1] + i for i in chunk.outputs])
        last = range(len(chunk.tokens) - chunk.hidden, len(chunk.tokens))
        others += [offsets[-1] + i for i in last if i not in chunk.outputs]
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        offsets.append(len(tokens))
        longest = max(longest, positions[-1] + 1)
    types = np.zeros(len(tokens), np.int32)
    for chunk, start in zip(chunks, offsets, strict=False):
        if chunk.token_types is not None:
            types[start : start + len(chunk.tokens)] = chunk.token_types
    slots = np.array([chunk.seq_id for chunk in chunks], np.int32)
    tops = [chunk.top for chunk in chunks if chunk.logits and chunk.outputs]
    adapters = [chunk.adapter.weights if chunk.adapter else None for chunk in chunks]
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        token_types=types,
        offsets=np.array(offsets, np.int32),
        pages=page_table[slots, : ceil_div(longest, PAGE_TOKENS)],
        slots=slots,
        outputs=np.array(logits + hidden + others, np.int32),
        logits=len(logits),
        top=max(tops) if tops and all(tops) else 0,
        layer=chunks[0].layer,
        drafts={chunk.seq_id: chunk.drafts for chunk in chunks if chunk.drafts},
        adapters=adapters if any(adapters) else None,
    )


def split_result(chunks: Sequence[Chunk], result: StepResult) -> list[Rows]:
    rows, logits, hidden = [], 0, len(result.logits.values)
    for chunk in chunks:
        if chunk.logits:
            rows.append(result.logits.part(logits, logits := logits + len(chunk.outputs)))
        else:
            rows.append(Rows(result.hidden[hidden : (hidden := hidden + len(chunk.outputs))]))
    return rows


def with_hidden(
    rows: list[Rows], chunks: Sequence[Chunk], step: Step, result: StepResult
) -> list[Rows]:
    """Each chunk's rows, with the hidden states that it wants beside them."""
    places = np.empty_like(step.tokens)
    places[step.outputs] = np.arange(len(step.outputs))
    return [
        own._replace(hidden=result.hidden[places[stop - chunk.hidden : stop]])
        for own, chunk, stop in zip(rows, chunks, step.offsets[1:].tolist(), strict=True)
    ]


def _ascends(rows: Sequence[int], count: int) -> bool:
    ordered = rows.step > 0 if isinstance(rows, range) else list(rows) == sorted(set(rows))
    return ordered and rows[0] >= 0 and rows[-1] < count
