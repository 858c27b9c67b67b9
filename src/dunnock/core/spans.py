"""What the images in a sequence mean for its steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dunnock.core.executor import Step
from dunnock.core.image_encoder import ImageEncoder
from dunnock.core.sequences import Chunk
from dunnock.text.chat.image_prompt import Span


def overlapping(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    return [span for span in spans if span.start < stop and start < span.stop]


def chunk_stop(spans: Sequence[Span], start: int, stop: int) -> int:
    """Where a chunk from `start` can end: at `stop`, unless that is inside a block."""
    for span in spans:
        if span.crop.is_block and span.start < stop < span.stop:
            return span.start if start < span.start else span.stop
    return stop


def with_images(step: Step, chunks: Sequence[Chunk], images: ImageEncoder, has_axes: bool) -> Step:
    """The step of these chunks, with their embeddings. `has_axes` says that RoPE is M-RoPE."""
    tokens, horizons = step.tokens.copy(), step.positions.copy()
    places = np.repeat(step.positions[:, None], 3, axis=1)
    embeddings, embedded = [], []
    for chunk, offset in zip(chunks, step.offsets.tolist(), strict=False):
        start, stop = chunk.start, chunk.start + len(chunk.tokens)
        # In M-RoPE, a crop takes only as many positions as its longer side has tokens.
        lag = sum(s.crop.tokens - max(s.crop.grid) for s in chunk.spans if s.stop <= start)
        places[offset : offset + stop - start] -= lag
        for span in overlapping(chunk.spans, start, stop):
            crop, own = span.crop, np.arange(max(span.start, start), min(span.stop, stop))
            rows, within = own - start + offset, own - span.start
            embeddings.append(images.rows(crop)[within])
            embedded.append(rows)
            tokens[rows] = images.vision().tower.filler
            if crop.is_block:
                assert span.stop <= stop
                horizons[rows] = span.stop - 1
            grid = np.stack([0 * within, *np.divmod(within, crop.grid.width)], axis=1)
            places[rows] = span.start - lag + grid
            places[rows[-1] + 1 : offset + stop - start] -= crop.tokens - max(crop.grid)
            lag += crop.tokens - max(crop.grid)
    return replace(
        step,
        tokens=tokens,
        embeddings=np.concatenate(embeddings) if embeddings else None,
        embedded=np.concatenate(embedded, dtype=np.int32) if embedded else None,
        rope_positions=places if has_axes else None,
        horizons=horizons,
    )
