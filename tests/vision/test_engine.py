"""Images beside the prefix cache, other requests, drafts and failures."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from dunnock import LLM, SamplingParams, Scheduler
from dunnock.backends.cpu import executor
from dunnock.core import image_encoder
from dunnock.engine.budget import Budget
from dunnock.engine.request import chat_request
from dunnock.engine.stream import ResultStream
from dunnock.errors import InferenceError, InvalidRequest
from dunnock.export.quantize import write_gguf
from dunnock.models.vision.tower import Tower
from dunnock.stopping import heed_stop
from tests.seeing import asking, change_json, png, tiny_seer
from tests.server.serving import PATIENCE, until

every_kind = pytest.mark.parametrize("kind", ["idefics3", "qwen", "gemma3"])
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
TEXT = "Once upon a time the bird sings every morning. " * 4


def question(seed=0, text=TEXT):
    return [asking("Hello ", png(seed=seed), text, png(40, 70, seed + 100), text)]


def bits(completion):
    return completion.token_ids, [entry.top for entry in completion.logprobs]


def afresh(folder, messages, **options):
    with LLM(folder, speculate="off", **options) as llm:
        return bits(llm.chat(messages, PARAMS))


@every_kind
def test_another_picture_never_hits_and_a_follow_up_never_runs_the_tower(seer, kind):
    with LLM(seer(kind)) as llm:
        first, tower = llm.chat(question(), PARAMS), llm.model.images
        other = llm.chat(question(seed=1), PARAMS)
        assert other.prompt_token_ids == first.prompt_token_ids and other.cached_tokens == 0
        assert bits(first) != bits(other) == afresh(seer(kind), question(seed=1))
        crops = tower.encoded
        later = [*question(), first.message, asking("And?")]
        answer = llm.chat(later, PARAMS)
        assert answer.cached_tokens > 100 and bits(answer) == afresh(seer(kind), later)
        reworded = llm.chat(question(text="Why?"), PARAMS)
        assert bits(reworded) == afresh(seer(kind), question(text="Why?"))
        assert tower.encoded == crops


@every_kind
def test_a_picture_that_starts_at_a_pages_last_token_is_in_its_key(seer, kind):
    with LLM(seer(kind)) as llm:
        encode = llm.model.chat_template.encode
        lead = next(
            "x" * n for n in range(40) if encode([asking("x" * n, png())]).spans[0][0] == 31
        )
        llm.chat([asking(lead, png(), TEXT)], PARAMS)
        assert llm.chat([asking(lead, png(seed=1), TEXT)], PARAMS).cached_tokens == 0


@every_kind
@pytest.mark.parametrize("step", [1, 7, 33])
def test_the_bits_do_not_depend_on_chunks_or_neighbours(seer, kind, step, monkeypatch):
    expected = [afresh(seer(kind), question(seed)) for seed in (0, 1, 0)]
    monkeypatch.setattr(Budget, "prompt_tokens", lambda self, most, streams: min(most, step))
    with LLM(seer(kind), threads=1) as llm, ThreadPoolExecutor(4) as threads:
        text = threads.submit(llm.generate, TEXT, replace(PARAMS, max_tokens=60))
        answers = threads.map(lambda seed: llm.chat(question(seed), PARAMS), (0, 1, 0))
        assert list(map(bits, answers)) == expected and text.result()
        llm.engine.context.sequences.audit()


@every_kind
def test_the_bits_do_not_depend_on_how_a_tower_is_cut_into_parts(seer, kind, monkeypatch):
    expected = afresh(seer(kind), question())
    monkeypatch.setattr(executor, "_PART_WORK", 1e5)
    assert afresh(seer(kind), question()) == expected


@every_kind
def test_the_bits_survive_preemption_and_drafts(seer, kind):
    params = replace(PARAMS, max_tokens=120)
    with LLM(seer(kind), speculate="off") as llm:
        expected = [llm.chat(question(seed, "Hi"), params) for seed in (0, 1)]
    room = 2 * len(expected[0].prompt_token_ids) + 100
    with LLM(seer(kind), kv_cache_tokens=room, speculate="ngram") as llm:
        context = llm.engine.context
        requests = [chat_request(context, question(seed, "Hi"), params) for seed in (0, 1)]
        held = [llm.model.images.rows(span.crop) for each in requests for span in each.spans]
        with ResultStream(llm.engine, requests) as stream:
            list(stream)
        assert held and list(map(bits, stream.completions())) == list(map(bits, expected))
        assert llm.stats().preemptions


@pytest.mark.parametrize("kind", ["qwen", "gemma3"])
def test_lost_states_are_replayed_with_their_images(seer, kind, monkeypatch):
    monkeypatch.setattr(image_encoder, "EMBEDDING_CACHE_BYTES", 0)
    with LLM(seer(kind), speculate="off") as llm:
        sequences = llm.engine.context.sequences
        sequences.slots.snapshots.most_bytes, forward = 0, sequences.forward

        def forgetting(chunks):
            if len(chunks[0].tokens) == 1:
                sequences.slots.roll_back(chunks[0].seq_id, 0)
            return forward(chunks)

        sequences.forward = forgetting
        assert bits(llm.chat(question(), PARAMS)) == afresh(seer(kind), question())


@every_kind
def test_a_prefix_on_disk_is_for_one_picture_and_one_tower(seer, kind, tmp_path):
    model, _ = write_gguf(seer(kind), tmp_path / "a.gguf", "F32")
    _, other = write_gguf(tiny_seer(tmp_path / "b", kind, seed=1), tmp_path / "b.gguf", "F32")

    def answer(messages, **options):
        with LLM(model, prefix_cache_dir=tmp_path / "cache", **options) as llm:
            return llm.chat(messages, PARAMS), llm.model.images.encoded

    (first, crops), (again, none) = answer(question()), answer(question())
    assert again.cached_tokens > 100 and bits(again) == bits(first) and crops > none == 0
    assert answer(question(seed=1))[0].cached_tokens == 0
    assert answer(question(), mmproj=other)[0].cached_tokens == 0


@contextmanager
def slow_tower(monkeypatch):
    """Each crop waits at a safe point, as a long one would work there, until `allowed` is set."""
    begun, allowed, ended, embed = threading.Event(), threading.Event(), [], Tower.embed

    def slow(*arguments):
        begun.set()
        try:
            while not allowed.wait(0.002):
                heed_stop()
            return embed(*arguments)
        finally:
            ended.append(allowed.is_set())

    monkeypatch.setattr(Tower, "embed", slow)
    try:
        yield begun, allowed, ended
    finally:
        allowed.set()


@every_kind
def test_others_go_on_while_the_tower_runs_and_a_hang_up_stops_it(seer, kind, monkeypatch):
    system = {"role": "system", "content": TEXT * 3}
    with LLM(seer(kind)) as llm, slow_tower(monkeypatch) as (begun, allowed, ended):
        request = chat_request(llm.engine.context, [system, *question()], PARAMS)
        with ResultStream(llm.engine, [request]):
            assert begun.wait(PATIENCE)
            assert llm.chat([system, asking("Hi")], PARAMS).finish_reason == "length"
            assert not ended
        until(lambda: ended)
        assert ended == [False] and llm.model.images.encoded == 0
        allowed.set()
        assert bits(llm.chat(question(), PARAMS)) == afresh(seer(kind), question())


def test_closing_stops_the_tower(seer, monkeypatch):
    with slow_tower(monkeypatch) as (begun, _, ended), ThreadPoolExecutor(1) as thread:
        with LLM(seer()) as llm:
            answer = thread.submit(llm.chat, question(), PARAMS)
            assert begun.wait(PATIENCE)
        assert ended == [False] and answer.result().finish_reason == "cancelled"


def test_a_tower_that_fails_fails_only_its_request(seer, monkeypatch):
    with LLM(seer()) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(llm.model.images, "rows", None)  # the engine must not wait there
            patch.setattr(Tower, "embed", lambda *arguments: np.empty(1 << 50))
            with pytest.raises(InferenceError, match="vision tower failed: MemoryError"):
                llm.chat(question(), PARAMS)
        assert bits(llm.chat(question(), PARAMS)) == afresh(seer(), question())


@every_kind
def test_the_backends_agree(seer, kind):
    with LLM(seer(kind), backend="reference", precision="f32") as llm:
        expected = llm.chat(question(), PARAMS)
    for precision, tolerance in (("f32", 1e-4), ("auto", 2e-2)):
        with LLM(seer(kind), precision=precision) as llm:
            tops = [dict(each.logprobs[0].top) for each in (expected, llm.chat(question(), PARAMS))]
        assert tops[1] == pytest.approx(tops[0], abs=tolerance)


@pytest.fixture(scope="module")
def large_blocks(tmp_path_factory):
    """Gemma 3 with images of 144 tokens, which span several pages as the published 256 do."""
    folder = tiny_seer(tmp_path_factory.mktemp("blocks"), "gemma3")
    change_json(folder / "config.json", lambda old: {"mm_tokens_per_image": 144})
    return folder


@pytest.mark.parametrize("before", [0, 100, 420])
@pytest.mark.parametrize("after", [1, 80])
def test_a_follow_up_starts_past_a_block_wherever_that_lies(large_blocks, before, after):
    messages = [asking("x" * before, png(), "y" * after)]
    with LLM(large_blocks, speculate="off") as llm:
        prompt = llm.model.chat_template.encode(messages)
        [first] = llm.generate(prompt, replace(PARAMS, max_tokens=40))
        prompt += first.token_ids
        [second] = llm.generate(prompt, PARAMS)
    with LLM(large_blocks, speculate="off") as llm:
        assert bits(second) == bits(llm.generate(prompt, PARAMS)[0])
    assert second.cached_tokens >= prompt.spans[0].stop


def test_a_model_sees_after_its_llm_has_closed_but_not_in_too_small_a_step(large_blocks):
    with LLM(large_blocks) as llm:
        model = llm.model
        llm.chat([asking(png())], PARAMS)
    prompt = model.chat_template.encode([asking(png(seed=1))])
    with pytest.raises(InvalidRequest, match="144 tokens must fit in one step"):
        Scheduler(model.context().with_n_batch(128).build()).submit(prompt)
    scheduler = Scheduler(model.context().build())
    scheduler.submit(prompt, PARAMS)
    assert scheduler.run_to_completion()[0].finish_reason == "length"


def test_closing_frees_the_tower_at_once(seer):
    gc.disable()
    try:
        with LLM(seer()) as llm:
            llm.chat(question(), PARAMS)
            encoder = weakref.ref(llm.model.images)
        assert encoder() is None
    finally:
        gc.enable()
