import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from dunnock import Priority, RequestState, SamplingParams, Scheduler, errors
from dunnock.engine.budget import Budget
from dunnock.engine.policy import AGEING_STEPS, Policy
from dunnock.sampling.matcher import GrammarMatcher
from dunnock.sampling.sampler import Sampler
from tests.contexts import (
    alone,
    assert_same,
    before_each_pass,
    feed,
    load,
    new_context,
    random_tokens,
)


def greedy(max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **more)


def watched(model=None, max_concurrent=16, **limits):
    """A scheduler, and the list of the steps that reach its backend."""
    context, steps = new_context(model or load(), **limits), []
    before_each_pass(context, steps.append)
    return Scheduler(context, max_concurrent=max_concurrent), steps


def computed(steps):
    return sum(len(step.tokens) for step in steps)


def test_a_request_passes_through_its_states(model):
    scheduler, _ = watched(model, n_batch=16)
    request = scheduler.submit(random_tokens(20), greedy(3))
    states = [request.state]
    assert scheduler.get_result(request.id) is None and scheduler.stats().queue_depth == 1
    while not scheduler.is_idle:
        scheduler.step()
        states.append(request.state)
    assert [s.value for s in states] == [
        "waiting",
        "prefilling",
        "decoding",
        "decoding",
        "completed",
    ]
    assert (request.finish_reason, request.error) == ("length", None)
    assert 0 < request.time_to_first_token < request.total_latency

    context, expected = new_context(model), random_tokens(20)
    for _ in range(3):
        expected.append(int(feed(context, expected[len(context.tokens(0)) :]).argmax()))
    assert request.prompt_tokens + request.generated_tokens == expected

    stats = scheduler.stats()
    assert (stats.total_requests, stats.total_tokens_generated, stats.kv_used_tokens) == (1, 3, 0)
    assert scheduler.get_result(request.id) is request and not scheduler.cancel(request.id)
    assert scheduler.drain_completed() == [request] and scheduler.drain_completed() == []
    for call in (scheduler.get_result, scheduler.cancel):
        with pytest.raises(errors.RequestNotFound):
            call(request.id)


def test_what_can_never_run_is_refused_at_submission():
    scheduler, _ = watched(n_ctx=50)
    for tokens in ([], [-1], [320], [1.0], None, b"ab", [[1]]):
        with pytest.raises(errors.InvalidRequest):
            scheduler.submit(tokens)
    for options in ({"params": {}}, {"priority": 2}, {"params": greedy(1, stop_token_ids=[320])}):
        with pytest.raises(errors.InvalidRequest):
            scheduler.submit([1], **options)
    with pytest.raises(errors.ContextLengthExceeded, match=r"50 tokens.*50"):
        scheduler.submit([1] * 50)
    with pytest.raises(errors.ContextLengthExceeded, match="min_tokens"):
        scheduler.submit([1] * 45, SamplingParams(min_tokens=6))
    assert scheduler.is_idle
    request = scheduler.submit([1] * 45, greedy(1000))
    scheduler.run_to_completion()
    assert (len(request.generated_tokens), request.finish_reason) == (5, "length")


def test_the_queue_is_bounded():
    scheduler = Scheduler(new_context(load()), max_concurrent=1, max_queue_size=2)
    scheduler.submit([1], greedy(5))
    with pytest.raises(errors.QueueFull):
        scheduler.submit([1], greedy(5, n=2))
    scheduler.step()
    scheduler.submit([1], greedy(5, n=2))
    assert len(scheduler.run_to_completion()) == 3


def test_an_answer_ends_at_a_stop_token_or_string():
    prompt = random_tokens(5)
    letters = dict.fromkeys(load().tokenizer.encode("bcdfgjkl", add_special=False), 50)
    options = {"seed": 1, "max_tokens": 12, "temperature": 5, "logit_bias": letters}
    whole = alone(load(), prompt, SamplingParams(**options))
    stop = whole.text[5:8]
    cut = alone(load(), prompt, SamplingParams(**options, stop=[stop]))
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    half = alone(load(), prompt, SamplingParams(**options, stop=[whole.text[-2:] + "!"]))
    assert (half.text, half.finish_reason) == (whole.text, "length")
    first = whole.generated_tokens[:1]
    ended = alone(load(), prompt, SamplingParams(**options, stop_token_ids=first))
    assert (ended.text, ended.generated_tokens, ended.finish_reason) == ("", first, "stop")


def test_urgent_requests_go_first_and_equals_keep_their_order():
    scheduler, _ = watched(max_concurrent=1)
    levels = [Priority.LOW, Priority.NORMAL, Priority.CRITICAL, Priority.NORMAL, Priority.HIGH]
    requests = [scheduler.submit([1], greedy(2), priority=level) for level in levels]
    assert scheduler.run_to_completion() == [requests[i] for i in (2, 4, 1, 3, 0)]


def test_long_waiting_raises_a_request():
    scheduler, _ = watched(max_concurrent=1)
    low = scheduler.submit([1], greedy(1), priority=Priority.LOW)
    for _ in range(AGEING_STEPS + 1):
        assert not low.is_finished
        scheduler.submit([1], greedy(1))
        scheduler.step()
    assert low.is_finished


def test_streams_keep_flowing_while_a_long_prompt_arrives():
    scheduler, steps = watched()
    stream = scheduler.submit([1], greedy(100))
    scheduler.step()
    long = scheduler.submit(random_tokens(400), greedy(1))
    while not long.is_finished:
        scheduler.step()
    assert len(stream.generated_tokens) == len(steps) > 4


def test_the_budget_follows_measured_time():
    budget = Budget()
    assert [budget.prompt_tokens(512, streams=s) for s in (True, False)] == [32, 512]
    budget.record(500, 0.5)
    budget.record(1, 0.5)  # says nothing of prompts
    assert [budget.prompt_tokens(512, streams=s) for s in (True, False)] == [96, 512]
    budget.record(100, 1.0)
    assert [budget.prompt_tokens(512, streams=s) for s in (True, False)] == [32, 96]
    assert budget.prompt_tokens(5, streams=True) == 5


def test_slow_steps_shorten_a_prompts_chunks(steady_steps, monkeypatch):
    scheduler, steps = watched()
    clock = SimpleNamespace(perf_counter=lambda: computed(steps) / 64)  # tokens a second
    monkeypatch.setattr("dunnock.engine.batcher.time", clock)
    monkeypatch.setattr("dunnock.engine.policy.Policy.record", steady_steps)  # the real one
    scheduler.submit(random_tokens(300), greedy(1))
    scheduler.run_to_completion()
    assert [len(step.tokens) for step in steps] == [128, 64, 64, 44]


def test_a_prefix_is_computed_once_even_by_requests_that_arrive_together(model):
    scheduler, steps = watched(model, n_ctx=260)
    prompts = [random_tokens(200) + random_tokens(5, seed) for seed in (1, 2, 3, 4)]
    requests = [scheduler.submit(prompt, greedy(2)) for prompt in prompts[:3]]
    scheduler.run_to_completion()
    requests.append(scheduler.submit(prompts[3], greedy(2)))
    scheduler.run_to_completion()
    assert [request.cached_tokens for request in requests] == [0, 192, 192, 192]
    assert computed(steps) == 192 + 4 * (13 + 1)
    assert (scheduler.stats().cache_hits, scheduler.stats().kv_cached_tokens) == (3, 192)
    for request, prompt in zip(requests, prompts, strict=True):
        assert request.generated_tokens == alone(model, prompt, greedy(2)).generated_tokens


def test_the_prefix_cache_has_a_cap(monkeypatch):
    monkeypatch.setattr("dunnock.core.paged_sequences.PREFIX_CACHE_BYTES", 64 * 256)
    scheduler, _ = watched()
    scheduler.submit(random_tokens(200), greedy(1))
    scheduler.run_to_completion()
    assert scheduler.stats().kv_cached_tokens == 64


def test_used_and_cached_tokens_never_pass_the_capacity():
    scheduler, _ = watched(n_ctx=2048, n_seq_max=16)
    for seed in range(8):
        scheduler.submit(random_tokens(400, seed), greedy(20))
    while not scheduler.is_idle:
        scheduler.step()
        stats = scheduler.stats()
        assert stats.kv_used_tokens + stats.kv_cached_tokens <= stats.kv_capacity_tokens == 2048
    assert stats.kv_cached_tokens > 1900


def test_a_restored_dump_never_enters_the_prefix_cache():
    scheduler, _ = watched()
    other = new_context(load())
    feed(other, random_tokens(64))
    scheduler.context.restore(0, other.dump(0))
    request = scheduler.submit(random_tokens(70), greedy(1))
    scheduler.run_to_completion()
    assert request.cached_tokens == 0 and scheduler.context.tokens(0) == random_tokens(64)


def test_choices_share_their_prompt_and_differ(model):
    scheduler, steps = watched(model, n_ctx=200)
    params = SamplingParams(n=4, seed=1, max_tokens=6, temperature=2, ignore_eos=True)
    first = scheduler.submit(random_tokens(130), params)
    scheduler.run_to_completion()
    assert len({tuple(each.generated_tokens) for each in (first, *first.other_choices)}) == 4
    assert computed(steps) == 128 + 4 * (2 + 5)
    assert max(len(step.pages) for step in steps) == 4


def test_three_requests_that_each_need_most_of_the_cache_all_finish(model):
    scheduler, _ = watched(model, n_ctx=200)
    levels = [Priority.LOW, Priority.NORMAL, Priority.NORMAL]
    requests = [
        scheduler.submit(random_tokens(20, seed), greedy(100), priority=level)
        for seed, level in enumerate(levels)
    ]
    while not scheduler.stats().preemptions:
        scheduler.step()
    assert [each.state.value for each in requests] == ["waiting", "decoding", "decoding"]
    scheduler.run_to_completion()
    for each in requests:
        assert (
            each.generated_tokens == alone(model, each.prompt_tokens, greedy(100)).generated_tokens
        )


def test_a_request_fails_if_hand_filled_sequences_leave_no_room():
    scheduler, _ = watched(n_ctx=50)
    feed(scheduler.context, random_tokens(40))
    large, small = scheduler.submit([1] * 20, greedy(1)), scheduler.submit([1], greedy(1))
    scheduler.run_to_completion()
    assert "no room" in large.error and small.state is RequestState.COMPLETED


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_are_whole_with_or_without_a_cached_prefix(model, max_tokens):
    prompt = random_tokens(100)
    context = new_context(model)
    feed(context, prompt)
    logits = np.array([context.logits(i) for i in range(99)], np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(99), prompt[1:]]
    scheduler, steps = watched(model)
    for _ in range(2):
        request = scheduler.submit(prompt, greedy(max_tokens, prompt_logprobs=2))
        scheduler.run_to_completion()
        first, *rest = request.prompt_logprobs
        assert first is None and [entry.token_id for entry in rest] == prompt[1:]
        np.testing.assert_allclose([entry.logprob for entry in rest], expected, atol=5e-3)
        assert (len(request.generated_tokens), request.finish_reason) == (max_tokens, "length")
    assert max(step.logits for step in steps) == 64


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_cancelling_frees_everything_in_any_state(steps):
    scheduler, _ = watched(n_batch=32)
    request = scheduler.submit(random_tokens(40), greedy(50, n=2))
    for _ in range(steps):
        scheduler.step()
    assert scheduler.cancel(request.id)
    for each in (request, *request.other_choices):
        assert (each.state, each.finish_reason) == (RequestState.FAILED, "cancelled")
    assert scheduler.is_idle and scheduler.stats().kv_used_tokens == 0


def test_another_thread_may_submit_and_cancel_during_a_step():
    scheduler, _ = watched()
    request = scheduler.submit([1], greedy(50))

    def meanwhile(step):
        thread = threading.Thread(
            target=lambda: (scheduler.cancel(request.id), scheduler.submit([2], greedy(1)))
        )
        thread.start()
        thread.join()

    before_each_pass(scheduler.context, meanwhile)
    assert scheduler.step() == [request] and request.finish_reason == "cancelled"
    assert scheduler.stats().queue_depth == 1


@pytest.mark.parametrize("target", ["forward", "record", "sample"])
def test_stepping_goes_on_after_ctrl_c(model, monkeypatch, target):
    scheduler, _ = watched(model)
    params = greedy(6, logprobs=0)
    requests = [scheduler.submit(random_tokens(40, seed), params) for seed in range(2)]
    scheduler.step()

    owner = {"forward": scheduler.context.sequences.executor, "record": Policy, "sample": Sampler}
    original = getattr(owner[target], target)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner[target], target, interrupted)
        with pytest.raises(KeyboardInterrupt):
            scheduler.step()
    scheduler.run_to_completion()
    for request in requests:
        expected = alone(model, request.prompt_tokens, params).logprobs
        assert_same(model, [e.logprob for e in request.logprobs], [e.logprob for e in expected])


def test_a_slow_grammar_takes_half_of_the_time_and_never_holds_up_a_step(monkeypatch):
    """On a clock that a pass moves by 0.01 s, and a mask by 0.1 s."""
    model, now, masks, allowed = load("cpu"), [0.0], [], GrammarMatcher.allowed
    params = SamplingParams(n=8, seed=1, regex="[a-m]{20}", max_tokens=4, logprobs=0)
    expected = alone(model, [1], params)
    scheduler, _ = watched(model, n_seq_max=9)
    before_each_pass(scheduler.context, lambda step: now.append(now[-1] + 0.01))

    def slowly(matcher):
        now.append(now[-1] + 0.1)
        masks[-1] += 1
        return allowed(matcher)

    monkeypatch.setattr(GrammarMatcher, "allowed", slowly)
    for module in ("batcher", "generation"):
        clock = SimpleNamespace(perf_counter=lambda: now[-1])
        monkeypatch.setattr(f"dunnock.engine.{module}.time", clock)
    stream, slow = scheduler.submit([2], greedy(400)), scheduler.submit([1], params)
    scheduler.cancel(slow.other_choices[-1].id)
    while scheduler.stats().total_completed < 7:
        masks.append(0)
        scheduler.step()
    assert len(stream.generated_tokens) == len(masks) and max(masks) <= 2
    assert 0.45 < 0.1 * sum(masks) / now[-1] < 0.55
    for own, its in zip(
        (slow, *slow.other_choices[:-1]), (expected, *expected.other_choices), strict=False
    ):
        assert own.logprobs == its.logprobs


def test_postponed_jobs_do_not_wait_while_nothing_else_can_run():
    scheduler, _ = watched()
    request = scheduler.submit([1], SamplingParams(n=2, regex="[n-z]{20}", max_tokens=1))
    batcher = scheduler._batcher
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dunnock.engine.generation._SLOW_SECONDS", -1)
        patch.setattr("dunnock.engine.batcher._SLOW_JOB_SECONDS", 0)
        scheduler.step()
    assert not request.is_finished
    batcher._slow_jobs_resume_at = float("inf")  # as after a very slow token of another request
    assert len(scheduler.step() + scheduler.step()) == 2  # their own grammar is fast again


def test_a_model_is_no_context():
    with pytest.raises(errors.InvalidRequest, match="needs a Context"):
        Scheduler(load())


def test_a_backend_of_another_protocol_version_is_refused():
    context = new_context(load())
    context.sequences.version = 0
    with pytest.raises(errors.SchedulerError, match="version 0"):
        Scheduler(context)
