"""The steps of a draft head, beside those of the sequences that it drafts for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dunnock.core.executor import Executor, StepResult
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.sequences import Chunk
from dunnock.core.steps import build_step
from dunnock.formats.tensor import Floats
from dunnock.models.draft_heads.head import DraftHead

STEP_TOKENS = 128


class HeadSteps:
    """A sequence has the same id here as in `sequences`. The caller holds the context's lock."""

    def __init__(self, head: DraftHead, sequences: PagedSequences) -> None:
        capacity = replace(sequences.capacity, tokens=STEP_TOKENS, pages=0)
        self._width, self._table = head.input_width, sequences.pages.table
        self._executors = [sequences.executor.draft_head(each, capacity) for each in head.networks]
        if not head.network.borrows_cache:  # it has a ring, and no pages
            self._table = np.zeros_like(self._table)

    def forward(
        self, chunks: Sequence[Chunk], states: Floats, *, are_own: bool, is_rare: bool
    ) -> StepResult:
        """`states` has the hidden state before each token. They `are_own`, or else the target's.

        Unless the text `is_rare`, there may be logits for only the common tokens.
        """
        given, width = np.zeros((len(states), self._width), np.float32), states.shape[1]
        given[:, slice(-width, None) if are_own else slice(width)] = states
        result = self._run(self._executors[0], chunks, given)
        if not is_rare or len(self._executors) == 1:
            return result
        rows = [Chunk(each.seq_id, 0, [0], [0], top=each.top) for each in chunks if each.outputs]
        return self._run(self._executors[1], rows, result.hidden)

    def _run(self, executor: Executor, chunks: Sequence[Chunk], given: Floats) -> StepResult:
        step, rows = build_step(chunks, self._table), np.arange(len(given), dtype=np.int32)
        return executor.forward(replace(step, embeddings=given, embedded=rows))
