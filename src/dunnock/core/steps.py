"""From chunks to an executor's step, and from its result back to each chunk's rows."""

from collections.abc import Callable, Sequence, Sized
from typing import Protocol

import numpy as np

from dunnock.core.executor import Ints, Step, StepResult
from dunnock.core.sequences import Chunk, Limits
from dunnock.errors import DecodeError, NoKvCacheSlot, NTokensZero, NtokTooLarge
from dunnock.formats.tensor import Floats


class Bounds(Protocol):
    """What the checks read of a `Network`, for a backend that has none."""

    @property
    def vocabulary(self) -> int: ...
    @property
    def token_types(self) -> int: ...
    @property
    def states(self) -> Sized: ...
    @property
    def head(self) -> object | None: ...


def check_chunks(chunks: Sequence[Chunk], network: Bounds, limits: Limits) -> int:
    """Kernels trust a step. This checks all but where chunks start, and counts their tokens."""
    if not chunks:
        raise NTokensZero("the batch is empty")
    seen: set[int] = set()
    count = 0
    for chunk in chunks:
        tokens, types = chunk.tokens, chunk.token_types
        if chunk.seq_id in seen or not 0 <= chunk.seq_id < limits.n_seq_max:
            raise DecodeError(f"sequence {chunk.seq_id} is out of range or named twice")
        seen.add(chunk.seq_id)
        if not tokens or min(tokens) < 0 or max(tokens) >= network.vocabulary:
            raise DecodeError("a chunk needs tokens, all of them in the vocabulary")
        if types is not None:
            if len(types) != len(tokens) or min(types) < 0 or max(types) >= network.token_types:
                raise DecodeError(f"each token needs a type below {network.token_types}")
            if (chunk.remember or network.states) and any(types):
                raise DecodeError("token types are not kept, so these tokens cannot have any")
        if chunk.outputs:
            if not _ascends(chunk.outputs, len(tokens)):
                raise DecodeError("a chunk's outputs must be ascending rows of its own")
            if chunk.logits and network.head is None:
                raise DecodeError("this model gives no logits")
        count += len(tokens)
    if count > limits.n_batch:
        raise NtokTooLarge(count, limits.n_batch)
    return count


def check_starts(chunks: Sequence[Chunk], tokens: Callable[[int], Sized]) -> None:
    for chunk in chunks:
        if chunk.start != len(tokens(chunk.seq_id)):
            raise DecodeError(f"position {chunk.start} does not continue sequence {chunk.seq_id}")


def check_room(count: int, used: int, limits: Limits) -> None:
    if used + count > limits.n_ctx:
        raise NoKvCacheSlot(
            f"the KV cache is full: {count} tokens do not fit beside the {used} that it holds, "
            f"with n_ctx at {limits.n_ctx}"
        )


def check_length(chunks: Sequence[Chunk], longest: int) -> None:
    for chunk in chunks:
        if chunk.start + len(chunk.tokens) > longest:
            raise DecodeError(f"the model takes at most {longest} tokens in a sequence")


def build_step(chunks: Sequence[Chunk], pages: Ints) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    logits: list[int] = []
    hidden: list[int] = []
    offsets = [0]
    for chunk in chunks:
        (logits if chunk.logits else hidden).extend([offsets[-1] + i for i in chunk.outputs])
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        offsets.append(len(tokens))
    types = np.zeros(len(tokens), np.int32)
    for chunk, start in zip(chunks, offsets, strict=False):
        if chunk.token_types is not None:
            types[start : start + len(chunk.tokens)] = chunk.token_types
    tops = [chunk.top for chunk in chunks if chunk.logits and chunk.outputs]
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        token_types=types,
        offsets=np.array(offsets, np.int32),
        pages=pages,
        slots=np.array([chunk.seq_id for chunk in chunks], np.int32),
        outputs=np.array(logits + hidden, np.int32),
        logits=len(logits),
        top=max(tops) if tops and all(tops) else 0,
    )


def split_result(chunks: Sequence[Chunk], result: StepResult) -> list[Floats]:
    rows, logits, hidden = [], 0, len(result.logits)
    for chunk in chunks:
        if chunk.logits:
            rows.append(result.logits[logits : (logits := logits + len(chunk.outputs))])
        else:
            rows.append(result.hidden[hidden : (hidden := hidden + len(chunk.outputs))])
    return rows


def _ascends(rows: Sequence[int], count: int) -> bool:
    ordered = rows.step > 0 if isinstance(rows, range) else list(rows) == sorted(set(rows))
    return ordered and rows[0] >= 0 and rows[-1] < count
