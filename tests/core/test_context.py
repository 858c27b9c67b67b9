"""What every backend's context must do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dunnock import errors
from dunnock.core.sequences import Chunk
from tests.contexts import (
    MODELS,
    VOCABULARY,
    assert_same,
    before_each_pass,
    feed,
    load,
    new_context,
    random_tokens,
)


def fresh(model, tokens):
    return feed(new_context(model), tokens)


def batch_of(context, *entries):
    batch = context.new_batch()
    for token, pos, seq_ids in entries:
        batch.add(token, pos, seq_ids=seq_ids, logits=True)
    return batch


def test_logits_do_not_depend_on_how_a_prompt_is_fed(model, context):
    tokens = random_tokens(70)
    whole = fresh(model, tokens)
    assert whole.shape == (VOCABULARY,) and whole.dtype == np.float32
    for token in tokens:
        stepwise = feed(context, [token])
    assert_same(model, stepwise, whole)
    feed(context, tokens[:33], 2)
    assert_same(model, feed(context, tokens[33:], 2), whole)


def test_a_batch_may_interleave_sequences(model, context):
    texts = {3: random_tokens(40, 1), 1: random_tokens(40, 2)}
    context.decode(batch_of(context, *[(texts[s][i], i, [s]) for i in range(40) for s in texts]))
    assert_same(model, context.logits(78), fresh(model, texts[3]))
    assert_same(model, context.logits(21), fresh(model, texts[1][:11]))


def test_sequences_share_tokens_and_part_ways_in_one_batch(model):
    context = new_context(model, n_ctx=80)  # too small for three copies
    shared = random_tokens(66)
    common = [(token, pos, [2, 0, 1]) for pos, token in enumerate(shared)]
    context.decode(batch_of(context, *common, (7, 66, [0, 1]), (8, 66, [2]), (9, 67, [1])))
    for row, ending in {65: [], 66: [7], 67: [8], 68: [7, 9]}.items():
        assert_same(model, context.logits(row), fresh(model, shared + ending))
    assert [context.tokens(i)[66:] for i in range(3)] == [[7], [7, 9], [8]]
    context.sequences.audit()


@pytest.mark.parametrize(
    ("entries", "error"),
    [
        ([], errors.NTokensZero),
        *[([(t, 3, [0])], errors.DecodeError) for t in (-1, 320, 2**40, 1.0, True, "1", None)],
        pytest.param([(10**5000, 3, [0])], errors.DecodeError, id="huge"),
        *[([(1, p, [0])], errors.DecodeError) for p in (-1, 2, 4, 2**32 + 3, 3.0, None)],
        *[([(1, 0, ids)], errors.DecodeError) for ids in ([], [-1], [1.0], [True], "1", [[1]])],
        ([(1, 0, [4])], errors.NseqTooLarge),
        ([(1, 3, [0]), (1, 3, [0])], errors.DecodeError),
        ([(1, 3, [0, 1])], errors.DecodeError),
        # Refused only after some of it has been computed.
        ([(1, 0, [1]), (2, 0, [2]), (3, 1, [1, 2])], errors.DecodeError),
    ],
)
def test_a_refused_batch_changes_nothing(model, context, entries, error):
    logits = feed(context, [5, 6, 7])
    with pytest.raises(error):
        context.decode(batch_of(context, *entries))
    assert [context.tokens(i) for i in range(4)] == [[5, 6, 7], [], [], []]
    np.testing.assert_array_equal(context.logits(2), logits)
    assert_same(model, feed(context, [8]), fresh(model, [5, 6, 7, 8]))


def test_numpy_integers_are_ids(model, context):
    context.decode(batch_of(context, (np.uint8(5), np.int64(0), np.array([1]))))
    assert context.tokens(1) == [5]


def test_a_batch_is_checked_against_the_context_that_decodes_it(model):
    large, small = new_context(model), new_context(model, n_batch=2)
    with pytest.raises(errors.NtokTooLarge) as caught:
        small.decode(batch_of(large, (1, 0, [0]), (1, 1, [0]), (1, 2, [0])))
    assert caught.value.count == 3
    with pytest.raises(errors.DecodeError):
        small.decode([1, 2])


@pytest.mark.parametrize(
    "chunks",
    [
        [Chunk(4, 0, [1], [])],
        [Chunk(-1, 0, [1], [])],
        [Chunk(0, 1, [1], [])],
        [Chunk(0, 0, [], [])],
        [Chunk(0, 0, [320], [])],
        [Chunk(0, 0, [1], [1])],
        [Chunk(0, 0, [1, 2], [0, 0])],
        [Chunk(0, 0, [1], []), Chunk(0, 0, [1], [])],
        [Chunk(0, 0, [1] * 129, [])],
    ],
)
def test_the_schedulers_way_in_is_checked_too(context, chunks):
    before_each_pass(context, lambda step: pytest.fail("it reached the backend"))
    with pytest.raises(errors.InferenceError):
        context.sequences.forward(chunks)


def test_hidden_states_come_beside_logits():
    model = load()
    tokens = random_tokens(5)
    hidden, logits = new_context(model).sequences.forward(
        [Chunk(0, 0, tokens, [1, 4], logits=False), Chunk(1, 0, tokens, [1, 4])]
    )
    np.testing.assert_allclose(
        hidden.values @ model.network.head.weight.floats().T, logits.values, atol=5e-3
    )


def test_batch_errors(context):
    for tokens, sequences in ((0, 1), (1, 0), (-1, 1)):
        with pytest.raises(errors.EmptyBuffer):
            context.new_batch(tokens=tokens, sequences=sequences)
    with pytest.raises(errors.BatchError):
        context.new_batch(tokens=1.5)
    with pytest.raises(errors.NtokTooLarge) as tokens_error:
        context.new_batch(tokens=129, sequences=1)
    with pytest.raises(errors.NseqTooLarge) as sequences_error:
        context.new_batch(tokens=1, sequences=5)
    batch = context.new_batch(tokens=1, sequences=1)
    with pytest.raises(errors.NseqTooLarge):
        batch.add(1, 0, seq_ids=[0, 1])
    with pytest.raises(errors.BatchError):
        batch.add(1, 0, seq_ids=0)
    batch.add(1, 0, seq_ids=[0], logits=False)
    with pytest.raises(errors.InsufficientSpace) as full:
        batch.add(1, 1, seq_ids=[0])
    assert (tokens_error.value.count, sequences_error.value.count) == (129, 5)
    assert full.value.capacity == 1
    context.decode(batch)
    for index in (0, 1, -1, 0.0):
        for call in (context.logits, context.sample):
            with pytest.raises(errors.SamplingError):
                call(index)
    batch.clear()
    assert batch.n_tokens == 0


@pytest.mark.parametrize("lengths", [(70,), (33, 33, 1, 3), (1, 1, 1, 1)])
def test_it_holds_exactly_n_ctx_tokens(model, lengths):
    context = new_context(model, n_ctx=sum(lengths))
    for seq_id, length in enumerate(lengths):
        feed(context, random_tokens(length), seq_id)
    with pytest.raises(errors.NoKvCacheSlot):
        feed(context, [1])
    context.truncate(0, lengths[0] - 1)
    feed(context, [1])
    context.sequences.audit()


def test_a_sequence_ends_at_the_models_length(model, kind):
    context = new_context(load(model.config.backend, kind=kind, max_model_len=40))
    feed(context, random_tokens(40))
    with pytest.raises(errors.DecodeError, match="at most 40"):
        feed(context, [1])


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_decode_changes_nothing(model, context, fault):
    tokens = random_tokens(80)
    feed(context, tokens[:40])
    context.fork(0, 1)
    faults, forward = [fault], context.sequences.executor.forward

    def interrupt(step):
        if faults:
            forward(step)  # so that pages and states have changed
            raise faults.pop()

    before_each_pass(context, interrupt)
    with pytest.raises(fault):
        feed(context, random_tokens(60, 5))
    assert context.tokens(0) == context.tokens(1) == tokens[:40]
    assert_same(model, feed(context, tokens[40:]), fresh(model, tokens))


def test_an_interrupted_replay_changes_nothing(model):
    context, tokens = new_context(model, n_batch=16), random_tokens(80)
    feed(context, tokens)
    context.fork(0, 1)
    context.truncate(0, 50)
    forward, steps = context.sequences.executor.forward, []

    def interrupt(step):
        steps.append(step)
        if len(steps) == 1 + model.has_states:
            forward(step)
            raise KeyboardInterrupt

    before_each_pass(context, interrupt)
    with pytest.raises(KeyboardInterrupt):
        feed(context, [9])
    assert_same(model, feed(context, [9]), fresh(model, [*tokens[:50], 9]))
    assert_same(model, feed(context, [9], 1), fresh(model, [*tokens, 9]))


def test_bad_sequence_arguments_are_refused(context):
    for bad in (-1, 4, 1.0, None, True):
        for call in (context.drop, context.dump, context.tokens, lambda i: context.fork(0, i)):
            with pytest.raises(errors.InvalidRequest):
                call(bad)
    with pytest.raises(errors.InvalidRequest):
        context.truncate(0, -1)


_ids = st.integers(0, 2)
_edits = st.one_of(
    st.tuples(st.just("feed"), _ids, st.integers(1, 70)),
    st.tuples(st.just("truncate"), _ids, st.integers(0, 70)),
    st.tuples(st.sampled_from(["fork", "restore"]), _ids, _ids),
)


@pytest.mark.parametrize(
    "which",
    [
        each
        if each.values[0] == ("cpu", "plain")
        else pytest.param(*each.values, marks=pytest.mark.heavy)
        for each in MODELS
    ],
    ids="-".join,
)
@settings(
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(edits=st.lists(_edits, min_size=8, max_size=24))
def test_any_edits_leave_each_sequence_as_if_fed_afresh(which, edits):
    model = load(which[0], kind=which[1])
    context = new_context(model, n_ctx=130, n_seq_max=3)
    expected = [[], [], []]
    for seed, (edit, seq_id, argument) in enumerate(edits):
        try:
            if edit == "feed":
                tokens = random_tokens(argument, seed)
                logits = feed(context, tokens, seq_id)
                expected[seq_id] = expected[seq_id] + tokens
                assert_same(model, logits, fresh(model, expected[seq_id]))
            elif edit == "truncate":
                context.truncate(seq_id, argument)
                expected[seq_id] = expected[seq_id][:argument]
            else:
                if edit == "fork":
                    context.fork(argument, seq_id)
                else:
                    context.restore(seq_id, context.dump(argument))
                expected[seq_id] = expected[argument]
        except errors.NoKvCacheSlot:
            added = argument if edit == "feed" else len(expected[argument])
            assert sum(map(len, expected)) + added > 130
        assert [context.tokens(i) for i in range(3)] == expected
        context.sequences.audit()
    context.clear()
    assert context.sequences.used() == 0


def test_threads_take_turns(model, context):
    def work(seq_id):
        for pos, token in enumerate(random_tokens(50, seq_id)):
            context.decode(batch_of(context, (token, pos, [seq_id])))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for seq_id in range(4):
        expected = fresh(model, [*random_tokens(50, seq_id), 9])
        assert_same(model, feed(context, [9], seq_id), expected)


@pytest.mark.parametrize("sampler", [None, {"seed": 3, "repetition_penalty": 1.3}])
def test_inference_equals_the_loop_written_by_hand(model, sampler):
    builder = model.context()
    context = (builder if sampler is None else builder.with_sampler(**sampler)).build()
    text = context.inference("Once upon a time", max_tokens=12)
    assert context.tokens(0) == []

    new, answer = context.str_to_tokens("Once upon a time"), []
    while len(answer) < 12:
        logits = feed(context, new)
        if (token := context.sample(len(new) - 1)) is None:
            break
        assert sampler or token == logits.argmax()
        answer += (new := [token])
    assert answer and text == b"".join(map(context.token_to_bytes, answer)).decode(errors="replace")
    assert context.inference("Once upon a time", max_tokens=12) == text


def test_any_failure_of_inference_is_an_inference_error(context):
    def fail(step):
        raise MemoryError("none is left")

    before_each_pass(context, fail)
    with pytest.raises(errors.InferenceError, match="MemoryError: none is left"):
        context.inference([5, 6], max_tokens=1)


def test_sample_gives_none_at_the_end(model):
    context = model.context().with_sampler(logit_bias={2: 100}).build()
    feed(context, [5])
    assert context.sample(0) is None


def test_text_errors(context):
    with pytest.raises(errors.StringToTokenError):
        context.str_to_tokens("\ud800")
    with pytest.raises(errors.UnknownTokenType):
        context.token_to_bytes(VOCABULARY)
    with pytest.raises(errors.InvalidLstrip):
        context.token_to_bytes(5, lstrip=-1)
    assert context.token_to_bytes(2, special=True) == b"<|im_end|>"
