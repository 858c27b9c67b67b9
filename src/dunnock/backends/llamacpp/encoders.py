"""An encoder's sequences. Each is computed in one pass, and only its ids are kept."""

from collections.abc import Iterator, Sequence

from dunnock.backends.llamacpp.native import NativeContext, Settings, Weights
from dunnock.core.encoder_sequences import EncoderSequences
from dunnock.core.sequences import Chunk, Rows
from dunnock.core.steps import Bounds

# llama.cpp scores every token of a call against every other, so a step is cut into small calls.
_CALL_TOKENS = 256
_CALL_SEQUENCES = 64


def open_encoder(weights: Weights, bounds: Bounds, threads: int, ranks: bool) -> EncoderSequences:
    tokens = max(_CALL_TOKENS, min(bounds.longest, bounds.limits.n_batch))
    settings = Settings(
        cells=tokens,
        tokens=tokens,
        sequences=_CALL_SEQUENCES,
        kv_type=bounds.limits.kv_type,
        threads=threads,
        whole=True,
        ranks=ranks,
    )
    executor = NativeContext(weights, settings)

    def compute(chunks: Sequence[Chunk]) -> list[Rows]:
        rows: list[Rows] = []
        for call in _calls(chunks):
            for seq_id in range(_CALL_SEQUENCES):  # a few encoders fill a cache all the same
                executor.clear(seq_id)
            rows += map(Rows, executor.forward(call))
        return rows

    return EncoderSequences(bounds, compute)


def _calls(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    call: list[Chunk] = []
    tokens = 0
    for chunk in chunks:
        if call and (tokens + len(chunk.tokens) > _CALL_TOKENS or len(call) == _CALL_SEQUENCES):
            yield call
            call, tokens = [], 0
        call.append(chunk._replace(seq_id=len(call), logits=False))
        tokens += len(chunk.tokens)
    yield call
