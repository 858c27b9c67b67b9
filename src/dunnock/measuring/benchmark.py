"""Timing the forward call that serves requests, on random tokens and with no sampling."""

import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from dunnock.core.context import Context
from dunnock.core.model import Model
from dunnock.core.sequences import Chunk
from dunnock.errors import ContextLengthExceeded
from dunnock.progress import track

_RUNS = 3  # after one to warm up
_STEP_TOKENS = 512


def measure(
    model: Model,
    kv_type: str,
    *,
    prompt: int,
    generate: int,
    depth: int,
    batch: int,
    watch: Callable[[str], AbstractContextManager[object]],
) -> dict[str, list[float]]:
    """Tokens a second in each run of `prefill` and of `decode`, over all `batch` sequences.

    The runs that count happen inside `watch(phase)`.
    """
    length = depth + max(prompt, generate)
    if length > model.max_model_len:
        raise ContextLengthExceeded(
            f"this needs sequences of {length} tokens, and the model takes {model.max_model_len}"
        )
    builder = model.context().with_n_ctx(batch * length).with_n_seq_max(batch)
    context = builder.with_n_batch(max(_STEP_TOKENS, batch)).with_kv_type(kv_type).build()
    tokens = random.Random(0)
    for step in track(_prefill(context, tokens, 0, depth), "Filling the cache"):
        context.sequences.forward(step)

    rates: dict[str, list[float]] = {}
    for phase, steps_of, count in (("prefill", _prefill, prompt), ("decode", _decode, generate)):
        runs = []
        for run in range(1 + _RUNS if count else 0):  # no progress bar: its thread would be timed
            steps = steps_of(context, tokens, depth, count)
            started = time.perf_counter()
            with watch(phase) if run else nullcontext():
                for step in steps:
                    context.sequences.forward(step)
            runs.append(batch * count / (time.perf_counter() - started))
            _rewind(context, depth)
        rates[phase] = runs[1:]
    return rates


def _rewind(context: Context, depth: int) -> None:
    """States catch up at the step after a truncation, so take one that is not timed."""
    for seq_id in range(context.n_seq_max):
        last = context.tokens(seq_id)[:depth][-1:] if context.model.has_states else []
        context.truncate(seq_id, depth - len(last))
        if last:
            context.sequences.forward([Chunk(seq_id, depth - 1, last, ())])


def _prefill(context: Context, source: random.Random, start: int, count: int) -> list[list[Chunk]]:
    """Full steps that add `count` tokens to each sequence, with logits for its last."""
    steps: list[list[Chunk]] = []
    room = 0
    for seq_id in range(context.n_seq_max):
        position, stop = start, start + count
        while position < stop:
            if not room:
                steps.append([])
                room = context.max_batch_len
            size = min(room, stop - position)
            tokens = source.choices(range(context.model.vocabulary), k=size)
            outputs = [size - 1] if position + size == stop else []
            steps[-1].append(Chunk(seq_id, position, tokens, outputs))
            position, room = position + size, room - size
    return steps


def _decode(context: Context, source: random.Random, start: int, count: int) -> list[list[Chunk]]:
    vocabulary, ids = context.model.vocabulary, range(context.n_seq_max)
    return [
        [Chunk(seq_id, position, [source.randrange(vocabulary)], [0]) for seq_id in ids]
        for position in range(start, start + count)
    ]
