import asyncio
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dunnock import LLM, AsyncLLM, SamplingParams, errors, machine
from dunnock.engine.request import prompt_requests
from dunnock.engine.stream import ResultStream
from tests.contexts import alone, before_each_pass, load, random_tokens, tiny_folder

PARAMS = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
LONG = replace(PARAMS, max_tokens=500)
PATIENCE = 120  # seconds: only a test that has failed waits this long
MESSAGES = [{"role": "user", "content": "Hello"}]


def open_llm(kind=LLM, **options):
    """On the backend whose answers do not depend on which calls happen to share a step."""
    return kind(tiny_folder(), backend="cpu", speculate="off", **options)


def expected(prompt, params=PARAMS):
    return alone(load("cpu"), prompt, params).generated_tokens


def context_of(llm):
    return llm.engine.context


def submit(llm, prompt, params):
    return ResultStream(llm.engine, prompt_requests(llm.engine.context, [prompt], params))


def gate(llm):
    """Make each step wait for a release of the result."""
    steps = threading.Semaphore(0)
    before_each_pass(context_of(llm), lambda step: steps.acquire(timeout=PATIENCE))
    return steps


def ending(llm):
    """An event that is set once any request has ended."""
    ended = threading.Event()
    llm.engine.batcher.on_step = lambda report: report.finished and ended.set()
    return ended


@pytest.fixture
def llm():
    with open_llm() as llm:
        yield llm


def test_generate_takes_every_form_of_prompt(llm):
    ids = llm.tokenizer.encode("Hello world")
    for prompts in ("Hello world", ["Hello world"], ids, [ids], np.array(ids), np.array([ids])):
        (completion,) = llm.generate(prompts, PARAMS)
        assert completion.token_ids == expected(ids) and completion.prompt_token_ids == ids
    assert llm.generate([]) == []


def test_answers_come_in_order_with_n_for_each_prompt(llm):
    each = [replace(PARAMS, n=2, prompt_logprobs=0), replace(PARAMS, max_tokens=2, logprobs=3)]
    first, second, third = llm.generate([[5, 6], [7]], each)
    assert first.token_ids == second.token_ids == expected([5, 6])
    assert first.prompt_logprobs == second.prompt_logprobs and len(second.prompt_logprobs) == 2
    assert [entry.token_id for entry in third.logprobs] == third.token_ids == expected([7])[:2]


def test_a_list_may_be_longer_than_the_queue():
    prompts = [[token] for token in range(3, 33)]
    with open_llm(max_concurrent=2, max_queue_size=3) as llm:
        assert [each.token_ids for each in llm.generate(prompts, PARAMS)] == [
            *map(expected, prompts)
        ]


def test_a_bad_call_is_refused_before_any_work(llm):
    with pytest.raises(errors.ContextLengthExceeded, match="prompt 1: "):
        llm.generate([[5], [5] * 600])
    for call in (
        lambda: llm.generate(None),
        lambda: llm.generate(["a", "b"], [PARAMS]),
        lambda: llm.generate("a", {"max_tokens": 1}),
        lambda: llm.chat("Hello"),
        lambda: llm.chat(MESSAGES, SamplingParams(n=2)),
        lambda: llm.stream(""),
        lambda: llm.stream("a", chat_template_kwargs={}),
    ):
        with pytest.raises(errors.InvalidRequest):
            call()
    assert llm.stats().total_requests == 0


def test_a_stream_has_one_delta_a_token_and_joins_to_the_answer(llm):
    params = SamplingParams(max_tokens=60, seed=1, temperature=3, ignore_eos=True, logprobs=0)
    whole = llm.chat(MESSAGES, params)
    deltas = list(llm.stream(MESSAGES, params))
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [delta.token_ids for delta in deltas] == [[token] for token in whole.token_ids]
    assert [delta.finish_reason for delta in deltas] == [None] * 59 + ["length"]
    assert any(not delta.text for delta in deltas) and deltas[-1].completion.text == whole.text


def test_calls_from_threads_share_steps(llm):
    steps, widths = gate(llm), []
    before_each_pass(context_of(llm), lambda step: widths.append(len(step.pages)))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda token: llm.generate([token], PARAMS)[0], range(3, 7))
        while llm.stats().total_requests < 4:
            time.sleep(0.001)
        steps.release(100)
        assert [each.token_ids for each in results] == [expected([t]) for t in range(3, 7)]
    assert max(widths) == 4


def test_dropping_a_stream_cancels_it_within_a_step(llm):
    steps, ended = gate(llm), ending(llm)
    stream = llm.stream([5], LONG)
    steps.release()
    next(stream)
    del stream
    steps.release(1000)
    assert ended.wait(PATIENCE)
    stats = llm.stats()
    assert (stats.total_cancelled, stats.kv_used_tokens) == (1, 0) and stats.total_steps <= 2


def test_ctrl_c_cancels_a_whole_list(llm, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    steps, ended = gate(llm), ending(llm)
    with monkeypatch.context() as patch:
        patch.setattr("dunnock.engine.stream.ResultStream.take", interrupt)
        steps.release()
        with pytest.raises(KeyboardInterrupt):
            llm.generate([[5]] * 100, LONG)
    steps.release(1000)
    assert ended.wait(PATIENCE) and llm.generate([6], PARAMS)[0].token_ids == expected([6])
    stats = llm.stats()
    assert (stats.total_completed, stats.active_count, stats.queue_depth) == (1, 0, 0)


def test_a_failed_request_raises_and_the_next_works(llm):
    def fail(step):
        if 9 in step.tokens:
            raise errors.DecodeError("injected")

    before_each_pass(context_of(llm), fail)
    with pytest.raises(errors.InferenceError, match="injected"):
        llm.generate([9], PARAMS)
    assert llm.failure is None and llm.generate([6], PARAMS)[0].token_ids == expected([6])


def test_if_the_engine_dies_every_request_fails_at_once(llm, monkeypatch):
    monkeypatch.setattr("dunnock.engine.policy.Policy.plan", lambda self: 1 / 0)
    for _ in range(2):
        with pytest.raises(errors.SchedulerError, match="ZeroDivisionError"):
            llm.generate([[5]] * 40, PARAMS)
    assert "ZeroDivisionError" in llm.failure


def test_closing_cancels_and_frees_the_model():
    llm = open_llm()
    model, steps = weakref.ref(llm.model), gate(llm)
    stream = llm.stream([5], LONG)
    steps.release()
    next(stream)
    llm.engine.stop()
    steps.release(1000)
    llm.close()
    assert list(stream)[-1].finish_reason == "cancelled"
    with pytest.raises(errors.SchedulerError, match="closed"):
        llm.generate("Hello")
    assert model() is None


def test_an_llm_that_is_dropped_leaves_no_thread_but_its_stream_keeps_it():
    llm = open_llm()
    thread, model, stream = llm.engine._thread, weakref.ref(llm.model), llm.stream([5], PARAMS)
    del llm
    gc.collect()
    assert list(stream)[-1].finish_reason == "length"
    thread.join(PATIENCE)
    assert not thread.is_alive() and model() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_an_error_instead_of_waiting_forever(llm):
    steps, stream, unread = gate(llm), llm.stream([5], LONG), submit(llm, [6], LONG)
    steps.release(2)
    next(stream)
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        refusals = 0
        for read in (stream.__next__, lambda: asyncio.run(unread.finish()), lambda: llm.embed("a")):
            try:
                read()
            except errors.SchedulerError as error:
                refusals += "fork" in str(error)
        os._exit(refusals)
    steps.release(2000)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert list(stream)[-1].finish_reason == "length"


def test_prompts_that_share_their_params_prepare_them_once_and_draw_differently(llm):
    params = SamplingParams(choices=[f"{number:03}" for number in range(1000)], temperature=50)
    requests = prompt_requests(llm.engine.context, [[5]] * 20, params)
    assert len({(id(request.params), id(request.grammar)) for request in requests}) == 1
    assert len({answer.text for answer in llm.generate([[5]] * 20, params)}) > 5
    assert len({answer.text for answer in llm.generate([[5]] * 20, replace(params, seed=1))}) == 1


def test_an_idle_engine_takes_no_steps(llm):
    llm.generate([5], PARAMS)
    llm.engine.batcher.step = lambda: pytest.fail("it stepped")
    llm.engine.cancel([])
    llm.close()
    assert llm.failure is None


def test_the_cache_is_sized_to_memory(monkeypatch, caplog):
    with open_llm(max_concurrent=3) as llm:
        assert (llm.stats().kv_capacity_tokens, llm.max_model_len) == (3 * 512, 512)
    monkeypatch.setattr(machine, "available_memory", lambda: 200 * 256)  # 256 bytes a token
    with open_llm() as llm:
        assert llm.max_model_len == 100 and "lowered from 512 to 100" in caplog.text
    for options in ({"max_model_len": 101}, {"kv_cache_tokens": 512}):
        with pytest.raises(errors.ContextBuilderError):
            open_llm(**options)


@pytest.mark.parametrize(
    "options", [{"max_concurrent": 0}, {"kv_cache_tokens": "9"}, {"kv_type": "q2_0"}]
)
def test_bad_options_are_refused_before_loading(options):
    with pytest.raises(errors.InvalidRequest, match=next(iter(options))):
        LLM("missing.gguf", **options)


def test_the_async_twin_gives_the_same_answers(llm):
    prompts = [random_tokens(9, seed) for seed in range(5)]

    async def main():
        async with open_llm(AsyncLLM, max_concurrent=2) as twin:
            return await asyncio.gather(
                twin.generate(prompts, PARAMS),
                twin.chat(MESSAGES, PARAMS),
                joined(twin.stream(MESSAGES, PARAMS)),
            )

    async def joined(stream):
        return "".join([delta.text async for delta in stream])

    listed, chatted, streamed = asyncio.run(main())
    assert listed == llm.generate(prompts, PARAMS)
    assert {chatted.text, streamed} == {llm.chat(MESSAGES, PARAMS).text}


def test_async_calls_are_refused_when_the_queue_is_full_and_cancel_with_their_task():
    async def main():
        async with open_llm(AsyncLLM, max_concurrent=1, max_queue_size=2) as llm:
            steps = gate(llm)
            running = submit(llm, [5], LONG)
            steps.release()
            await anext(running)
            task = asyncio.create_task(llm.generate([[6], [7]], LONG))
            while llm.stats().queue_depth < 2:
                await asyncio.sleep(0.001)
            with pytest.raises(errors.QueueFull):
                submit(llm, [8], PARAMS)
            reader = asyncio.create_task(running.finish())
            await asyncio.sleep(0)
            task.cancel()
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            with pytest.raises(errors.SchedulerError, match="cancelled"):
                await reader
            steps.release(1000)
            while llm.stats().total_cancelled < 3:
                await asyncio.sleep(0.001)
            assert llm.stats().total_steps <= 2

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_request_ends_when_its_event_loop_has_closed():
    llm = open_llm(AsyncLLM)
    steps, ended = gate(llm), ending(llm)
    answers = submit(llm, [5], LONG)
    steps.release()
    asyncio.run(answers.wait())
    steps.release(1000)
    assert ended.wait(PATIENCE) and llm.stats().total_cancelled == 1
    del answers
    asyncio.run(llm.close())


def test_ctrl_c_while_a_call_joins_the_queue_leaves_the_engine_running(monkeypatch):
    with open_llm() as llm:
        policy = llm.engine.batcher.policy
        enqueue = policy.enqueue
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                policy, "enqueue", lambda jobs: [enqueue(jobs), signal.raise_signal(signal.SIGINT)]
            )
            llm.generate([1], PARAMS)
        assert llm.generate([2], LONG)[0].token_ids == expected([2], LONG)
        assert llm.failure is None


def test_a_stream_that_skips_deltas_gets_the_rest_in_its_last():
    with open_llm() as llm:
        steps, prompt = gate(llm), random_tokens(5)
        with submit(llm, prompt, PARAMS) as stream:
            deltas = iter(stream)
            steps.release()
            first = next(deltas)
            stream.skip_deltas()
            steps.release(PARAMS.max_tokens)
            [last] = deltas
    assert first.token_ids + last.token_ids == last.completion.token_ids == expected(prompt)
    assert first.text + last.text == last.completion.text
