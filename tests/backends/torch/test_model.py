"""Whole models on the CPU. tests/core runs the contexts of this backend."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dunnock import LLM, ModelConfig, PoolerConfig, SamplingParams, Scheduler, errors
from dunnock.core.sequences import Chunk
from dunnock.export.quantize import write_gguf
from tests import logits, tiny
from tests.contexts import before_each_pass, feed, load, new_context, tiny_folder
from tests.models import test_encoders as encoders
from tests.seeing import asking, png, tiny_seer

pytestmark = pytest.mark.heavy
TEXTS = ["Hello world", "Once upon a time the bird sings every morning"]


def outputs(model, count):
    """Every row, the last two from decode steps if the model has them."""
    sequences, tokens = new_context(model, kv_type="f32").sequences, logits.TOKENS[:count]
    cuts = [0, count - 2, count - 1, count] if model.is_causal else [0, count]
    chunks = [
        Chunk(0, start, tokens[start:stop], range(stop - start), logits=model.generates)
        for start, stop in pairwise(cuts)
    ]
    return np.concatenate([sequences.forward([chunk])[0].values.copy() for chunk in chunks])


@pytest.mark.parametrize("family", tiny._FAMILIES)
def test_every_family_equals_the_reference(family, tmp_path):
    folder = tiny.tiny_model(tmp_path, family)
    ours = ModelConfig(backend="torch", device="cpu", threads=1).load(folder)
    expected = ModelConfig(backend="reference").load(folder)
    np.testing.assert_allclose(outputs(ours, 70), outputs(expected, 70), atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "qwen35", "bert"])
def test_a_quantized_model_on_the_kernels_equals_the_reference(
    family, fused, tmp_path, monkeypatch
):
    monkeypatch.setattr("dunnock.backends.torch.model.choose", lambda config: fused())
    folder = tiny.tiny_model(tmp_path, family)
    ours, expected = (
        ModelConfig(backend=backend, precision="q4_0").load(folder)
        for backend in ("torch", "reference")
    )
    tokens = Chunk(0, 0, [5, 300], [0, 1], logits=ours.generates)
    [got], [wanted] = (
        new_context(model, kv_type="f32").sequences.forward([tokens]) for model in (ours, expected)
    )
    np.testing.assert_allclose(got.values, wanted.values, atol=1e-3)


@pytest.mark.parametrize("family", tiny._FAMILIES)
def test_every_family_as_gguf_equals_the_reference(family, tmp_path):
    write_gguf(tiny.tiny_model(tmp_path, family), path := tmp_path / "model.gguf", "Q4_0")
    ours = ModelConfig(backend="torch", device="cpu", threads=1).load(path)
    expected = ModelConfig(backend="reference").load(path)
    np.testing.assert_allclose(outputs(ours, 70), outputs(expected, 70), atol=1e-3)


@pytest.mark.parametrize("name", [*(f"{f}Model" for f in encoders.FAMILIES), "EmbeddingGemma"])
def test_every_encoder_equals_the_reference(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.backends.torch.model.choose", lambda config: device)
    encoders.make(tmp_path, name)
    texts = [[5, 6, 1, 7], [1, 9]]  # 1 is the padding id
    chunks = [Chunk(i, 0, t, range(len(t)), logits=False) for i, t in enumerate(texts)]
    got, wanted = (
        new_context(ModelConfig(backend=backend).load(tmp_path)).sequences.forward(chunks)
        for backend in ("torch", "reference")
    )
    for ours, expected in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours.values, expected.values, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ({"family": "bert"}, {"embed", "token_embed", "score"}),
        ({"family": "qwen3"}, {"embed", "token_embed", "score", "token_classify"}),
        ({"family": "bert", "architectures": ["BertForSequenceClassification"]}, {"classify"}),
        (
            {
                "family": "bert",
                "architectures": ["BertForSequenceClassification"],
                "id2label": {"0": "relevant"},
            },
            {"classify", "score"},
        ),
    ],
)
def test_every_pooling_task_equals_the_reference(options, tasks, tmp_path):
    folder, texts, found = tiny.tiny_model(tmp_path, **options), TEXTS, []
    columns = [5, 6] if "token_classify" in tasks else None
    settings = {
        "device": "cpu",
        "threads": 1,
        "pooler_config": PoolerConfig(returned_token_ids=columns),
    }
    for backend in ("torch", "reference"):
        with LLM(folder, backend=backend, precision="f32", **settings) as llm:
            rows = [
                row for task in tasks if task != "score" for row in llm.encode(texts, task=task)
            ]
            rows += [llm.score("Hello", texts)] if "score" in tasks else []
        found.append([row.ravel() for row in rows])
    np.testing.assert_allclose(*map(np.concatenate, found), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "top"),
    [
        ({"temperature": 0}, 1),
        ({"top_k": 20}, 20),
        ({"top_k": 0}, 0),
        ({"logprobs": 2}, 0),
        ({"repetition_penalty": 1.5}, 0),
        ({"logit_bias": {77: 4}}, 0),
        ({"min_tokens": 12}, 0),
        ({"regex": "[a-c]{20}"}, 0),
    ],
)
def test_requests_draw_what_they_do_on_the_reference(options, top):
    params, answers, tops = SamplingParams(max_tokens=12, seed=5, n=2, **options), [], set()
    for backend in ("torch", "reference"):
        context = new_context(load(backend), kv_type="f32")
        before_each_pass(context, lambda step: step.logits and tops.add(step.top))
        scheduler = Scheduler(context)
        request = scheduler.submit("Once upon a time", params)
        scheduler.run_to_completion()
        answers.append([each.generated_tokens for each in (request, *request.other_choices)])
        assert request.error is None
    assert answers[0] == answers[1] and tops == {top}


def test_the_cache_is_sized_from_the_devices_memory(monkeypatch):
    model = load("torch")
    monkeypatch.setattr(type(model.device), "available_memory", lambda self: 200 * 256)
    assert model.context().build().n_ctx == 100  # 256 bytes a token
    with pytest.raises(errors.ContextBuilderError, match="memory is available"):
        model.context().with_n_ctx(201).build()


def test_threads_hold_during_a_step_and_no_longer(monkeypatch):
    import torch

    from dunnock.backends.torch.plain import PlainOps

    before, seen, logits_of = torch.get_num_threads(), [], PlainOps.logits
    monkeypatch.setattr(
        PlainOps, "logits", lambda *a: seen.append(torch.get_num_threads()) or logits_of(*a)
    )
    feed(new_context(load("torch", threads=before + 1)), [5])
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "", 0, "meta"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(errors.InvalidRequest, match="finds no device"):
        ModelConfig(backend="torch", device=name).load(tiny_folder())


@pytest.mark.parametrize(
    ("major", "hip", "precision", "dtype", "processors"),
    [
        (9, None, "auto", "bfloat16", 132),
        (8, None, "f32", "float32", 132),
        (7, None, "auto", "float32", 0),
        (9, "6.4", "auto", "bfloat16", 0),
    ],
)
def test_a_card_gets_what_it_can_run(major, hip, precision, dtype, processors, monkeypatch):
    import torch

    from dunnock.backends.torch.device import choose

    pytest.importorskip("triton")
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": 1,
        "get_device_properties": SimpleNamespace(major=major, multi_processor_count=132),
        "mem_get_info": (1000, 8000),
        "memory_reserved": 500,
        "memory_allocated": 200,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *place, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = choose(ModelConfig(precision=precision))
    assert (str(device.place), device.dtype) == ("cuda:1", getattr(torch, dtype))
    assert (device.processors, bool(device.capture)) == (processors, bool(processors))
    assert device.available_memory() == 1300


def test_the_cpu_needs_neither_triton_nor_llvm():
    code = (
        "import dunnock, sys;"
        f"model = dunnock.ModelConfig(backend='torch', device='cpu').load({str(tiny_folder())!r});"
        "model.context().build().inference('Hello', max_tokens=2);"
        "print(*{'triton', 'llvmlite', 'starlette', 'llguidance'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_benchmark_runs_with_no_file_server_or_grammar():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    options = "--device cpu --shape toy --streams 1 3 --prompt 4 --generate 8 --skip-tests"
    code = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['starlette', 'uvicorn', 'llguidance']));"
        f"sys.argv[1:] = {options.split()}; runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    report = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert float(report[3].split()[-1]) < 1e-3  # its KL divergence from transformers
    assert [line.split()[0] for line in report[4:]] == ["streams", "1", "3"]


@pytest.mark.parametrize("kind", ["qwen", "gemma3"])
def test_an_image_on_the_kernels_equals_the_reference(kind, fused, tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.backends.torch.model.choose", lambda config: fused(graphs=True))
    folder, tops = tiny_seer(tmp_path, kind), []
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=5, ignore_eos=True)
    for backend in ("torch", "reference"):
        with LLM(folder, backend=backend, precision="f32", kv_cache_tokens=2048) as llm:
            prompt = llm.model.chat_template.encode([asking(png(24, 16))])
            llm.model.images.rows(prompt.spans[0].crop)  # the interpreter cannot share two threads
            [answer] = llm.generate(prompt, params)
            tops.append([logprob for entry in answer.logprobs for _, logprob in entry.top])
    np.testing.assert_allclose(*tops, atol=1e-3)
