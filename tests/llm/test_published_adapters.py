"""Adapters with the files that trainers save beside them, and the commands that take one."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock import LLM, errors
from dunnock.formats.adapters import read_adapter
from dunnock.jobs.embedding import Embedder
from dunnock.jobs.lines import Row
from dunnock.jobs.stages import EmbedStage
from tests.adapters import logprobs, tiny_adapter
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.models.made import SIZES, made
from tests.models.test_against_peft import randomized
from tests.pooling.folders import embedder
from tests.seeing import asking, change_json, noise
from tests.server.test_adapters import answer, expected, on_demand, parents
from tests.tiny import tiny_model
from tests.vision.oracles import MODELS, Oracle, assert_agrees

HELLO = [{"role": "user", "content": "Hello"}]
BASE_TEMPLATE = "base: {{ messages[0].content }}"
OWN_TEMPLATE = "own: {{ messages[0].content }}"


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "base")


@pytest.fixture
def adapter(tmp_path, base):
    return tiny_adapter(tmp_path / "adapter", base)


def save_tokenizer_settings(base, adapter, **changes):
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings = {
        k: v for k, v in settings.items() if k not in ("chat_template", "added_tokens_decoder")
    }
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings | changes))


def prompt_of(source):
    with LLM(source, backend="reference") as llm:
        return llm.apply_chat_template(HELLO, tokenize=False)


def files_of(folder):
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_an_adapters_template_wins_in_whichever_file_each_keeps_it(base, adapter):
    (base / "chat_template.jinja").write_text(BASE_TEMPLATE)
    save_tokenizer_settings(base, adapter, chat_template=OWN_TEMPLATE)
    assert prompt_of(adapter) == "own: Hello"


def test_an_adapter_without_a_template_keeps_its_bases(base, adapter):
    (base / "chat_template.jinja").unlink(missing_ok=True)
    change_json(base / "tokenizer_config.json", lambda _: {"chat_template": BASE_TEMPLATE})
    save_tokenizer_settings(base, adapter)
    assert prompt_of(adapter) == "base: Hello"


def test_an_adapters_end_token_is_used_or_warned_of(base, adapter, caplog):
    with LLM(base, backend="reference") as llm:
        [end] = llm.tokenizer.encode("z", add_special=False)
    older = {"eos_token": json.loads((base / "tokenizer_config.json").read_text())["eos_token"]}
    (base / "special_tokens_map.json").write_text(json.dumps(older))
    save_tokenizer_settings(base, adapter)
    LLM(base, adapters={"a": adapter}, backend="reference").close()
    assert not caplog.text
    save_tokenizer_settings(base, adapter, eos_token="z")
    with LLM(adapter, backend="reference") as llm:
        assert end in llm.tokenizer.end_tokens
    LLM(base, adapters={"a": adapter}, backend="reference").close()
    assert "its own end token" in caplog.text


def test_a_template_on_the_hub_is_warned_of(base, adapter, own_hub, caplog):
    (adapter / "chat_template.jinja").write_text(OWN_TEMPLATE)
    own_hub.publish(files_of(adapter) | {"tokenizer.json": b"large"})
    LLM(base, adapters={"a": "org/repo"}, backend="reference").close()
    assert "its own chat template" in caplog.text and "tokenizer.json" not in own_hub.downloads


@pytest.mark.parametrize(
    ("own", "prompts", "differs"),
    [
        ({}, {"query": ""}, False),
        ({"pooling": {"pooling_mode_cls_token": True}}, {}, True),
        ({"normalize": False}, {}, True),
        ({}, {"query": "query: "}, True),
    ],
)
def test_another_pooling_is_warned_of(tmp_path, own_hub, caplog, own, prompts, differs):
    base, adapter = embedder(tmp_path / "base"), embedder(tmp_path / "adapter", **own)
    for name in ("model.safetensors", "config.json"):
        (adapter / name).unlink()
    (adapter / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    own_hub.publish(files_of(tiny_adapter(adapter, base)))
    for source in (adapter, "org/repo"):
        caplog.clear()
        LLM(base, adapters={"a": source}, backend="reference").close()
        assert ("its own pooling" if differs else "") in caplog.text
        assert ("its own" in caplog.text) == differs


@pytest.mark.parametrize("ending", ["-bnb-4bit", "-unsloth-bnb-4bit"])
def test_unsloths_adapters_find_a_base_that_runs(tmp_path, base, own_hub, ending):
    config = {"base_model_name_or_path": f"unsloth/base{ending}", "revision": "unsloth"}
    adapter = tiny_adapter(tmp_path / "tuned", base, **config)
    assert read_adapter("tuned", adapter, weights=False).base == "unsloth/base"
    with on_demand(tmp_path) as served:
        assert parents(served)["tuned"] == "base"
        assert answer(served, "tuned") == expected(base, adapter)


def test_a_base_that_cannot_be_read_comes_with_the_way_out(tmp_path, base, own_hub):
    quantized = {"quantization_config": {"quant_method": "bitsandbytes"}}
    change_json(base / "config.json", lambda _: quantized)
    own_hub.publish(files_of(base))
    with pytest.raises(errors.UnsupportedModel, match=r"bitsandbytes.*--adapter NAME="):
        LLM(tiny_adapter(tmp_path / "adapter", base, base_model_name_or_path="org/repo"))


def test_a_model_runs_beside_a_leftover_config_with_a_warning(base, adapter, own_hub, caplog):
    plain = logprobs(base)
    shutil.copy(adapter / "adapter_config.json", base)
    own_hub.publish(files_of(base))
    for source in (base, "org/repo"):
        np.testing.assert_array_equal(logprobs(source), plain)
        assert f"{source} has an adapter_config.json but no" in caplog.text


def test_an_adapter_that_may_be_merged_already_gets_a_warning(base, caplog):
    logprobs(tiny_adapter(base, base))
    assert not caplog.text
    logprobs(tiny_adapter(base, base, base_model_name_or_path="org/repo"))
    assert "If it is merged into them already" in caplog.text


@pytest.mark.parametrize("precision", ["auto", "q4_0"])
def test_one_retrained_row_of_the_embeddings_is_refused(base, adapter, precision):
    name = "model.embed_tokens.weight"
    table = load_file(base / "model.safetensors")[name]
    logprobs(base, tiny_adapter(adapter, base, more={name: table}), precision=precision)
    table[-3] = table[5]
    with pytest.raises(errors.UnsupportedModel, match="replaces the whole tensor"):
        logprobs(base, tiny_adapter(adapter, base, more={name: table}), precision=precision)


def test_an_adapter_that_is_retrained_on_another_base_moves_to_it(tmp_path, own_hub):
    first, second = (tiny_model(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    adapter = tiny_adapter(tmp_path / "tuned", first)
    with on_demand(tmp_path) as served:
        assert answer(served, "tuned") == expected(adapter)
        tiny_adapter(adapter, second, seed=1)
        assert answer(served, "tuned") == expected(adapter) != expected(first, adapter)


def test_embedding_jobs_use_their_adapter(tmp_path):
    base, texts, out = embedder(tmp_path / "base"), tmp_path / "texts.txt", tmp_path / "out.npy"
    sources = {name: tiny_adapter(tmp_path / name, base, seed) for seed, name in enumerate("ab")}
    texts.write_text("Hello\n")
    with LLM(sources["b"]) as llm:
        vectors = llm.embed(["Hello"])
    assert typed("embed", base, texts, "-o", out, "--adapter", sources["b"]).code == 0
    np.testing.assert_array_equal(np.load(out), vectors)
    stage = EmbedStage(base, adapters={"b": sources["b"]})
    np.testing.assert_array_equal(stage({"text": ["Hello"]})["embedding"], vectors)
    jobs = [Embedder(base, adapters=sources, embed_options={"adapter": name}) for name in "ab"]
    np.testing.assert_array_equal(next(jobs[1].embed_rows([Row(1, "Hello")])).vector, vectors[0])
    assert len({job.identity for job in (*jobs, Embedder(base))}) == 3  # so none resumes another
    with pytest.raises(errors.InvalidRequest, match="one --adapter"):
        Embedder(base, adapters=sources)


def test_perplexity_and_bench_take_an_adapter(tmp_path, base, adapter):
    (text := tmp_path / "text.txt").write_text("The bird sings every day. " * 9)

    def measured(model, *flags):
        result = json.loads(
            typed("perplexity", model, text, "--chunk-size=16", "--json", *flags).out
        )
        return result["perplexity"], result["base_perplexity"]

    ours = measured(base, "--adapter", adapter, "--base", base)
    assert ours == measured(adapter, "--base", base) and ours[0] != ours[1]
    work = "--prompt=4", "--generate=2"
    assert typed("bench", base, *work, "--adapter", adapter).code == 0
    assert "is no adapter" in typed("bench", base, *work, "--adapter", base).err


@pytest.mark.heavy
@pytest.mark.parametrize("name", [name for name in MODELS if name != "lfm2"])
def test_pefts_adapter_on_a_model_that_sees(tmp_path, name):
    oracle = Oracle(tmp_path / "base", name)
    targets = r".*(language|text)_model.*\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"
    if "moe" in name:  # PEFT would take the last three for the experts' too
        targets = r".*language_model.*\.self_attn\.[qkvo]_proj"
    tuned = randomized(oracle.model, target_modules=targets)  # this changes the oracle's model
    tuned.peft_config["default"].base_model_name_or_path = str(oracle.folder)
    tuned.save_pretrained(tmp_path / "adapter")
    with LLM(tmp_path / "adapter", precision="f32") as llm:
        assert_agrees(llm, oracle, [asking("Hello ", noise(70, 50), " the bird")])


@pytest.mark.heavy
@pytest.mark.parametrize("head", ["Model", "ForMaskedLM"])
@pytest.mark.parametrize(
    "family", ["Bert", "Roberta", "DistilBert", "MPNet", "ModernBert", "NomicBert"]
)
def test_pefts_adapter_on_an_encoder(tmp_path, family, head):
    import torch

    base, tokens = tmp_path / "base", [5, 6, 7, 8, 9, 20]
    model = made(base, family + head, **SIZES | {"pad_token_id": 1})
    backbone = model.base_model
    randomized(model).save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        states = backbone(input_ids=torch.tensor([tokens])).last_hidden_state[0].numpy()
    with LLM(base, adapters={"a": tmp_path / "adapter"}, precision="f32") as llm:
        [ours] = llm.encode([tokens], task="token_embed", adapter="a", use_activation=False)
    np.testing.assert_allclose(ours, states, atol=3e-4)
