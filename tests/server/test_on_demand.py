"""Models that are loaded when they are asked for, within one budget."""

import asyncio
import gc
import logging
import shutil
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dunnock import LLM, SamplingParams
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.errors import InvalidRequest, ModelLoaderError
from dunnock.formats.files import File
from dunnock.library.catalog import Catalog
from dunnock.library.entries import ModelEntry
from dunnock.server.durations import seconds_of
from dunnock.server.memory_plan import Needs, load_as_planned, measure, plan_within
from dunnock.server.on_demand import OnDemandModels
from tests.cli.commands import typed
from tests.contexts import random_tokens, tiny_folder
from tests.library.stores import add_to_ollama, tiny_gguf
from tests.pooling.folders import embedder
from tests.server.serving import CHAT, HELLO, PATIENCE, TEXT, Steps, error_of, serving_models, until
from tests.tiny import tiny_model

FLAGS = {"backend": "reference"}
FEW = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}


@pytest.fixture
def root(tmp_path, own_hub):
    for seed, name in enumerate("abc"):
        shutil.copytree(tiny_folder(seed), tmp_path / "models" / name)
    return tmp_path / "models"


@pytest.fixture
def on_demand(root, caplog):
    caplog.set_level(logging.INFO, "dunnock.server")

    @contextmanager
    def start(room=None, keep_alive=PATIENCE, pinned=(), tables=(), flags=FLAGS, **settings):
        """`room` is the budget, in models."""
        budget = room and int(room * measure(ModelEntry("a", str(root / "a"), flags)).least)
        entries = [ModelEntry(name, str(root / name), flags) for name in pinned]
        models = OnDemandModels(entries, Catalog(dict(tables), [root], flags), budget, keep_alive)
        with serving_models(models, **settings) as served, ThreadPoolExecutor(8) as clients:
            served.ask = lambda name, **more: served.http.post(
                TEXT, json={"model": name, **FEW, **more}
            )
            served.later = lambda name: clients.submit(served.ask, name)
            served.loaded = lambda: sorted(
                m.model.removesuffix(":latest") for m in served.ollama.ps().models
            )
            yield served

    return start


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def llm_of(served, name):
    return next(model.llm for model in served.models if model.name == name)


def waiting_for(served, name):
    resident = served.models._residents._residents.get(name)
    return resident.users if resident else 0


@contextmanager
def slow_disk(monkeypatch, path):
    """Reading the weights in `path` waits until the block ends. Gives an event for its start."""
    begun, go, read = threading.Event(), threading.Event(), File.read

    def held(file, offset, size):
        if path in file.path.parents and size > 16_000:
            begun.set()
            assert go.wait(PATIENCE)
        return read(file, offset, size)

    monkeypatch.setattr(File, "read", held)
    try:
        yield begun
    finally:
        go.set()


def test_all_are_offered_and_none_is_loaded_until_it_is_asked(on_demand, root, store):
    add_to_ollama(store, "tiny/latest", model=tiny_gguf(), system="Rhyme.")
    (root / "broken.gguf").write_bytes(b"GGUF")
    with on_demand() as served:
        models = served.client.models.list().data
        assert [model.id for model in models] == ["a", "b", "c", "tiny:latest"]
        assert (models[0].max_model_len, models[0].tasks[0]) == (512, "generate")
        assert served.http.post("/api/show", json={"model": "tiny"}).json()["system"] == "Rhyme."
        assert served.loaded() == []
        with LLM(root / "b", **FLAGS) as llm:
            [expected] = llm.generate("Hello", SamplingParams(max_tokens=4, temperature=0))
        assert text_of(served.ask("B:latest")) == expected.text and served.loaded() == ["b"]
        assert served.metric("dunnock_generated_tokens_total", model="b") == 4
        assert "broken cannot run" in error_of(served.ask("broken"), 400)["message"]
        shutil.copytree(root / "a", root / "new")
        assert text_of(served.ask("new")) == text_of(served.ask("a"))
        table = typed("ps", "--port", served.port).out.splitlines()
        assert [row.split()[0] for row in table] == ["NAME", "b", "new", "a"]
    assert "no server answers" in typed("ps", "--port", served.port).err


def test_a_request_names_only_a_listed_model(on_demand, root, own_hub, tmp_path):
    own_hub.publish({"a-Q8_0.gguf": tiny_gguf()})
    outside = shutil.copytree(root / "a", tmp_path / "outside")
    with on_demand() as served:
        for name in (
            str(outside),
            str(root / "a"),
            "../outside",
            "org/repo",
            f"{own_hub.url}/org/repo",
        ):
            assert "there are a, b, c" in error_of(served.ask(name), 404)["message"]
        assert "name a model" in error_of(served.ask(None), 400)["message"]
        assert (served.loaded(), own_hub.requests) == ([], 0)


def test_a_route_with_one_fitting_model_needs_no_name(on_demand, root):
    embedder(root / "vectors")
    with on_demand() as served:
        assert served.http.post("/v1/embeddings", json={"input": "Hi"}).json()["model"] == "vectors"
        reply = served.http.post("/classify", json={"model": "a", "input": "Hi"})
        assert "lacks the task" in error_of(reply, 400)["message"] and served.loaded() == [
            "vectors"
        ]


def test_a_table_gives_a_name_and_defaults_on_every_dialect(on_demand):
    table = {"source": "b", "system": "Rhyme.", "max_tokens": 3, "temperature": 0}
    with on_demand(tables={"poet": table}) as served:
        messages = [{"role": "system", "content": "Rhyme."}, *HELLO]
        body = {"model": "b", "messages": messages, "max_tokens": 3, "temperature": 0}
        expected = served.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]
        assert [
            served.client.chat.completions.create(model="poet", messages=HELLO)
            .choices[0]
            .message.content,
            served.ollama.chat("poet", HELLO).message.content,
            served.anthropic.messages.create(model="poet", messages=HELLO, max_tokens=3)
            .content[0]
            .text,
        ] == [expected] * 3


def test_first_requests_load_it_once_while_others_are_answered(
    on_demand, root, monkeypatch, caplog
):
    with on_demand() as served:
        text_of(served.ask("a"))
        with slow_disk(monkeypatch, root / "b") as begun:
            first = [served.later("b") for _ in range(4)]
            until(lambda: begun.is_set() and waiting_for(served, "b") == 4)
            text_of(served.ask("a"))
            assert served.loaded() == ["a"] and not any(each.done() for each in first)
        assert len({text_of(each.result()) for each in first}) == 1
    assert caplog.text.count("loaded b in") == 1


def test_a_load_outlasts_the_client_that_began_it(on_demand, root, monkeypatch, caplog):
    with on_demand() as served:
        with slow_disk(monkeypatch, root / "b") as begun:
            with served.send(TEXT, {"model": "b", **FEW}):
                assert begun.wait(PATIENCE)
            until(lambda: not waiting_for(served, "b"))
        text_of(served.ask("b"))
    assert caplog.text.count("loaded b in") == 1


def test_an_idle_model_goes_after_its_time_and_all_of_it_is_freed(on_demand):
    with on_demand(keep_alive=0.05, flags={}) as served:
        served.ollama.chat("a", HELLO, format="json", options={"num_predict": 2}, keep_alive=-1)
        served.ollama.generate("b", "Hi", options={"num_predict": 2})
        until(lambda: served.loaded() == ["a"])
        assert served.ollama.ps().models[0].expires_at.year > 2100
        model = llm_of(served, "a").model
        parts = [weakref.ref(part) for part in (model, model.tokenizer, model.program.weights)]
        del model
        gc.disable()
        try:
            assert served.ollama.generate("a", keep_alive=0).done_reason == "unload"
            assert [part() for part in parts] == [None] * 3 and served.loaded() == []
        finally:
            gc.enable()
        assert served.ollama.chat("c", keep_alive="1h").done_reason == "load"
        assert served.loaded() == ["c"]


def test_the_least_recently_used_makes_room(on_demand):
    with on_demand(room=2.9) as served:
        for name, loaded in zip("abac", ("a", "ab", "ab", "ac"), strict=True):
            text_of(served.ask(name))
            assert served.loaded() == list(loaded)
            assert (
                sum(m.size for m in served.ollama.ps().models)
                <= served.models._residents._most_bytes
            )


def test_a_model_in_use_is_never_unloaded_and_the_next_does_not_starve(on_demand, caplog):
    with on_demand(room=1.5) as served:
        expected = text_of(served.ask("a"))
        with Steps(llm_of(served, "a")) as steps:
            running = served.later("a")
            until(lambda: steps.begun)
            served.ollama.generate("a", keep_alive=0)
            other = served.later("b")
            until(lambda: served.models._residents._wanted)
            late = served.later("a")
            until(lambda: len(served.server.server_state.tasks) >= 3)
            assert served.loaded() == ["a"] and not other.done()
        assert text_of(running.result()) == text_of(late.result()) == expected
        text_of(other.result())
    events = [line.split(" in ")[0] for line in caplog.messages if "loaded" in line]
    assert events == ["loaded a", "unloaded a", "loaded b", "unloaded b", "loaded a"]


def test_a_waiting_load_that_nobody_wants_any_more_unloads_nothing(on_demand, caplog):
    with on_demand(room=1.5) as served:
        text_of(served.ask("a"))
        with Steps(llm_of(served, "a")) as steps:
            running = served.later("a")
            until(lambda: steps.begun)
            with served.send(TEXT, {"model": "b", **FEW}):
                until(lambda: served.models._residents._wanted)
            until(lambda: not served.models._residents._wanted)
        text_of(running.result())
        text_of(served.ask("a"))
    assert "unloaded" not in caplog.text


def test_a_small_model_passes_a_load_that_waits_for_a_busy_one(on_demand, root):
    tiny_model(root / "small", hidden_size=16, num_attention_heads=2)
    with on_demand(room=1.8) as served:
        text_of(served.ask("a"))
        with Steps(llm_of(served, "a")) as steps:
            running = served.later("a")
            until(lambda: steps.begun)
            other = served.later("b")
            until(lambda: served.models._residents._wanted)
            text_of(served.ask("small"))
            assert not other.done()
        text_of(running.result()), text_of(other.result())


def test_a_failed_load_frees_its_weights_at_once(on_demand, root, monkeypatch):
    def linger(future, error, report=Future.set_exception):
        report(future, error)
        time.sleep(0.3)  # as a thread does that loses its core, with the error in hand

    monkeypatch.setattr(Future, "set_exception", linger)
    path = root / "b" / "tokenizer.json"
    path.write_text(path.read_text().replace('"merges": [', '"merges": [["no", "such"], '))
    gc.collect()
    gc.disable()
    try:
        with on_demand() as served:
            before = sum(type(each) is ReferenceProgram for each in gc.get_objects())
            error_of(served.ask("b"), 500)
            assert sum(type(each) is ReferenceProgram for each in gc.get_objects()) <= before
    finally:
        gc.enable()


def test_named_models_share_a_tight_budget_and_show_tells_the_length_to_come(on_demand):
    with on_demand(room=2.03, pinned="ab") as served:
        first, second = (model.context_length for model in served.ollama.ps().models)
        assert 256 < first < 512 and abs(first - second) < 32
    with on_demand(room=1.01) as served:
        told = served.ollama.show("a").modelinfo["llama.context_length"]
        text_of(served.ask("a"))
        assert told == served.ollama.ps().models[0].context_length < 512


def test_a_hybrid_keeps_its_prefix_cache_on_a_tight_budget():
    entry = ModelEntry("hybrid", str(tiny_folder(kind="hybrid")), FLAGS)
    needs = measure(entry)
    model = load_as_planned(entry, plan_within(needs, needs.least + 3 * needs.snapshot_bytes))
    one = SamplingParams(max_tokens=1)
    answers = [asyncio.run(model.llm.generate([random_tokens(100)], one)) for _ in range(2)]
    assert [answer.cached_tokens for [answer] in answers] == [0, 96]


@pytest.mark.heavy
def test_llama_cpps_cache_counts_before_it_is_made(tmp_path):
    (path := tmp_path / "tiny.gguf").write_bytes(tiny_gguf())
    entry = ModelEntry("tiny", str(path), {"backend": "llamacpp"})
    needs = measure(entry)
    llm = load_as_planned(entry, plan_within(needs, needs.least + 44 * needs.token_bytes)).llm
    assert llm.max_model_len == 300
    assert needs.token_bytes == pytest.approx(llm.model.kv_bytes_per_token("f16"), rel=0.1)


def test_many_clients_on_a_small_budget_all_get_their_own_models_answer(on_demand):
    with on_demand(room=1.5, keep_alive=0.002) as served:
        expected = {name: text_of(served.ask(name)) for name in "abc"}
        names = ["abc"[token % 3] for token in random_tokens(40)]
        replies = [served.later(name) for name in names]
        assert [text_of(reply.result()) for reply in replies] == [expected[name] for name in names]


def test_a_failed_load_fails_only_its_requests_and_is_tried_again(on_demand, root):
    tiny_model(root / "large", hidden_size=256)
    spec = (path := root / "b" / "tokenizer.json").read_text()
    path.write_text(spec.replace('"merges": [', '"merges": [["no", "such"], '))
    with on_demand(room=2.9) as served:
        text_of(served.ask("a"))
        errors = [error_of(served.ask(name), 500) for name in ("b", "large")]
        assert "tokenizer" in errors[0]["message"] and "--max-memory-gb" in errors[1]["message"]
        assert not any(str(root) in error["message"] for error in errors)
        assert served.loaded() == ["a"] and served.http.get("/health").status_code == 200
        path.write_text(spec)
        text_of(served.ask("b"))


@pytest.mark.parametrize("pinned", [(), ("a",)])
def test_an_engine_that_dies_is_loaded_afresh(on_demand, pinned):
    with on_demand(pinned=pinned) as served:
        expected = text_of(served.ask("a"))
        with Steps(llm_of(served, "a")) as steps:
            steps.fault = BaseException("a fault outside any request")
        assert error_of(served.ask("a"), 503)["code"] == "engine_stopped"
        assert text_of(served.ask("a")) == expected
        assert served.http.get("/health").status_code == 200


def test_a_named_model_stays_and_counts_against_the_budget(on_demand):
    with on_demand(room=3.5, pinned=["a"]) as served:
        assert served.loaded() == ["a"] and served.ask(None).json()["model"] == "a"
        for name in "bc":
            text_of(served.ask(name))
            assert served.loaded() == ["a", name]
        reply = served.http.post("/api/generate", json={"model": "a", "keep_alive": 0})
        assert "stays loaded" in reply.headers["dunnock-warning"] and "a" in served.loaded()
    with (
        pytest.raises(ModelLoaderError, match="--max-memory-gb leaves"),
        on_demand(1.5, pinned="ab"),
    ):
        pass


def test_a_prefix_is_found_again_after_an_unload(on_demand, tmp_path):
    with on_demand(keep_alive=0, flags=FLAGS | {"prefix_cache_dir": tmp_path / "cache"}) as served:
        usages = [served.ask(name, prompt=random_tokens(100)).json()["usage"] for name in "aba"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 96]


def test_stopping_ends_a_request_that_waits_for_a_load(on_demand, root, monkeypatch):
    with on_demand() as served, slow_disk(monkeypatch, root / "b") as begun:
        waiting = served.later("b")
        assert begun.wait(PATIENCE)
        served.server.stop()
        assert error_of(waiting.result(), 503)["code"] == "engine_stopped"


@pytest.mark.parametrize("slot_bytes", [0, 10**8])
@pytest.mark.parametrize("budget", [3.2e9, 4e9, 8e9, 64e9])
def test_a_plan_keeps_within_its_budget_and_leaves_room_for_an_embedder(slot_bytes, budget):
    tokens = {"least_tokens": 256, "usual_tokens": 32768, "most_tokens": 131072}
    needs = Needs(fixed=3 * 10**9, token_bytes=10**5, slot_bytes=slot_bytes, slots=16, **tokens)
    plan = plan_within(needs, int(budget)).grown(int(budget))
    assert needs.least <= plan.size <= budget - 1e8 * (budget > 3.2e9)
    assert plan.tokens >= {3.2e9: 256, 4e9: 4096, 8e9: 24000, 64e9: 131072}[budget]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("5m", 300), ("1h30m", 5400), ("300s", 300), ("1.5", 1.5), (0, 0), ("0", 0), ("250ms", 0.25)]
    + [(value, float("inf")) for value in (-1, "-1", "-1s", "-1m", 10**400, "99999999h")],
)
def test_a_time_is_read_as_ollama_reads_it(given, seconds):
    assert seconds_of("keep_alive", given) == seconds


@pytest.mark.parametrize("given", ["soon", "5 days", "m", "nan", "5m-", True, [5]])
def test_anything_else_is_no_time(given):
    with pytest.raises(InvalidRequest, match="such as 10m"):
        seconds_of("keep_alive", given)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("x --allow-pull", "need --on-demand"),
        ("--keep-alive soon", "--keep-alive must be"),
        ("--max-memory-gb 0", "above 0"),
        ("--precision q3", "precision must be"),
        ("--ray auto", "name the models"),
    ],
)
def test_a_bad_flag_is_refused_at_the_start(flags, cause):
    assert cause in typed("serve", "--port=0", *flags.split()).err
