"""A model's own head drafts, and the answers stay those of plain decoding."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import LLM, ModelConfig, SamplingParams, Scheduler, errors
from dunnock.backends.cpu.executor import CpuExecutor
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.library.entries import ModelEntry
from dunnock.server.memory_plan import load_as_planned, measure, plan_within
from tests.contexts import alone, before_each_pass, new_context, random_tokens, tiny_folder
from tests.draft_heads import add_qwen_head, assistant, make_predictable, watch_head, with_head
from tests.seeing import asking, png, tiny_seer
from tests.tiny import tiny_model

GREEDY = SamplingParams(max_tokens=60, ignore_eos=True, temperature=0, logprobs=1)
SAMPLED = SamplingParams(max_tokens=60, ignore_eos=True, temperature=1.5, seed=1, logprobs=1)


@pytest.fixture(autouse=True)
def free_drafting(monkeypatch):
    monkeypatch.setattr("dunnock.engine.network_drafts.time", SimpleNamespace(perf_counter=float))


@pytest.fixture(scope="module", params=["qwen35", "gemma4"])
def headed(request, tmp_path_factory):
    return with_head(tmp_path_factory.mktemp("heads") / "model", request.param)


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return make_predictable(with_head(tmp_path_factory.mktemp("predictable"), "qwen35")[0])


def answers(source, prompts, params, **options):
    """One call after another, so that later ones can hit the prefix cache."""
    with LLM(source, **options) as llm:
        results = [each for batch in prompts for each in llm.generate(batch, params)]
        llm.engine.context.sequences.audit()
        return [(each.token_ids, each.logprobs) for each in results], llm.stats()


@pytest.mark.parametrize("params", [SAMPLED, SamplingParams(seed=1, regex="([a-z]{6} sings ){4}")])
def test_streams_cache_hits_and_preemption_change_no_token(headed, params):
    (folder, options), shared = headed, random_tokens(70)
    prompts = [[shared], [shared, [*shared, 5], random_tokens(40, 1), random_tokens(50, 2)]]
    got, stats = answers(folder, prompts, params, speculate="mtp", kv_cache_tokens=230, **options)
    assert got == answers(folder, prompts, params, speculate="off")[0]
    assert stats.draft_tokens > 20 and stats.cache_hits
    assert stats.preemptions or params.regex


def test_a_heads_logits_do_not_depend_on_neighbours_and_it_causes_no_replay(headed):
    model, prompts = ModelConfig().load(headed[0]), [random_tokens(n, n) for n in (150, 7, 40)]
    right = [prompt + alone(model, prompt, SAMPLED).generated_tokens for prompt in prompts]

    def first_rounds(prompts, n_batch):
        scheduler, steps = Scheduler(new_context(model, n_batch=n_batch)), []
        seen = watch_head(scheduler, right, **headed[1])
        before_each_pass(scheduler.context, steps.append)
        requests = [scheduler.submit(prompt, SAMPLED) for prompt in prompts]
        scheduler.run_to_completion()
        assert all(each.prompt_tokens + each.generated_tokens in right for each in requests)
        stats = scheduler.stats()
        needed = sum(map(len, prompts)) + 59 * len(prompts)
        rejected = stats.draft_tokens - stats.accepted_draft_tokens
        assert sum(len(step.tokens) for step in steps) == needed + rejected
        return {tuple(tokens): rows[0].values.tolist() for tokens, _, rows in seen}

    together = first_rounds(prompts, 33)
    for prompt in prompts:
        apart = first_rounds([prompt], 512)
        assert len(shared := apart.keys() & together.keys()) > 3
        assert all(apart[tokens] == together[tokens] for tokens in shared)


def test_a_head_drafts_up_to_the_models_last_position(headed):
    (folder, options), params = headed, SamplingParams(ignore_eos=True, seed=1)
    prompts = [[random_tokens(490)]]
    got, stats = answers(folder, prompts, params, speculate="mtp", **options)
    assert got == answers(folder, prompts, params, speculate="off")[0] and stats.draft_tokens > 15


def test_a_head_drafts_after_images(tmp_path):
    folder, messages = add_qwen_head(tiny_seer(tmp_path, "qwen")), [asking("Hi ", png(), "Why?")]
    with LLM(folder, speculate="mtp") as llm, LLM(folder, speculate="off") as plain:
        assert llm.chat(messages, SAMPLED).logprobs == plain.chat(messages, SAMPLED).logprobs
        assert llm.stats().draft_tokens > 50


def test_auto_keeps_a_head_that_is_right_and_lets_one_idle_that_is_not(predictable, headed):
    prompts = [[random_tokens(9, seed)] for seed in range(6)]
    got, stats = answers(predictable, prompts[:1], SamplingParams(max_tokens=9, temperature=0))
    assert stats.accepted_draft_tokens > 3 and stats.total_steps < 6
    noise = SamplingParams(max_tokens=100, ignore_eos=True, seed=1, temperature=100)
    got, stats = answers(headed[0], prompts, noise, **headed[1])
    assert got == answers(headed[0], prompts, noise, speculate="off")[0]
    assert 0 < stats.draft_tokens < 600 / 3


def test_auto_still_has_ngrams(headed):
    loop = SamplingParams(max_tokens=200, logit_bias={5: 100})
    assert answers(headed[0], [[[1]]], loop, **headed[1])[1].total_steps < 50


def test_when_the_head_is_loaded(predictable, monkeypatch):
    loads, load = [], CpuExecutor.draft_head
    monkeypatch.setattr(CpuExecutor, "draft_head", lambda *a: loads.append(a) or load(*a))
    for speculate in ("off", "ngram"):
        answers(predictable, [[[1]]], GREEDY, speculate=speculate)
    assert not loads
    for speculate in ("auto", "mtp"):  # with the model, so that no stream waits for it later
        LLM(predictable, speculate=speculate).close()
    assert len(loads) == 2


def test_a_draft_model_from_the_hub_may_have_a_shorter_context(tmp_path, own_hub):
    own_hub.publish(
        {path.name: path.read_bytes() for path in tiny_model(tmp_path / "draft").iterdir()}
    )
    target = tiny_model(tmp_path / "target", max_position_embeddings=2048)
    with LLM(target, max_model_len=1024, draft_model="org/repo") as llm:
        assert llm.max_model_len == 1024


def test_a_head_is_found_beside_its_model(tmp_path):
    folder, options = with_head(tmp_path / "model", "gemma4")
    assert answers(folder, [[[1]]], GREEDY, speculate="mtp")[1].draft_tokens > 50
    options["draft_model"].rename(tmp_path / "elsewhere")
    with pytest.raises(errors.InvalidRequest, match="none was found"):
        LLM(folder, speculate="mtp")


def test_a_missing_or_foreign_head_is_refused_with_a_way_out(tmp_path, predictable):
    gemma, options = with_head(tmp_path / "gemma", "gemma4")
    wider = tiny_model(tmp_path / "wider", "gemma4", hidden_size=96)
    for source, head, message in [
        (tiny_folder(kind="hybrid"), None, "--draft-model.*--speculate ngram"),
        (gemma, gemma, "has no draft head.*leave out speculate"),
        (predictable, options["draft_model"], "head of another model"),
        (gemma, assistant(tmp_path / "other", wider), "head of another model"),
        (gemma, predictable, "head of another model"),
    ]:
        with pytest.raises(errors.DunnockError, match=message):
            LLM(source, speculate="mtp", draft_model=head)


def test_a_damaged_head_stops_only_those_who_ask_for_it(tmp_path, caplog):
    path = with_head(tmp_path, "qwen35")[0] / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": np.ones((64, 64), "f4")}, path)
    with pytest.raises(errors.BadModel, match=r"mtp\.fc\.weight"):
        LLM(tmp_path, speculate="mtp")
    LLM(tmp_path).close()
    write_gguf(tmp_path, tmp_path / "m.gguf", "Q8_0")
    assert "head is not used" in caplog.text and "head is left out" in caplog.text
    assert "qwen35.nextn_predict_layers" not in open_checkpoint(tmp_path / "m.gguf").metadata


def test_a_loaded_head_needs_its_file_no_more(tmp_path, caplog):
    with LLM(with_head(tmp_path, "qwen35")[0]) as llm:
        (tmp_path / "model.safetensors").unlink()
        llm.generate([[1]], GREEDY)
        assert llm.stats().draft_tokens and not caplog.records


def test_a_quantized_head_drafts(predictable, tmp_path):
    write_gguf(predictable, path := tmp_path / "m.gguf", "Q8_0")
    got, stats = answers(path, [[[1]]], GREEDY, speculate="mtp", kv_type="q8_0")
    assert got == answers(path, [[[1]]], GREEDY, speculate="off", kv_type="q8_0")[0]
    assert stats.accepted_draft_tokens > 30


def test_the_servers_plan_counts_the_head(headed):
    folder, options = headed
    flags = {name: str(value) for name, value in options.items()}
    entry = ModelEntry("m", str(folder), {"speculate": "mtp", **flags})
    needs, without = measure(entry), measure(ModelEntry("m", str(folder), {"speculate": "ngram"}))
    tensors = load_file(options.get("draft_model", folder) / "model.safetensors")
    own = [x for name, x in tensors.items() if x.ndim > 1 and (options or "mtp." in name)]
    assert needs.fixed > without.fixed + sum(each.nbytes for each in own)
    assert (needs.slot_bytes > without.slot_bytes) == (not options)
    llm = load_as_planned(entry, plan_within(needs, 2 * needs.least)).llm
    asyncio.run(llm.generate([[1]], GREEDY))
    assert llm.stats().draft_tokens
