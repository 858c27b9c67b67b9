"""Requests for several adapters, and for none, in one engine."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dunnock import LLM, Assistant, AsyncLLM, SamplingParams, errors
from dunnock.core.sequences import Chunk
from dunnock.engine.request import adapted, prompt_requests
from dunnock.engine.stream import ResultStream
from tests.adapters import merged_model, tiny_adapter
from tests.cli.commands import typed
from tests.contexts import BUILT_IN, before_each_pass, random_tokens, tiny_folder
from tests.pooling.folders import embedder

SCORED = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=3)
PROMPT = random_tokens(150)
NAMES = None, "a", "b", "c"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Three of different shapes, for a kind of model."""

    def write(kind="plain"):
        folder, base = tmp_path_factory.mktemp("adapters"), tiny_folder(kind=kind)
        shapes = {"a": {"targets": "v_proj"}, "b": {"r": 20}, "c": {"use_dora": True}}
        return {
            name: tiny_adapter(folder / name, base, seed, **shape)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    return write


def bits(answer):
    return answer.token_ids, answer.logprobs


def alone(kind, source, prompt=PROMPT, params=SCORED, **options):
    with LLM(source or tiny_folder(kind=kind), speculate="off", threads=1, **options) as llm:
        return bits(llm.generate([prompt], params)[0])


def together(llm, names, prompt=PROMPT):
    """One stream queues all of the requests at once."""
    requests = []
    for name in names:
        own = prompt_requests(llm.engine.context, [prompt], SCORED)
        requests += adapted(own, llm.adapters.get(name))
    with ResultStream(llm.engine, requests) as stream:
        list(stream)
    return stream.completions()


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("plain", "f32"), ("plain", "q4_0"), ("windowed", "bf16"), ("hybrid", "auto")],
)
def test_requests_share_passes_and_keep_their_own_bits_and_prefixes(adapters, kind, precision):
    sources, steps = adapters(kind), []
    expected = [alone(kind, sources.get(name), precision=precision) for name in NAMES]
    assert len({repr(each) for each in expected}) == len(NAMES)
    with LLM(tiny_folder(kind=kind), adapters=sources, precision=precision) as llm:
        before_each_pass(llm.engine.context, lambda step: steps.append(set(step.adapters or ())))
        for cached in (0, 128):
            answers = together(llm, NAMES)
            assert list(map(bits, answers)) == expected
            assert [each.cached_tokens for each in answers] == [cached] * len(NAMES)
    assert max(map(len, steps)) == len(NAMES)


def test_the_plan_grows_as_other_adapters_come(adapters):
    sources = adapters()
    with LLM(tiny_folder(), adapters=sources) as llm:
        for name in ("a", None, "c", "b", "a", None):
            [answer] = llm.generate([PROMPT], SCORED, adapter=name)
            assert bits(answer) == alone("plain", sources.get(name))


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_preemption_and_drafts_keep_the_adapter(adapters, kind):
    sources, prompt, drafts = adapters(kind), random_tokens(10) * 6, []
    params = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, logprobs=1)
    options = {"kv_cache_tokens": 280, "max_model_len": 128, "draft_model": sources["b"]}
    with LLM(tiny_folder(kind=kind), adapters=sources, **options) as llm:
        before_each_pass(llm.engine.context, lambda step: drafts.append(step.drafts))
        requests = prompt_requests(llm.engine.context, [prompt] * len(NAMES), params)
        mixed = [adapted([r], llm.adapters.get(n))[0] for r, n in zip(requests, NAMES, strict=True)]
        with ResultStream(llm.engine, mixed) as stream:
            list(stream)
        answers = [*stream.completions(), *llm.generate([prompt], params, adapter="b")]
        assert llm.stats().preemptions and any(drafts)
    for name, answer in zip((*NAMES, "b"), answers, strict=True):
        assert bits(answer) == alone(kind, sources.get(name), prompt, params)


def test_a_replay_of_states_keeps_the_adapter(adapters):
    with LLM(tiny_folder(kind="hybrid"), adapters=adapters("hybrid")) as llm:
        sequences, adapter = llm.engine.context.sequences, llm.adapters["b"]
        [whole] = sequences.forward([Chunk(0, 0, PROMPT[:50], [20], adapter=adapter)])
        expected = whole.values.copy()
        sequences.truncate(0, 20)
        [again] = sequences.forward([Chunk(0, 20, PROMPT[20:21], [0], adapter=adapter)])
        np.testing.assert_array_equal(again.values, expected)
        with pytest.raises(errors.DecodeError, match="keep the adapter"):
            sequences.forward([Chunk(0, 21, [5], [0])])


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_the_cache_on_disk_goes_by_an_adapters_contents(adapters, tmp_path, kind):
    sources = adapters(kind)

    def restart(source):
        options = {"adapters": source and {"same": source}, "prefix_cache_dir": tmp_path / "cache"}
        with LLM(tiny_folder(kind=kind), **options) as llm:
            [answer] = llm.generate([PROMPT], SCORED, adapter=source and "same")
        assert bits(answer) == alone(kind, source)
        return answer.cached_tokens

    assert [restart(each) for each in (sources["a"], sources["b"], None)] == [0, 0, 0]
    moved = shutil.copytree(sources["a"], tmp_path / "moved")
    assert [restart(each) for each in (moved, sources["b"], None)] == [128, 128, 128]
    tiny_adapter(moved, tiny_folder(kind=kind), targets="v_proj", lora_alpha=9)
    assert restart(moved) == 0


def test_every_call_takes_an_adapter(adapters):
    sources, params = adapters(), SamplingParams(max_tokens=8, temperature=0)
    with LLM(sources["b"]) as llm:
        text, vectors = llm.chat(HELLO, params).text, llm.embed("Hello")

    async def ask():
        async with AsyncLLM(tiny_folder(), adapters=sources) as llm:
            answer = await llm.chat(HELLO, params, adapter="b")
            [raw] = await llm.generate([answer.prompt_token_ids], params, adapter="b")
            deltas = [delta.text async for delta in llm.stream(HELLO, params, adapter="b")]
            np.testing.assert_array_equal(await llm.embed("Hello", adapter="b"), vectors)
            return answer.text, raw.text, "".join(deltas)

    assert asyncio.run(ask()) == (text,) * 3
    with LLM(tiny_folder(), adapters=sources) as llm:
        assert list(llm.adapters) == ["a", "b", "c"]
        assert llm.chat(HELLO, params, adapter="b").text == text != llm.chat(HELLO, params).text
        assert "".join(delta.text for delta in llm.stream(HELLO, params, adapter="b")) == text
        assert [each.text for each in llm.chat([HELLO] * 2, params, adapter="b")] == [text] * 2
        assert Assistant(llm, params, adapter="b").ask("Hello").text == text
        for call in (llm.generate, llm.embed, llm.stream):
            with pytest.raises(errors.InvalidRequest, match="no adapter 'd'; there are a, b, c"):
                call("Hello", adapter="d")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_encoder_pools_with_adapters(tmp_path, backend):
    base, texts = embedder(tmp_path / "base"), ["Hello world", "Once upon a time"]
    sources = {name: tiny_adapter(tmp_path / name, base, seed) for seed, name in enumerate("ab")}
    options, names = {"backend": backend, "precision": "f32"}, [None, "a", "b"]
    with LLM(base, adapters=sources, **options) as llm, ThreadPoolExecutor(3) as callers:
        vectors = list(callers.map(lambda name: llm.embed(texts, adapter=name), names))
    for name, ours in zip(names, vectors, strict=True):
        merged = merged_model(tmp_path / f"merged-{name}", base, sources[name]) if name else base
        for source in (merged, sources.get(name, base)):
            with LLM(source, **options) as llm:
                np.testing.assert_allclose(ours, llm.embed(texts), atol=1e-5)
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-2


@pytest.mark.parametrize("backend", [*BUILT_IN, pytest.param("torch", marks=pytest.mark.heavy)])
def test_an_inner_layers_states_have_the_adapter(adapters, tmp_path, backend):
    sources, options = adapters(), {"backend": backend, "precision": "f32", "device": "cpu"}
    with LLM(tiny_folder(), adapters=sources, **options) as llm:
        for turn, name in enumerate("aba"):  # the second needs a larger plan
            merged = merged_model(tmp_path / str(turn), tiny_folder(), sources[name])
            [ours] = llm.encode([PROMPT], task="token_embed", layer=1, adapter=name)
            with LLM(merged, **options) as oracle:
                [expected] = oracle.encode([PROMPT], task="token_embed", layer=1)
            np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("given", ["path", ["path"], {"": "path"}, {"a": 5}, {5: "path"}])
def test_bad_options_are_refused_before_any_file_is_read(given):
    with pytest.raises(errors.InvalidRequest, match="adapters must be a mapping"):
        LLM("no model is looked for", adapters=given)


def test_llamacpp_refuses_adapters_by_name(adapters):
    with pytest.raises(errors.UnsupportedModel, match="llamacpp backend does not run adapters"):
        LLM("no model is looked for", adapters=adapters(), backend="llamacpp")


def test_run_answers_with_its_adapter(adapters, tmp_path):
    sources, flags = adapters(), ["Hello", "--temperature=0", "--max-tokens=8"]
    (config := tmp_path / "models.toml").write_text(
        f"[tiny]\nsource = '{tiny_folder()}'\nadapters.b = '{sources['b']}'"
    )
    expected = typed("run", sources["b"], *flags)
    assert expected.code == 0 and expected.out != typed("run", tiny_folder(), *flags).out
    for adapter in (f"x={sources['b']}", sources["b"], "b"):
        assert typed("run", "tiny", *flags, "--config", config, "--adapter", adapter) == expected
    two = typed("run", tiny_folder(), *flags, "--adapter=a=x", "--adapter=b=y")
    assert two.code and "one --adapter" in two.err


def test_a_table_is_labelled_with_its_adapter(adapters, tmp_path):
    sources, table = adapters(), tmp_path / "table.csv"
    table.write_text("text\nthe\nbird\nsings\nevery\nday\n")

    def label(out, model, *flags):
        flags = "--prompt={text}", "--regex=[a-z]{4}", "-o", tmp_path / out, *flags
        code = typed("batch", model, table, *flags).code
        return code or [row.split(",")[1] for row in (tmp_path / out).read_text().splitlines()]

    labels = label("a.csv", tiny_folder(), "--adapter", sources["b"])
    assert labels == label("b.csv", sources["b"]) != label("c.csv", tiny_folder())
    assert isinstance(label("a.csv", tiny_folder(), "--adapter", sources["a"]), int)
