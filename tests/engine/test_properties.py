"""Requests are submitted, cancelled, starved and broken at random, and none disturbs another."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dunnock import Priority, RequestState, SamplingParams, Scheduler, errors
from tests.contexts import alone, assert_same, draft_with, load, new_context, random_tokens

CRASHES, SPOILS = 0, 1  # tokens that make a pass raise, and make their own logits NaN


def with_faults(context):
    executor = context.sequences.executor
    forward = executor.forward

    def faulty(step):
        result = forward(step)  # first, so that it has written to the cache
        if CRASHES in step.tokens:
            raise RuntimeError("injected")
        result.logits.values[step.tokens[step.outputs] == SPOILS] = np.nan
        return result

    executor.forward = faulty
    return context


class Eager:
    """Always drafts, mostly wrongly, and at times one of the faulty tokens."""

    seconds = 0.0

    def chances(self, job):
        return [1.0] * 4

    def draft(self, counts):
        tokens = {job: [job.tokens[-1], len(job.tokens) % 9, 7, 8] for job in counts}
        return {job: tokens[job][:count] for job, count in counts.items()}


class Requests(RuleBasedStateMachine):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.scheduler = None
        self.submitted = []  # (the first choice, its parameters)
        self.cancelled = set()
        self.endings = Counter()

    @initialize(
        n_ctx=st.sampled_from([125, 160, 400]),
        n_batch=st.sampled_from([7, 32, 100]),
        slots=st.sampled_from([5, 3, 1]),
        speculate=st.booleans(),
    )
    def start(self, n_ctx, n_batch, slots, speculate):
        context = with_faults(new_context(self.model, n_ctx, n_batch, slots))
        self.scheduler = Scheduler(context, max_queue_size=6)
        if speculate:
            draft_with(self.scheduler, Eager())

    @rule(
        # Two documents, so that prompts share prefixes of every length.
        document=st.integers(0, 1),
        shared=st.sampled_from([0, 31, 32, 64, 70]),
        own=st.integers(1, 9),
        fault=st.sampled_from([None] * 6 + [CRASHES, SPOILS]),
        max_tokens=st.sampled_from([45, 45, 5, 1, 0]),
        n=st.sampled_from([1, 1, 3]),
        temperature=st.sampled_from([0, 1.5]),
        prompt_logprobs=st.sampled_from([None, None, 1]),
        priority=st.sampled_from(Priority),
    )
    def submit(self, document, shared, own, fault, priority, **options):
        seed = len(self.submitted)
        prompt = random_tokens(70, document)[:shared] + random_tokens(own, seed + 2)
        if fault is not None:
            prompt.append(fault)
            options["max_tokens"] = 5
        never = {CRASHES: -100, SPOILS: -100}
        params = SamplingParams(
            seed=seed, logprobs=1, logit_bias=never, repetition_penalty=1.1, **options
        )
        if self.model.config.backend != "cpu":  # a draw could hinge on NumPy's last bits
            params = replace(params, temperature=0)
        try:
            self.submitted.append(
                (self.scheduler.submit(prompt, params, priority=priority), params)
            )
        except errors.QueueFull:
            assert self.scheduler.stats().queue_depth + params.n > 6

    @rule(count=st.sampled_from([1, 2, 10, 30]))
    def step(self, count):
        for _ in range(count):
            self.scheduler.step()

    @precondition(lambda self: not self.scheduler.is_idle)
    @rule(pick=st.integers(0, 100))
    def cancel(self, pick):
        unfinished = [each for each in self.requests() if not each.is_finished]
        request = unfinished[pick % len(unfinished)]
        self.cancelled |= {r.id for r in (request, *request.other_choices) if not r.is_finished}
        assert self.scheduler.cancel(request.id)

    @invariant()
    def counts_agree(self):
        self.scheduler.context.sequences.audit()
        self.endings.update(request.id for request in self.scheduler.drain_completed())
        assert self.endings == {each.id: 1 for each in self.requests() if each.is_finished}
        stats, states = self.scheduler.stats(), Counter(each.state for each in self.requests())
        assert stats.queue_depth == states[RequestState.WAITING]
        assert stats.active_count == states[RequestState.PREFILLING] + states[RequestState.DECODING]
        assert stats.total_tokens_generated == sum(len(r.generated_tokens) for r in self.requests())
        assert stats.kv_used_tokens + stats.kv_cached_tokens <= stats.kv_capacity_tokens

    def teardown(self):
        if self.scheduler is None:
            return
        self.scheduler.run_to_completion()
        self.counts_agree()
        stats = self.scheduler.stats()
        assert len(self.endings) == stats.total_requests and stats.kv_used_tokens == 0
        for first, params in self.submitted:
            twin = alone(self.model, first.prompt_tokens, params)
            pairs = zip((first, *first.other_choices), (twin, *twin.other_choices), strict=True)
            for request, expected in pairs:
                self.compare(request, expected)

    def compare(self, request, expected):
        if request.id in self.cancelled:
            assert (request.state, request.finish_reason) == (RequestState.FAILED, "cancelled")
        elif request.prompt_tokens[-1] in (CRASHES, SPOILS):
            assert request.state is RequestState.FAILED
            assert ("injected" if CRASHES in request.prompt_tokens else "finite") in request.error
        else:
            assert (request.state, request.error) == (RequestState.COMPLETED, None)
            assert (request.text, request.finish_reason) == (expected.text, expected.finish_reason)
            assert request.generated_tokens == expected.generated_tokens
            assert len(scores(request)) == len(scores(expected))
        assert_same(self.model, scores(request), scores(expected)[: len(scores(request))])

    def requests(self):
        return [each for first, _ in self.submitted for each in (first, *first.other_choices)]


def scores(request):
    return [entry.logprob for entry in (request.prompt_logprobs or [None])[1:] + request.logprobs]


def meet_every_fate(machine):
    """Whatever this release of hypothesis happens to draw."""
    machine.start(n_ctx=160, n_batch=100, slots=5, speculate=True)
    options = {"max_tokens": 45, "temperature": 1.5, "prompt_logprobs": None, "priority": 0}
    for document, n, fault in [(0, 3, None), (1, 1, CRASHES), (1, 1, SPOILS), (1, 1, None)]:
        machine.submit(document=document, shared=70, own=3, fault=fault, n=n, **options)
    machine.cancel(pick=5)
    machine.teardown()
    stats = machine.scheduler.stats()
    assert stats.preemptions and stats.cache_hits and stats.total_failed and stats.total_cancelled


@pytest.mark.parametrize(
    ("backend", "kind", "examples"),
    [
        pytest.param("reference", "plain", 10, marks=pytest.mark.heavy),
        ("cpu", "plain", 30),
        pytest.param("cpu", "windowed", 20, marks=pytest.mark.heavy),
        pytest.param("cpu", "hybrid", 20, marks=pytest.mark.heavy),
    ],
)
def test_each_request_ends_once_with_the_output_that_it_has_alone(backend, kind, examples, caplog):
    caplog.set_level("CRITICAL", "dunnock")
    precision = "f32" if backend == "reference" else "auto"
    model = load(backend, kind=kind, precision=precision)
    meet_every_fate(Requests(model))
    run_state_machine_as_test(
        lambda: Requests(model),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            max_examples=examples,
            stateful_step_count=30,
        ),
    )
