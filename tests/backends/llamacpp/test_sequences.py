"""What this backend does its own way: the prefix cache, dumps, and catching up."""

import hashlib

import numpy as np
import pytest

from dunnock import ModelConfig, SamplingParams, Scheduler, errors
from dunnock.llm.sizing import build_context
from tests.backends.llamacpp.files import tiny_gguf
from tests.contexts import alone, assert_same, feed, load, new_context, random_tokens

pytestmark = pytest.mark.heavy
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


def answered(scheduler, *prompts, params=GREEDY):
    requests = [scheduler.submit(prompt, params) for prompt in prompts]
    while not scheduler.is_idle:
        scheduler.step()
        scheduler.context.sequences.audit()
    for request, prompt in zip(requests, prompts, strict=True):
        expected = alone(scheduler.context.model, prompt, params)
        assert request.error is None and request.generated_tokens == expected.generated_tokens
    return [request.cached_tokens for request in requests]


def test_running_and_finished_requests_lend_their_prefixes():
    scheduler, shared = Scheduler(new_context(load("llamacpp"))), random_tokens(70)
    assert answered(scheduler, [*shared, 5], [*shared, 6]) == [0, 64]
    assert answered(scheduler, shared[:40]) == [32]
    assert scheduler.stats().kv_cached_tokens > 70
    answered(scheduler, *[random_tokens(20, seed) for seed in range(1, 5)])
    assert answered(scheduler, shared) == [0]


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_requests_that_overfill_the_cache_all_finish(kind):
    scheduler = Scheduler(new_context(load("llamacpp", kind=kind), n_ctx=256))
    params = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)
    answered(scheduler, *[random_tokens(70, seed) for seed in range(3)], params=params)
    assert scheduler.stats().preemptions


def test_a_window_that_has_moved_on_is_computed_again(tmp_path):
    path = tiny_gguf(tmp_path, family="gemma3")
    model = ModelConfig(backend="llamacpp", threads=1).load(path)
    context, tokens = new_context(model, n_ctx=256, kv_type="f32"), random_tokens(200)
    feed(context, [5], 1)
    feed(context, tokens)
    context.drop(1)
    feed(context, random_tokens(50), 1)  # these take cells that sequence 0 no longer sees
    context.truncate(0, 30)
    assert context.sequences.executor.length(0) == 0
    expected = feed(new_context(model, kv_type="f32"), [*tokens[:30], 9])
    assert_same(model, feed(context, [9]), expected)


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_dump_holds_only_ids(kind):
    model = load("llamacpp", kind=kind)
    source, target, tokens = new_context(model), new_context(model, n_batch=16), random_tokens(45)
    feed(source, tokens, 1)
    data = source.dump(1)
    target.restore(2, data)
    assert target.dump(2) == data and len(data) == 56 + 4 * 45 + 32
    assert_same(model, feed(target, [9], 2), feed(source, [9], 1))
    longer = data[:-32] + b"\0"
    with pytest.raises(errors.InvalidRequest, match="only ids"):
        target.restore(0, longer + hashlib.sha256(longer).digest())
    with pytest.raises(errors.InvalidRequest, match="another model"):
        new_context(load("reference", kind=kind)).restore(0, data)


def test_the_default_cache_is_small_since_all_of_it_is_resident():
    model = load("llamacpp", kind="hybrid")
    assert build_context(model, 16, None, "auto").n_ctx == 16384
    assert build_context(model, 16, 20000, "auto").n_ctx == 20000


def test_a_q8_0_cache_and_the_sizes_that_are_declared():
    model, tokens = load("llamacpp", kind="wide"), random_tokens(70)
    exact = load("reference", kind="wide").kv_bytes_per_token
    for kv_type in ("f16", "f32", "q8_0", "q4_0"):
        assert exact(kv_type) <= model.kv_bytes_per_token(kv_type) <= 1.1 * exact(kv_type)
    rounded, plain = (feed(new_context(model, kv_type=kv), tokens) for kv in ("q8_0", "f16"))
    np.testing.assert_allclose(rounded, plain, atol=0.25)
    assert np.corrcoef(feed(new_context(model, kv_type="q4_0"), tokens), plain)[0, 1] > 0.9
