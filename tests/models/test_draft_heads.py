"""The heads' logits, as the engine computes them, against transformers and across formats."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import LLM, ModelConfig, SamplingParams, Scheduler
from dunnock.errors import InvalidRequest
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.draft_heads import qwen35
from tests.contexts import new_context, random_tokens
from tests.draft_heads import KINDS, assistant, watch_head, with_head
from tests.logits import from_dunnock, from_llama_cpp
from tests.models.test_converted import CONVERT

PARAMS = SamplingParams(max_tokens=24, ignore_eos=True, seed=1, temperature=1.5)
# The second takes the head two steps to read, and its answer crosses a span of attention.
PROMPTS = [random_tokens(9), random_tokens(245, 1)]


def rounds(source, draft_model=None, backend="cpu", prompts=PROMPTS, kv_type="auto"):
    """By a job's tokens at a step: the head's guess, and its rows of logits."""
    options = {} if backend != "torch" else {"device": "cpu"}
    model = ModelConfig(backend=backend, precision="f32", **options).load(source)
    plain, scheduler = (Scheduler(new_context(model, 512, 100, kv_type=kv_type)) for _ in range(2))
    requests = [plain.submit(prompt, PARAMS) for prompt in prompts]
    plain.run_to_completion()
    answers = [each.prompt_tokens + each.generated_tokens for each in requests]
    seen = watch_head(scheduler, answers, draft_model)
    for prompt in prompts:
        scheduler.submit(prompt, PARAMS)
    scheduler.run_to_completion()
    assert 0 < scheduler.stats().accepted_draft_tokens < scheduler.stats().draft_tokens
    return {tuple(tokens): (guess, rows) for tokens, guess, rows in seen}


def whole(rows, vocabulary=320):
    """A row of logits, with NaN for those that its shortlist lacks."""
    logits = np.full(vocabulary, np.nan, np.float32)
    logits[slice(rows.values.shape[1]) if rows.ids is None else rows.ids[0]] = rows.values[0]
    return logits


def assert_close(actual, expected):
    both = ~np.isnan(actual + expected)
    assert both.any()
    np.testing.assert_allclose(actual[both], expected[both], atol=2e-4)


def assert_same_rounds(actual, expected):
    """Which steps have drafts depends on the clock, so not all of them are in both."""
    shared = actual.keys() & expected.keys()
    assert len(shared) > 4
    for tokens in shared:
        for ours, theirs in zip(actual[tokens][1], expected[tokens][1], strict=False):
            assert_close(whole(ours), whole(theirs))


def qwen_oracle(folder):
    """transformers leaves the head out, so this joins its layers as vLLM and llama.cpp do."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    body, stored = model.model, load_file(folder / "model.safetensors")
    head = torch.nn.ModuleDict(
        {
            "layers": torch.nn.ModuleList([type(body.layers[3])(model.config, 3)]),
            "fc": torch.nn.Linear(128, 64, bias=False),
            **{
                name: type(body.norm)(64, model.config.rms_norm_eps)
                for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
            },
        }
    )
    head.load_state_dict({k[4:]: torch.tensor(v) for k, v in stored.items() if k[:4] == "mtp."})

    def logits(tokens, guess):
        hidden, ids = body(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens[1:])
        for token in guess:
            embedded = head.pre_fc_norm_embedding(body.embed_tokens(torch.tensor([ids])))
            x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(hidden)], -1))
            angles = body.rotary_emb(x, torch.arange(1, len(ids) + 1).expand(3, 1, -1))
            mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
            own = head.norm(head.layers[0](x, position_embeddings=angles, attention_mask=mask))
            yield model.lm_head(own[0, -1]).detach().numpy()
            hidden, ids = torch.cat([hidden, own[:, -1:]], 1), [*ids, token]

    return logits


def gemma_oracle(folder, draft_model):
    """The loop of transformers' assisted generation, after a step that decoded one token."""
    import torch
    from transformers import AutoModelForCausalLM

    model, head = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)
        for each in (folder, draft_model)
    )

    def logits(tokens, guess):
        cache = model.model(torch.tensor([tokens[:-2]]), use_cache=True).past_key_values
        last = torch.tensor([tokens[-2:-1]])
        step = model.model(last, past_key_values=cache, return_shared_kv_states=True)
        hidden = step.last_hidden_state
        for token in [tokens[-1], *guess[:-1]]:
            embedded = model.get_input_embeddings()(torch.tensor([[token]]))
            result = head(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=step.shared_kv_states,
            )
            hidden = result.last_hidden_state
            yield result.logits[0, 0].detach().numpy()

    return logits


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
def test_against_transformers(tmp_path, kind):
    folder, options = with_head(tmp_path / "model", kind)
    oracle = gemma_oracle(folder, **options) if options else qwen_oracle(folder)
    for backend in ("reference", "cpu", "torch"):
        for tokens, (guess, rows) in rounds(folder, backend=backend, **options).items():
            for token, ours, theirs in zip(guess, rows, oracle(tokens, guess), strict=True):
                assert_close(whole(ours), theirs)
                assert token == theirs.argmax()


@pytest.mark.heavy
def test_an_assistant_with_clusters_has_transformers_logits_for_their_tokens(tmp_path):
    folder, _ = with_head(tmp_path / "model", "gemma4")
    oracle = gemma_oracle(folder, head := assistant(tmp_path / "head", folder, clusters=True))
    for tokens, (guess, rows) in rounds(folder, head, "reference", PROMPTS[:1]).items():
        for ours, theirs in zip(rows, oracle(tokens, guess), strict=True):
            assert_close(whole(ours), np.where(theirs > theirs.min(), theirs, np.nan))


@pytest.mark.parametrize("kind", ["qwen35", "gemma4"])
def test_the_backends_agree(tmp_path, kind):
    folder, options = with_head(tmp_path / "model", kind)
    assert_same_rounds(rounds(folder, **options), rounds(folder, backend="reference", **options))


@pytest.mark.parametrize("kind", ["qwen35", "qwen35moe"])
def test_quantize_keeps_the_head(tmp_path, kind):
    folder, _ = with_head(tmp_path / "model", kind)
    write_gguf(folder, first := tmp_path / "first.gguf", "F32")
    write_gguf(first, second := tmp_path / "second.gguf", "F32")
    assert_same_rounds(rounds(second), rounds(folder))


@pytest.mark.heavy
def test_llama_cpp_loads_a_quantized_model_with_its_head(tmp_path):
    folder, _ = with_head(tmp_path / "model", "qwen35")
    write_gguf(folder, path := tmp_path / "m.gguf", "F32")
    np.testing.assert_allclose(from_llama_cpp(path), from_dunnock(folder), atol=2e-3)
    with pytest.raises(InvalidRequest, match=r"cannot run a draft head.*--speculate ngram"):
        LLM(path, backend="llamacpp", speculate="mtp")


def test_experts_may_be_stored_one_by_one(tmp_path):
    expected = rounds(with_head(tmp_path, "qwen35moe")[0])
    tensors, stem = load_file(tmp_path / "model.safetensors"), "mtp.layers.0.mlp.experts"
    gates, ups = np.split(tensors.pop(f"{stem}.gate_up_proj"), 2, axis=1)
    for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{stem}.down_proj")}.items():
        tensors |= {f"{stem}.{i}.{part}_proj.weight": x.copy() for i, x in enumerate(stack)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_rounds(rounds(tmp_path), expected)


@pytest.mark.parametrize("kind", ["qwen35", "gemma4"])
def test_a_quantized_cache_only_rounds_the_logits(tmp_path, kind):
    folder, options = with_head(tmp_path / "model", kind)
    exact, rounded = (rounds(folder, kv_type=each, **options) for each in ("f32", "q8_0"))
    shared = exact.keys() & rounded.keys()
    errors = [whole(exact[each][1][0]) - whole(rounded[each][1][0]) for each in shared]
    assert 0 < np.nanmax(np.abs(errors)) < 0.2


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.heavy)])
def test_only_text_of_rare_tokens_gets_all_logits(tmp_path, monkeypatch, backend):
    folder, _ = with_head(tmp_path / "model", "qwen35")
    prompts = [[3 + token % 100 for token in random_tokens(80)]]
    expected = rounds(folder, backend="reference", prompts=prompts)
    monkeypatch.setattr(qwen35, "COMMON_TOKENS", 128)
    actual = rounds(folder, backend="reference", prompts=prompts)
    assert_same_rounds(rounds(folder, backend=backend, prompts=prompts), actual)
    widths = [rows[0].values.shape[1] for _, rows in actual.values()]
    assert widths == sorted(widths) and set(widths) == {128, 320}
    for tokens in actual.keys() & expected.keys():
        assert_close(whole(actual[tokens][1][0]), whole(expected[tokens][1][0]))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
def test_files_from_llama_cpps_converter(tmp_path, kind):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source, which has its converter")
    folder, options = with_head(tmp_path / "model", kind)
    expected = rounds(folder, **options)

    def convert(folder, name, *flags):
        command = [sys.executable, "-B", "-c", CONVERT, source, str(folder), *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr[-3000:]
        return (folder / "theirs.gguf").rename(tmp_path / name)

    if options:
        convert(options["draft_model"], "mtp-model.gguf")
        assert_same_rounds(rounds(convert(folder, "model.gguf")), expected)
        return
    assert_same_rounds(rounds(theirs := convert(folder, "whole.gguf")), expected)
    write_gguf(folder, ours := tmp_path / "ours.gguf", "F32")
    written = [open_checkpoint(path) for path in (ours, theirs)]
    names = [{name for name in each.tensors if "blk.4." in name} for each in written]
    assert names[0] == names[1]
    for key in ("block_count", "nextn_predict_layers", "attention.recurrent_layers"):
        np.testing.assert_array_equal(*(each.metadata[f"{kind}.{key}"] for each in written))
    convert(folder, "mtp-model.gguf", "--mtp")
    assert_same_rounds(rounds(convert(folder, "model.gguf", "--no-mtp")), expected)
