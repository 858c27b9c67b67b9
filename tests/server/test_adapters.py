"""Adapters as the server's models: those that it is given, and those that it finds."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dunnock import LLM, SamplingParams
from dunnock.export.quantize import write_gguf
from dunnock.library.catalog import Catalog
from dunnock.library.entries import ModelEntry
from dunnock.server import running
from dunnock.server.memory_plan import measure
from dunnock.server.on_demand import OnDemandModels
from tests.adapters import tiny_adapter
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.models.test_adapters import as_gguf
from tests.server.serving import CHAT, HELLO, PATIENCE, TEXT, serving, serving_models
from tests.tiny import tiny_model

FLAGS = {"backend": "reference"}
GREEDY = SamplingParams(max_tokens=6, temperature=0)


@pytest.fixture
def root(tmp_path, own_hub):
    base = shutil.copytree(tiny_folder(), tmp_path / "models" / "base")
    for seed, name in enumerate(("pirate", "poet")):
        tiny_adapter(base.with_name(name), base, seed)
    return base.parent


def expected(source, adapter=None):
    with LLM(source, adapters=adapter and {"a": adapter}, **FLAGS) as llm:
        return llm.chat(HELLO, GREEDY, adapter=adapter and "a").text


def ask(served, name):
    body = {"model": name, "messages": HELLO, "max_tokens": 6, "temperature": 0}
    return served.http.post(CHAT, json=body)


def answer(served, name):
    reply = ask(served, name)
    assert reply.status_code == 200 and reply.json()["model"] == name, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def parents(served):
    return {each["id"]: each["parent"] for each in served.http.get("/v1/models").json()["data"]}


@contextmanager
def on_demand(root, pinned=(), tables=(), most_bytes=None):
    models = OnDemandModels(pinned, Catalog(dict(tables), [root], FLAGS), most_bytes, PATIENCE)
    with serving_models(models) as served:
        yield served


def test_each_dialect_takes_an_adapter_as_its_model(root):
    with LLM(root / "poet", **FLAGS) as llm:
        turn, vector = llm.chat(HELLO, GREEDY), llm.embed("Hello")[0].tolist()
    text, few = turn.text, {"model": "poet", "temperature": 0}
    with serving(root / "base", {"adapters": {"poet": root / "poet"}}) as served:
        assert parents(served) == {"tiny": None, "poet": "tiny"}
        assert answer(served, "poet") == text != answer(served, "tiny") == expected(root / "base")
        raw = served.http.post(TEXT, json={"prompt": turn.prompt_token_ids, "max_tokens": 6, **few})
        assert raw.json()["choices"][0]["text"] == text
        response = served.client.responses.create(input=HELLO, max_output_tokens=6, **few)
        assert response.output_text == text
        message = served.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 6, **few})
        assert message.json()["content"][0]["text"] == text
        options = {"temperature": 0, "num_predict": 6}
        assert served.ollama.chat("poet", HELLO, options=options).message.content == text
        assert served.ollama.show("poet").details.parent_model == "tiny"
        assert served.ollama.embed("poet", "Hello").embeddings[0] == pytest.approx(vector, abs=1e-5)
        [embedded] = served.client.embeddings.create(model="poet", input="Hello").data
        assert embedded.embedding == pytest.approx(vector, abs=1e-5)
        assert ask(served, "peot").status_code == 404  # a slip must not get the base's answer


def test_found_adapters_load_on_demand_over_one_base(root, caplog):
    caplog.set_level(logging.INFO, "dunnock.server")
    as_gguf(root / "converted.gguf", root / "poet")
    names = ["pirate", "poet", "converted", "base"]
    texts = [expected(root / name.replace("converted", "poet")) for name in names]
    with on_demand(root) as served, ThreadPoolExecutor(8) as clients:
        assert parents(served) == dict.fromkeys(names, "base") | {"base": None}
        assert not list(served.models)
        assert list(clients.map(lambda name: answer(served, name), names * 2)) == texts * 2
        assert [model.name for model in served.models] == ["base"]
        assert caplog.text.count("loaded base in") == caplog.text.count("loaded poet beside") == 1

        tiny_adapter(root / "poet", root / "base", seed=7, r=5)  # it has been trained again
        assert answer(served, "poet") == expected(root / "poet") != texts[1]
        served.ollama.generate("poet", keep_alive=0)
        assert "poet" not in next(iter(served.models)).found_adapters
        assert answer(served, "base") == texts[-1]
        assert ask(served, None).json()["model"] == "base"


def test_an_adapter_finds_its_base_under_other_names(root, tmp_path, own_hub):
    outside = tiny_model(tmp_path / "outside", seed=3)
    write_gguf(tiny_folder(1), root / "Tiny-1B-Q8_0.gguf", "Q8_0")
    wider = tiny_model(tmp_path / "wider", hidden_size=128)
    bases = {"of-gguf": "org/Tiny-1B", "of-outside": str(outside), "orphan": "org/repo"}
    for name, base in (bases | {"relative": "base"}).items():
        tiny_adapter(root / name, root / "base", base_model_name_or_path=base)
    tiny_adapter(root / "misfit", wider, base_model_name_or_path="base")
    with on_demand(root) as served:
        listed = parents(served)
        assert [listed[name] for name in ("of-gguf", "of-outside", "relative")] == [
            *("Tiny-1B-Q8_0", "outside", "base")
        ]
        assert answer(served, "of-gguf") == expected(root / "Tiny-1B-Q8_0.gguf", root / "of-gguf")
        assert answer(served, "of-outside") == expected(root / "of-outside")
        assert "orphan" not in listed and "is not on this machine" in ask(served, "orphan").text
        refusal = ask(served, "misfit").text
        assert "another base" in refusal and "lora_B" in refusal and str(tmp_path) not in refusal
        assert answer(served, "base") == expected(root / "base")
    assert not own_hub.requests


def test_tables_give_adapters_and_a_pinned_base_is_shared(root):
    other = tiny_adapter(root.with_name("other"), root / "base", seed=5)
    tables = {"second": {"source": str(tiny_folder(1)), "adapters": {"extra": str(other)}}}
    tables["pirate"] = {"system": "Arr"}  # with options of its own, it is a whole model
    with on_demand(root, [ModelEntry("main", str(root / "base"), FLAGS)], tables) as served:
        listed = parents(served)
        assert [listed[name] for name in ("poet", "extra", "pirate")] == ["main", "second", "base"]
        assert answer(served, "poet") == expected(root / "poet")
        assert answer(served, "extra") == expected(tiny_folder(1), other)
        assert [model.name for model in served.models] == ["main", "second"]


def test_found_adapters_stay_within_the_budget(root):
    flags = FLAGS | {"kv_cache_tokens": 512}
    size = measure(ModelEntry("base", str(root / "base"), flags)).least
    each = measure(ModelEntry("poet", str(root / "poet"), flags)).least - size
    tiny_adapter(root / "large", root / "base", r=8)
    models = OnDemandModels([], Catalog({}, [root], flags), size + each * 3 // 2, PATIENCE)
    with serving_models(models) as served:
        for name in ("pirate", "poet", "pirate"):
            assert answer(served, name) == expected(root / name)
            assert [model.size for model in served.ollama.ps().models] == [size + each]
        refusal = ask(served, "large")
        assert refusal.status_code == 503 and "--max-memory-gb" in refusal.text


def test_the_flag_gives_adapters_to_one_model(root, monkeypatch):
    loaded = []
    monkeypatch.setattr(running, "serve", lambda load, *rest: loaded.append(load()))
    flags = "--backend=reference", f"--adapter=poet={root / 'poet'}"
    assert typed("serve", f"m={root / 'base'}", *flags).code == 0
    with serving_models(loaded[0]) as served:
        assert answer(served, "poet") == expected(root / "poet")
    for words, why in (
        ([], "one named model"),
        ([root / "base", tiny_folder()], "one named model"),
        ([f"poet={root / 'base'}"], "that name is taken"),
        ([root / "base", "--adapter=poet=again"], "two adapters have one name"),
    ):
        assert why in typed("serve", *words, *flags).err


def test_a_batch_names_adapters_and_does_not_resume_with_another(root, tmp_path):
    body = {"model": "a", "messages": HELLO, "max_tokens": 6, "temperature": 0}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "1", "url": CHAT, "body": body}))
    words = "batch", root / "base", tmp_path / "in", "-o", tmp_path / "out", "--backend=reference"
    assert typed(*words, f"--adapter=a={root / 'poet'}").code == 0
    [choice] = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected(root / "poet")
    assert typed(*words, f"--adapter=a={root / 'pirate'}").code
