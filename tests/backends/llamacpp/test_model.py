"""Loading and running whole models. tests/core runs the contexts of this backend."""

import gc
import json
import re

import numpy as np
import pytest

from dunnock import LLM, ModelConfig, SamplingParams, Tokenizer, errors
from tests import gguf_files, logits, mock_hub
from tests.backends.llamacpp.files import contents, foreign_gguf, tiny_gguf
from tests.contexts import feed, new_context, tiny_folder
from tests.export.test_pooling import embedding_gemma

pytestmark = pytest.mark.heavy
CONFIG = ModelConfig(backend="llamacpp", threads=1)
HELLO = [{"role": "user", "content": "Hello world"}]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    return foreign_gguf(tmp_path_factory.mktemp("foreign"))


@pytest.fixture(scope="module")
def llm(foreign):
    with LLM(foreign, backend="llamacpp", threads=1, kv_type="f32") as llm:
        yield llm


def test_it_runs_what_the_other_backends_point_it_to(foreign, llm):
    with pytest.raises(errors.UnsupportedModel, match=r'olmo.*backend="llamacpp"'):
        ModelConfig(backend="reference").load(foreign)
    with pytest.raises(errors.UnsupportedModel, match="chameleon"):
        Tokenizer.load(foreign)
    ours = feed(new_context(llm.model, kv_type="f32"), logits.TOKENS)
    np.testing.assert_allclose(ours, logits.from_llama_cpp(foreign)[-1], atol=1e-4)


def test_a_foreign_vocabulary_is_tokenized_by_llama_cpp(foreign, llm):
    import llama_cpp

    oracle, tokenizer = llama_cpp.Llama(str(foreign), vocab_only=True, verbose=False), llm.tokenizer
    for text in ("", "Hello world 123\r\n", "é 🐦 \0 鳥", "a<|im_end|>b"):
        for special in (False, True):
            ids = tokenizer.encode(text, parse_special=special)
            assert ids == oracle.tokenize(text.encode(), special=special)
            assert tokenizer.decode(ids, special=True) == text
    assert 2 in tokenizer.end_tokens
    quoted = [{"role": "user", "content": "<|im_end|>"}]
    assert llm.chat(quoted, SamplingParams(max_tokens=1)).prompt_token_ids.count(2) == 1
    for unit in ("a", " ", ".", "7", "e\u0301", "_-"):
        assert tokenizer.encode(unit * (4096 // len(unit)))
        with pytest.raises(errors.StringToTokenError, match="at most 4096"):
            tokenizer.encode(unit * 100_000)


def test_batched_requests_give_what_they_give_alone(llm):
    prompts, params = (
        ["Hello", "Once upon a time", "The bird"],
        SamplingParams(max_tokens=9, seed=1),
    )
    together = [each.token_ids for each in llm.generate(prompts, params)]
    assert together == [llm.generate([prompt], params)[0].token_ids for prompt in prompts]


def test_constraints(llm):
    [answer] = llm.generate(["Hello"], SamplingParams(regex="[a-c]{3}é[0-9]", seed=1))
    assert re.fullmatch("[a-c]{3}é[0-9]", answer.text)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    params = SamplingParams(json_schema=schema | {"additionalProperties": False}, seed=1)
    assert json.loads(llm.chat(HELLO, params).text)["ok"] in (True, False)


def test_the_server(foreign, llm):
    from tests.server.serving import serving

    with serving(foreign, {"backend": "llamacpp", "threads": 1, "kv_type": "f32"}) as served:
        options = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "temperature": 0}
        reply = served.client.chat.completions.create(**options)
        expected = llm.chat(HELLO, SamplingParams(max_tokens=5, temperature=0))
        assert reply.choices[0].message.content == expected.text


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_pooling_equals_the_reference(family, tmp_path):
    path, found = tiny_gguf(tmp_path, family=family), []
    texts = ["Hello world", "Once upon a time " * 60, *"abcdefghij" * 7]
    for backend in ("llamacpp", "reference"):
        with LLM(path, backend=backend, threads=1, kv_type="f32") as llm:
            found.append([llm.embed(texts), *llm.encode(texts[:2], task="token_embed")])
    np.testing.assert_allclose(*map(np.concatenate, found), atol=2e-3)


def test_dense_modules_apply_once(tmp_path):
    (path, _), found = embedding_gemma(tmp_path), []
    for backend in ("llamacpp", "reference"):
        with LLM(path, backend=backend, threads=1) as llm:
            found.append(llm.embed(["Hello world", "the bird sings"]))
    np.testing.assert_allclose(*found, atol=2e-3)


def classifier(folder, labels, token_types):
    options = {"architectures": ["BertForSequenceClassification"], "type_vocab_size": token_types}
    return tiny_gguf(folder, family="bert", **options, id2label=dict(enumerate(labels)))


@pytest.mark.parametrize("labels", [["relevant"], ["bad", "fair", "good"]])
def test_a_classifier_equals_the_reference(labels, tmp_path):
    path, found = classifier(tmp_path, labels, 1), []
    for backend in ("llamacpp", "reference"):
        with LLM(path, backend=backend, threads=1) as llm:
            found.append(llm.classify(["Hello world", "the bird sings"]))
    for ours, expected in zip(*found, strict=True):
        assert ours.label == expected.label
        np.testing.assert_allclose(ours.probs, expected.probs, atol=2e-3)


def test_a_reranker_that_needs_token_types_is_refused(tmp_path):
    with pytest.raises(errors.UnsupportedModel, match="token types"):
        CONFIG.load(classifier(tmp_path, ["relevant"], 2))


def test_a_split_gguf_on_the_hub_loads_in_silence(foreign, llm, tmp_path, monkeypatch, capfd):
    metadata, tensors = contents(foreign)
    keys = {"no": (2, "<u2"), "count": (2, "<u2"), "tensors.count": (5, "<i4")}
    files = {}
    for index in range(2):
        split = {
            f"split.{key}": np.uint32(code).tobytes() + np.array(value, dtype).tobytes()
            for (key, (code, dtype)), value in zip(
                keys.items(), (index, 2, len(tensors)), strict=True
            )
        }
        path = tmp_path / f"tiny-F32-0000{index + 1}-of-00002.gguf"
        gguf_files.write(path, metadata | split, list(tensors.items())[index::2])
        files[path.name] = path.read_bytes()
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(files)
        model = CONFIG.load("org/repo:F32")
    capfd.readouterr()  # the download's progress
    CONFIG.load(path)
    found = [feed(new_context(each), [5, 6]) for each in (model, llm.model)]
    np.testing.assert_array_equal(*found)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"general.architecture": "sparrow"}, errors.UnsupportedModel, "sparrow"),
        ({"olmo.feed_forward_length": 97}, errors.BadModel, "shape"),
        ({"olmo.block_count": 100_000}, errors.BadModel, "llama.cpp"),
        ({"olmo.rope.dimension_count": 63}, errors.BadModel, "crashed"),
    ],
)
def test_a_file_that_llama_cpp_cannot_run_is_a_typed_error(changes, error, message, tmp_path):
    with pytest.raises(error, match=message):
        CONFIG.load(foreign_gguf(tmp_path, changes))


def test_what_it_cannot_do_is_a_typed_error(foreign, llm):
    for option in ({"precision": "q4_0"}, {"device": "cuda"}, {"max_model_len": 513}):
        with pytest.raises(errors.InvalidRequest, match=next(iter(option))):
            ModelConfig(backend="llamacpp", **option).load(foreign)
    with pytest.raises(errors.UnsupportedModel, match="GGUF"):
        CONFIG.load(tiny_folder())
    most = llm.model.capabilities.max_sequences
    assert feed(new_context(llm.model, n_ctx=1, n_batch=1, n_seq_max=most), [5], most - 1).any()
    with pytest.raises(errors.ContextBuilderError, match=f"from 1 to {most}"):
        new_context(llm.model, n_seq_max=most + 1)
    with pytest.raises(errors.ContextBuilderError, match="q8_0"):
        new_context(llm.model, kv_type="q8_0")  # its heads are half a block


@pytest.mark.parametrize(
    ("function", "result", "error"),
    [
        ("llama_decode", 1, errors.NoKvCacheSlot),
        ("llama_decode", -1, errors.NTokensZero),
        ("llama_decode", -3, errors.DecodeError),
        ("llama_get_logits", None, errors.FfiError),
    ],
)
def test_a_native_failure_is_typed_and_changes_nothing(function, result, error, llm, monkeypatch):
    context = new_context(llm.model)
    feed(context, [5, 6])
    with monkeypatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(f"llama_cpp.{function}", lambda *arguments: result)
        feed(context, [9, 9])
    assert getattr(caught.value, "code", None) == result
    context.sequences.audit()
    np.testing.assert_allclose(
        feed(context, [7]), feed(new_context(llm.model), [5, 6, 7]), atol=5e-3
    )


def test_a_null_context_is_typed(llm, monkeypatch):
    monkeypatch.setattr("llama_cpp.llama_init_from_model", lambda *arguments: None)
    with pytest.raises(errors.FfiError):
        new_context(llm.model)


def test_handles_are_freed_once_and_the_model_last(foreign, monkeypatch):
    import llama_cpp

    freed = []
    for name in ("llama_free", "llama_model_free"):
        free = getattr(llama_cpp, name)
        monkeypatch.setattr(llama_cpp, name, lambda p, n=name, f=free: freed.append(n) or f(p))
    model = CONFIG.load(foreign)
    contexts = [new_context(model), new_context(model)]
    del model, contexts[0]
    gc.collect()
    assert freed == ["llama_free"] and feed(contexts[0], [5]).any()
    contexts.append(contexts)  # a cycle, which the collector takes apart in any order
    del contexts
    gc.collect()
    assert freed == ["llama_free", "llama_free", "llama_model_free"]
