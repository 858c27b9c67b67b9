"""Pooling calls on the engine: batching, the cache, faults and cancellation."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dunnock import LLM, AsyncLLM, PoolerConfig, SamplingParams
from dunnock.errors import InferenceError, InvalidRequest, QueueFull, SchedulerError
from tests.pooling.folders import TEXTS, classifier, close, embedder, opened
from tests.server.serving import Steps, until
from tests.tiny import tiny_model

RANDOM = np.random.default_rng(0)
INPUTS = [RANDOM.integers(3, 320, size).tolist() for size in (1, 500, 31, 200, 33, 64, 400, 2)]
WEIGHT = RANDOM.standard_normal((33, 64), np.float32) / 8


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_same_bits_alone_and_in_any_batch(tmp_path, family):
    with LLM(embedder(tmp_path, family, dense=WEIGHT, limit=512)) as llm:
        alone = np.concatenate([llm.embed(tokens) for tokens in INPUTS])
        orders = [np.random.default_rng(seed).integers(len(INPUTS), size=40) for seed in range(3)]
        with ThreadPoolExecutor(3) as threads:
            batches = list(threads.map(lambda order: llm.embed(INPUTS[i] for i in order), orders))
        assert llm.stats().cache_hits == 0  # a mean needs every row
    for order, batch in zip(orders, batches, strict=True):
        assert batch.tobytes() == alone[order].tobytes()


def test_the_prefix_cache_leaves_a_last_token_vector_unchanged(tmp_path):
    with LLM(tiny_model(tmp_path)) as llm:
        first, second = llm.embed(INPUTS[3]), llm.embed(INPUTS[3])
        assert llm.stats().cache_hit_tokens == 192
        assert first.tobytes() == second.tobytes()


def test_a_preempted_mean_counts_each_row_once(tmp_path):
    with LLM(tiny_model(tmp_path), pooler_config=PoolerConfig(pooling_type="MEAN")) as llm:
        expected, policy = llm.embed(INPUTS), llm.engine.batcher.policy
        preempted = set()

        def preempt(report):
            for job in set(policy.running) - preempted:
                preempted.add(job)
                policy.preempt(job)

        llm.engine.batcher.on_step = preempt
        assert llm.embed(INPUTS).tobytes() == expected.tobytes()
        assert preempted


def test_the_async_twins_and_generation_beside_them(tmp_path):
    language, head = tiny_model(tmp_path / "a"), classifier(tmp_path / "b", "s")
    params = SamplingParams(max_tokens=8, temperature=0)
    calls = {"classify": [TEXTS], "reward": [TEXTS], "encode": [TEXTS], "score": ["x", TEXTS]}

    async def main():
        async with AsyncLLM(language, backend="reference", precision="f32") as llm:
            both = await asyncio.gather(llm.embed(TEXTS[:3] * 30), llm.generate("Hello", params))
        async with AsyncLLM(head, backend="reference", precision="f32") as llm:
            results = {name: await getattr(llm, name)(*given) for name, given in calls.items()}
            return both, results, await llm.rerank("x", TEXTS, top_n=1)

    (vectors, [answer]), results, [best] = asyncio.run(main())
    with opened(language) as llm:
        close(vectors, np.tile(llm.embed(TEXTS[:3]), (30, 1)))
        assert answer.token_ids == llm.generate("Hello", params)[0].token_ids
    with opened(head) as llm:
        close([each.probs for each in results.pop("classify")], llm.encode(TEXTS))
        for name, result in results.items():
            close(result, getattr(llm, name)(*calls[name]))
    assert best.index == results["score"].argmax()


@pytest.mark.parametrize("texts", [None, b"x", {"text": "x"}, ["x", None], [[320]], [[-1]], [1.5]])
def test_bad_texts(tmp_path, texts):
    with opened(embedder(tmp_path)) as llm:
        with pytest.raises(InvalidRequest):
            llm.embed(texts)
        assert llm.embed(np.array(["x", "y"])).shape == (2, 64)


def test_a_bad_text_is_found_early_and_stops_the_rest(tmp_path):
    with opened(embedder(tmp_path)) as llm:
        with Steps(llm), pytest.raises(InvalidRequest, match="text 1000"):
            llm.embed(["x"] * 1000 + ["x" * 99])
        until(lambda: llm.engine.batcher.is_idle)
        assert llm.stats().total_requests <= 256
        with pytest.raises(TypeError, match="dimension"):
            llm.embed("x", dimension=3)


def test_faults_and_closing(tmp_path):
    with opened(embedder(tmp_path)) as llm:
        steps = Steps(llm)
        steps.allow()
        steps.fault = RuntimeError("broken")
        with pytest.raises(InferenceError, match="broken"):
            llm.embed(TEXTS[:2])
        steps.fault = None
        assert llm.embed("x").shape == (1, 64)
    with pytest.raises(SchedulerError, match="closed"):
        llm.embed("x")


def test_a_full_queue_and_a_cancelled_task(tmp_path):
    async def main():
        async with AsyncLLM(embedder(tmp_path), backend="reference", max_queue_size=4) as llm:
            assert len(await llm.embed(["x"] * 100)) == 100  # no list is too long for the queue
            with Steps(llm) as steps:
                tasks = [asyncio.create_task(llm.embed("x"))]
                await asyncio.to_thread(until, lambda: steps.begun)
                tasks.append(asyncio.create_task(llm.embed(["x"] * 4)))
                await asyncio.to_thread(until, lambda: llm.stats().queue_depth == 4)
                with pytest.raises(QueueFull):
                    await llm.embed("x")
                tasks[1].cancel()
                await asyncio.wait(tasks[1:])
            await tasks[0]
            await asyncio.to_thread(until, lambda: llm.stats().total_cancelled == 4)

    asyncio.run(main())


def test_a_long_list_needs_room_in_the_queue_only_for_its_first_texts(tmp_path):
    async def main():
        async with AsyncLLM(embedder(tmp_path, "bert"), max_queue_size=40) as llm:
            with Steps(llm) as steps:
                tasks = [asyncio.create_task(llm.embed("x"))]
                await asyncio.to_thread(until, lambda: steps.begun)
                tasks.append(asyncio.create_task(llm.embed("x")))
                await asyncio.to_thread(until, lambda: llm.stats().queue_depth == 1)
                tasks.append(asyncio.create_task(llm.embed(["x"] * 100)))
                await asyncio.to_thread(
                    until, lambda: tasks[2].done() or llm.stats().queue_depth > 1
                )
            assert [len(each) for each in await asyncio.gather(*tasks)] == [1, 1, 100]

    asyncio.run(main())
