"""Models whose tokens see those after them: whole sequences, packed into steps."""

import numpy as np
import pytest

from dunnock import Priority, Scheduler, errors
from dunnock.core.sequences import Chunk
from dunnock.engine.pooling import Pooling
from dunnock.engine.request import Request
from dunnock.llm.sizing import build_context
from dunnock.pooling.methods import TokenRows
from tests.contexts import (
    BACKENDS,
    assert_same,
    load,
    new_context,
    random_tokens,
)


@pytest.fixture(params=BACKENDS[:3])  # llama.cpp ignores token types
def model(request):
    return load(request.param, kind="encoder")


def hidden_job(model, tokens):
    rows = TokenRows(range(len(tokens)))
    return Pooling(model, Request(tokens=tokens, priority=Priority.NORMAL, gatherer=rows))


def hidden(model, tokens, types=None):
    chunk = Chunk(0, 0, tokens, range(len(tokens)), logits=False, token_types=types)
    return new_context(model, n_batch=512).sequences.forward([chunk])[0].values.copy()


def test_steps_are_packed_with_whole_texts_in_order(model):
    scheduler, steps = Scheduler(build_context(model, 16, None, "auto")), []
    scheduler._batcher.on_step = steps.append
    lengths = [5] * 400 + [model.max_model_len, 1, 90] * 3
    jobs = [hidden_job(model, random_tokens(length, seed)) for seed, length in enumerate(lengths)]
    scheduler._batcher.enqueue(jobs)
    assert scheduler.run_to_completion() == [job.status for job in jobs]
    assert [len(step.finished) for step in steps] == [400, 9]
    for job in jobs[395:404]:
        assert_same(model, job.request.gatherer.result(), hidden(model, job.tokens))


def test_a_sequence_cannot_be_continued_or_give_logits(model):
    context = model.context().build()
    assert not model.is_causal and not model.generates
    with pytest.raises(errors.InvalidRequest, match="does not generate"):
        context.inference("Hello")
    batch = context.new_batch()
    batch.add(5, 0, logits=True)
    with pytest.raises(errors.DecodeError, match="no logits"):
        context.decode(batch)
    batch.clear()
    batch.add(5, 0)
    context.decode(batch)
    batch.clear()
    batch.add(6, 1)
    with pytest.raises(errors.DecodeError, match="whole sequence"):
        context.decode(batch)
    context.restore(1, context.dump(0))
    assert context.tokens(0) == context.tokens(1) == [5]


def test_token_types_count_and_are_checked(model):
    tokens = random_tokens(3)
    np.testing.assert_array_equal(hidden(model, tokens, [0, 0, 0]), hidden(model, tokens))
    assert not np.allclose(hidden(model, tokens, [0, 1, 1]), hidden(model, tokens))
    for types in ([0, 1], [0, 0, model.network.token_types], [0, -1, 0]):
        with pytest.raises(errors.DecodeError, match="type"):
            hidden(model, tokens, types)
