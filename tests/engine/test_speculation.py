"""Drafts change how many steps an answer takes, and nothing else."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from dunnock import LLM, ModelConfig, SamplingParams, Scheduler, errors
from dunnock.core.sequences import Chunk
from dunnock.engine.draft_model import ModelDrafter
from dunnock.engine.drafts import NgramDrafter
from dunnock.engine.speculation import MOST_STREAMS, Costs
from tests.contexts import (
    MODELS,
    alone,
    assert_same,
    before_each_pass,
    draft_with,
    feed,
    load,
    new_context,
    random_tokens,
    tiny_folder,
)
from tests.tiny import tiny_model

LONG = {"max_tokens": 80, "ignore_eos": True}


@pytest.fixture(autouse=True)
def free_drafting(monkeypatch):
    monkeypatch.setattr("dunnock.engine.network_drafts.time", SimpleNamespace(perf_counter=float))


class Oracle:
    """Knows the answer, and gets every seventh token of it wrong."""

    seconds = 0.0

    def __init__(self, request):
        self.tokens = request.prompt_tokens + request.generated_tokens + [5] * 20

    def chances(self, job):
        return [0.99] * 9

    def draft(self, counts):
        wrong = [token if i % 7 else token ^ 1 for i, token in enumerate(self.tokens)]
        return {job: wrong[len(job.tokens) :][:count] for job, count in counts.items()}


def run(drafter, prompts, params, model=None, steps=None, **limits):
    model = model or load("cpu")
    scheduler = Scheduler(new_context(model, **limits))
    if steps is not None:
        before_each_pass(scheduler.context, steps.append)
    draft_with(scheduler, drafter)
    requests = [scheduler.submit(prompt, params) for prompt in prompts]
    scheduler.run_to_completion()
    scheduler.context.sequences.audit()
    for request in requests:
        assert outcome(request) == outcome(alone(model, request.prompt_tokens, params))
    return scheduler.stats()


def outcome(request):
    return request.generated_tokens, request.text, request.finish_reason, request.logprobs


@pytest.mark.parametrize(
    "options",
    [
        {**LONG, "temperature": 0},
        {**LONG, "temperature": 1.5, "logprobs": 2},
        {**LONG, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"min_tokens": 20, "logit_bias": {2: 100}},
        {"max_tokens": 200, "min_tokens": 20, "stop": list("aeiou")},
        {"regex": "([a-z]{6} is the bird that sings ){3}"},
        {"regex": "([a-z]{6} is the bird that sings ){3}", "logprobs": 1},
        {"ignore_eos": True},  # up to the model's last position
    ],
)
def test_an_answer_is_that_of_plain_decoding(options):
    prompt, params = random_tokens(30), SamplingParams(seed=1, **options)
    stats = run(Oracle(alone(load("cpu"), prompt, params)), [prompt], params)
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert stats.total_steps < stats.total_tokens_generated / 2


class Text:
    def __init__(self, tokens):
        self.tokens = tokens


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 9, 1, 2], [3, 4, 9]),
        ([1, 2, 3, 1, 2, 4, 8, 1, 2], [4, 8, 1]),  # the latest copy
        ([7, 1, 2, 3, 1, 2, 4, 7, 1, 2], [3, 1, 2]),  # the longest copy
        ([0xD800, 0, 0xD800, 0], [0xD800, 0, 0xD800]),  # a loop goes on
    ],
)
def test_ngrams_guess_what_followed_before(tokens, guess):
    drafter, job = NgramDrafter(), Text(tokens)
    count = min(3, len(list(drafter.chances(job))))
    assert drafter.draft({job: count})[job] == guess


def test_ngram_drafts_follow_a_loop_and_give_up_on_noise():
    loop = SamplingParams(**LONG, logit_bias={5: 100})
    assert run(NgramDrafter(), [[1]], loop).total_steps < 20
    few = dict.fromkeys(range(5, 21), 100)
    noise = SamplingParams(max_tokens=400, seed=1, temperature=100, top_k=16, logit_bias=few)
    assert run(NgramDrafter(), [[1]], noise).draft_tokens < 10


def test_short_answers_in_which_ngrams_miss_get_hardly_any_drafts():
    """Each starts with nothing learned. A draft costs about a sixth of a step."""
    few = dict.fromkeys(range(5, 21), 100)
    prompt, drafts = [5 + token % 16 for token in random_tokens(400)], 0
    for seed in range(8):
        noise = SamplingParams(max_tokens=32, seed=seed, temperature=20, top_k=16, logit_bias=few)
        drafts += run(NgramDrafter(), [prompt], noise).draft_tokens
    assert drafts / 6 < 0.02 * 8 * 32


def test_a_busy_batch_does_no_work_for_speculation(monkeypatch):
    for name in ("Speculation.extend", "Costs.record"):
        monkeypatch.setattr(f"dunnock.engine.speculation.{name}", None)
    prompts, loop = [[1]] * (MOST_STREAMS + 1), SamplingParams(**LONG, logit_bias={5: 100})
    stats = run(NgramDrafter(), prompts, loop, n_ctx=1024, n_seq_max=16)
    assert (stats.draft_tokens, stats.total_completed) == (0, len(prompts))


@pytest.mark.parametrize("limits", [{"n_ctx": 100}, {"n_batch": 3}])
def test_drafts_keep_within_the_context(limits):
    loop = SamplingParams(**LONG, logit_bias={5: 100}, logprobs=0)
    assert run(NgramDrafter(), [[1], [3]], loop, **limits).accepted_draft_tokens


def test_costs_are_learned_through_drift_and_outliers():
    costs = Costs()
    for step in range(300):
        drafts, ratio = [(0, 1), (1, 1.02), (0, 1), (7, 4)][step % 4]
        costs.record(1, drafts, ratio * 1.005**step * (50 if step == 250 else 1))
    assert [costs.ratio(1, n) for n in (0, 1, 7)] == pytest.approx([1, 1.02, 4], rel=0.02)


@pytest.mark.parametrize("n_ctx", [1024, 330, 20])
def test_a_draft_model_is_believed_while_it_is_right(n_ctx):
    prompts, params = [random_tokens(290), random_tokens(9)], SamplingParams(**LONG, temperature=0)
    right, wrong = (
        run(ModelDrafter(new_context(load("cpu", seed), n_ctx), 320), prompts, params)
        for seed in (0, 1)
    )
    assert right.accepted_draft_tokens == right.draft_tokens > (100 if n_ctx > 330 else 0)
    assert wrong.draft_tokens < 100


def test_a_draft_model_leaves_repeats_to_ngrams():
    with LLM(tiny_folder(), draft_model=tiny_folder(1)) as llm:
        llm.generate([[1]], SamplingParams(**LONG, logit_bias={5: 100}))
        assert llm.stats().accepted_draft_tokens > 60


def test_a_fault_in_drafting_or_in_a_draft_fails_no_request(caplog):
    prompt, params = random_tokens(5), SamplingParams(**LONG, temperature=0)
    drafter = Oracle(alone(load("cpu"), prompt, params))
    drafter.tokens = [400] * 200  # outside the vocabulary
    assert run(drafter, [prompt], params).draft_tokens == 0
    drafter.tokens = None
    run(drafter, [prompt], params)
    assert caplog.text.count("drafting failed") == 1


def test_the_cache_serves_an_answer_that_had_wrong_drafts():
    prompt, params = random_tokens(30), SamplingParams(**LONG, seed=1, logprobs=0)
    first, steps = alone(load("cpu"), prompt, params), Counter()
    scheduler = Scheduler(new_context(load("cpu")))
    draft_with(scheduler, Oracle(first))
    scheduler.submit(prompt, params)
    scheduler.run_to_completion()
    before_each_pass(scheduler.context, lambda step: steps.update([int(step.positions[0])]))
    second = scheduler.submit(prompt + first.generated_tokens, params)
    scheduler.run_to_completion()
    assert min(steps) == second.cached_tokens == 96
    assert outcome(second) == outcome(alone(load("cpu"), second.prompt_tokens, params))


@pytest.mark.parametrize(
    ("options", "drafts"),
    [
        ({}, True),
        ({"backend": "reference"}, False),
        ({"backend": "reference", "speculate": "ngram"}, True),
        ({"draft_model": tiny_folder()}, True),
        *[({"speculate": off}, False) for off in ("off", None, False)],
    ],
)
def test_the_options(options, drafts):
    with LLM(tiny_folder(), **options) as llm:
        llm.generate([[1]], SamplingParams(**LONG, logit_bias={5: 100}))
        assert bool(llm.stats().draft_tokens) == drafts


def test_bad_options_are_refused(tmp_path):
    other = tiny_model(tmp_path)
    text = (other / "tokenizer.json").read_text()
    swapped = text.replace('"%": 7, "&": 8', '"%": 8, "&": 7')
    (other / "tokenizer.json").write_text(swapped)
    for options, message in [
        ({"speculate": "yes"}, "one of auto"),
        ({"speculate": "off", "draft_model": tiny_folder()}, "only one"),
        ({"draft_model": tiny_folder(kind="encoder")}, "does not generate"),
        ({"draft_model": other}, "another vocabulary"),
    ]:
        with pytest.raises(errors.InvalidRequest, match=message):
            LLM(tiny_folder(), **options)


@pytest.fixture(
    params=[
        "gemma3",
        "qwen35",
        *(pytest.param(f, marks=pytest.mark.heavy) for f in ("gemma4", "lfm2")),
    ]
)
def hybrid(request, tmp_path):
    return tiny_model(tmp_path, request.param, max_position_embeddings=1024)


@pytest.mark.parametrize("n_batch", [128, 5])
def test_rings_and_recurrences_take_back_drafts_with_no_replay(hybrid, n_batch):
    model, steps = ModelConfig().load(hybrid), []
    prompt = random_tokens(30)
    params = SamplingParams(max_tokens=600, ignore_eos=True, seed=1, temperature=1.5, logprobs=1)
    oracle = Oracle(alone(model, prompt, params))
    stats = run(oracle, [prompt], params, model, steps, n_ctx=1024, n_batch=n_batch)
    rejected = stats.draft_tokens - stats.accepted_draft_tokens
    assert rejected > 50 and stats.accepted_draft_tokens > 300
    assert sum(len(step.tokens) for step in steps) == 30 + 599 + rejected


def test_they_can_be_draft_models_and_need_no_replay_there(hybrid):
    """The target has a penalty, so its twin's guesses are wrong at times."""
    model, steps = ModelConfig().load(hybrid), []
    params = SamplingParams(**LONG, seed=1, temperature=0, frequency_penalty=0.05, logprobs=1)
    before_each_pass(context := new_context(model), steps.append)
    stats = run(ModelDrafter(context, 320), [random_tokens(30), random_tokens(9)], params, model)
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert sum(len(step.tokens) for step in steps) <= 39 + 2 * 80 + stats.draft_tokens
    with LLM(hybrid, draft_model=hybrid) as llm:
        llm.generate([[1]], SamplingParams(**LONG, temperature=0))
        assert llm.stats().accepted_draft_tokens


@pytest.mark.parametrize(
    ("backend", "kind"), [pytest.param(*m.values[0], marks=m.marks) for m in MODELS]
)
def test_any_run_of_drafts_truncations_forks_and_dumps_gives_the_logits_of_plain_decoding(
    backend, kind
):
    model, chance = load(backend, kind=kind), random.Random(0)
    context, drafts = new_context(model, n_ctx=2048, n_batch=40), 0
    for _ in range(40 if backend == "cpu" else 25):
        length, kept = len(context.tokens(0)), chance.choice([0, 0, 1, 3, 20])
        guesses = chance.randint(0, 15 if kept else 15 - drafts)
        drafts = guesses if kept else drafts + guesses
        if tokens := random_tokens(kept + guesses, length):
            chunk = Chunk(0, length, tokens, [len(tokens) - 1], drafts=drafts)
            logits = context.sequences.forward([chunk])[0].values[0].copy()
            assert_same(model, logits, feed(new_context(model, 1024), context.tokens(0)))
        if chance.random() < 0.2:
            context.fork(0, 1)
            context.restore(2, context.dump(chance.randint(0, 1)))
            assert_same(model, feed(context, [9], 1), feed(context, [9], 2))
        wrong = chance.randint(0, drafts)
        context.truncate(0, len(context.tokens(0)) - wrong)
        drafts -= wrong
        context.sequences.audit()
