"""An encoder's sequences. Each is computed in one pass, and only its ids are kept."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dunnock.backends.llamacpp.checks import count_checked
from dunnock.backends.llamacpp.native import Executor, Settings
from dunnock.core.sequences import Chunk, Limits
from dunnock.core.whole_sequences import KeptIds
from dunnock.formats.tensor import Floats

if TYPE_CHECKING:
    from dunnock.backends.llamacpp.model import LlamaModel

# llama.cpp scores every token of a call against every other, so a step is cut into small calls.
_CALL_TOKENS = 256
_CALL_SEQUENCES = 64


class EncoderSequences(KeptIds):
    def __init__(self, model: "LlamaModel", limits: Limits) -> None:
        longest = min(model.max_model_len, limits.n_ctx)
        super().__init__(longest)
        self._model, self._limits = model, limits
        tokens = max(_CALL_TOKENS, min(longest, limits.n_batch))
        settings = Settings(
            cells=tokens,
            tokens=tokens,
            sequences=_CALL_SEQUENCES,
            kv_type=limits.kv_type,
            threads=model.threads,
            whole=True,
            ranks=model.recipe.classifier is not None,
        )
        self._executor = Executor(model.weights, settings)

    def _check(self, chunks: Sequence[Chunk]) -> None:
        count_checked(chunks, self._model, self._limits)

    def _compute(self, chunks: Sequence[Chunk]) -> list[Floats]:
        rows = []
        for call in _calls(chunks):
            for seq_id in range(_CALL_SEQUENCES):  # a few encoders fill a cache all the same
                self._executor.clear(seq_id)
            rows += self._executor.forward(call)
        return rows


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
