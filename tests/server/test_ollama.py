"""Ollama's dialect, through its own client."""

import json
import re

import numpy as np
import ollama
import pytest

from dunnock import LLM, SamplingParams
from dunnock.library.catalog import Catalog
from dunnock.server.ollama.conversations import as_messages
from dunnock.server.on_demand import OnDemandModels
from tests.library.stores import add_to_ollama, tiny_gguf
from tests.pooling.folders import embedder
from tests.server.serving import HELLO, Steps, serving, serving_models
from tests.talking import HI, MARKERS, hermes, script, talker, tool

FEW = {"num_predict": 6, "seed": 3}
SAME = {"max_tokens": 6, "seed": 3, "temperature": 0.8}  # the last is Ollama's default
FORM = {"content-type": "application/x-www-form-urlencoded"}  # what `curl -d` sends
FILLERS = [*MARKERS, "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with serving(
        talker(tmp_path_factory.mktemp("thinker"), spellings=FILLERS), strict=True
    ) as served:
        yield served


def test_chat_equals_the_librarys_answer_whole_and_streamed(served, llm):
    expected = llm.chat(HELLO, SamplingParams(**SAME, logprobs=2))
    whole = served.ollama.chat("any", HELLO, options=FEW, logprobs=True, top_logprobs=2)
    *parts, last = served.ollama.chat("any", HELLO, options=FEW, stream=True)
    assert whole.message.content == "".join(part.message.content for part in parts) == expected.text
    assert [each.logprob for each in whole.logprobs] == pytest.approx(
        [each.logprob for each in expected.logprobs], abs=1e-3
    )
    assert len(whole.logprobs[0].top_logprobs) == 2 and not any(part.done for part in parts)
    for end in (whole, last):
        assert (end.model, end.done, end.done_reason) == ("any", True, "length")
        assert (end.prompt_eval_count, end.eval_count) == (len(expected.prompt_token_ids), 6)
        laps = end.load_duration, end.prompt_eval_duration, end.eval_duration
        assert min(laps) > 0 and sum(laps) <= end.total_duration


def test_every_sampling_option_is_honoured(served, llm):
    options = {"temperature": 1.4, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "seed": 1}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "stop": ["a"]}
    expected = llm.chat(HELLO, SamplingParams(**options, repetition_penalty=1.3, max_tokens=30))
    inert = {"num_gpu": 0, "num_ctx": 256, "use_mmap": False, "mirostat": 0, "repeat_last_n": -1}
    body = {"messages": HELLO, "stream": False, "keep_alive": "300s"}
    body["options"] = options | inert | {"repeat_penalty": 1.3, "num_predict": 30.0}
    reply = served.http.post("/api/chat", json=body)
    assert reply.json()["message"]["content"] == expected.text
    assert "dunnock-warning" not in reply.headers


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"num_ctx": 9999}}, "num_ctx"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        ({"think": True}, "does not reason"),
        ({"formt": "json"}, "formt"),
    ],
)
def test_what_has_no_effect_is_named(served, fields, word):
    body = {"messages": HELLO, **fields, "options": FEW | fields.get("options", {})}
    assert word in served.http.post("/api/chat", json=body).headers["dunnock-warning"]


def test_generate_with_a_system_message_raw_and_from_its_context(served, llm):
    messages = [{"role": "system", "content": "Rhyme."}, *HELLO]
    expected = llm.chat(messages, SamplingParams(**SAME))
    first = served.ollama.generate("tiny", "Hello world", system="Rhyme.", options=FEW)
    assert (first.response, first.context) == (
        expected.text,
        expected.prompt_token_ids + expected.token_ids,
    )
    *_, second = served.ollama.generate(
        "tiny", "Hello world", context=first.context, options=FEW, stream=True
    )
    assert second.context[:-6] == first.context + llm.model.chat_template.encode(HELLO)
    [raw] = llm.generate("Once upon", SamplingParams(**SAME))
    for way in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        reply = served.ollama.generate("tiny", "Once upon", options=FEW, **way)
        assert (reply.response, reply.context) == (raw.text, None)


def test_a_suffix_fills_in_the_middle(thinker, monkeypatch):
    script(monkeypatch, thinker.llm.tokenizer, lambda prompt: prompt.replace("<", "["))
    reply = thinker.ollama.generate("tiny", "def f(", suffix="):")
    assert reply.response == "[|fim_prefix|>def f([|fim_suffix|>):[|fim_middle|>"


def test_format_holds_the_answer_to_json(served):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    reply = served.ollama.chat("tiny", HELLO, format=schema | {"additionalProperties": False})
    assert type(json.loads(reply.message.content)["on"]) is bool and reply.done_reason == "stop"
    assert served.ollama.generate("tiny", "Hi", format="json", options=FEW).response[0] == "{"


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_whole_tool_calls(thinker, monkeypatch, stream):
    script(
        monkeypatch, thinker.llm.tokenizer, f"<think>Ask.</think>{hermes('Oban')}{hermes('Ayr')}"
    )
    reply = thinker.ollama.chat("tiny", HI, tools=[tool()], think=True, stream=stream)
    parts = list(reply) if stream else [reply]
    calls = [call.function for part in parts for call in part.message.tool_calls or ()]
    assert [(call.name, call.arguments) for call in calls] == [
        ("weather", {"city": c}) for c in ("Oban", "Ayr")
    ]
    assert "".join(part.message.thinking or "" for part in parts) == "Ask."
    assert (parts[-1].done_reason, parts[-1].message.content) == ("stop", "")


def test_think_false_closes_the_reasoning_and_a_last_answer_is_continued(thinker, monkeypatch):
    prompts = []
    script(monkeypatch, thinker.llm.tokenizer, lambda prompt: prompts.append(prompt) or "es.")
    thinker.ollama.chat("tiny", HI, think=False)
    assert (
        thinker.ollama.chat("tiny", [*HI, {"role": "assistant", "content": "Y"}]).message.content
        == "es."
    )
    assert prompts[0].endswith("</think>\n\n") and prompts[1].endswith("assistant\nY")


def test_a_result_with_no_id_answers_the_call_of_its_name_or_else_the_next():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abc"]
    results = [{"role": "tool", "content": "1", **more} for more in ({"tool_name": "c"}, {}, {})]
    turn, *answers = as_messages(
        [{"role": "Assistant", "tool_calls": calls, "images": []}, *results]
    )
    ids = {call["function"]["name"]: call["id"] for call in turn["tool_calls"]}
    assert [(each["name"], each["tool_call_id"]) for each in answers] == [
        (n, ids[n]) for n in "cab"
    ]


def test_the_oldest_turns_are_dropped_in_strides_unless_truncate_is_false(served, monkeypatch):
    prompts, messages = [], [{"role": "system", "content": "Rhyme."}]
    script(monkeypatch, served.llm.tokenizer, lambda prompt: prompts.append(prompt) or "")
    for turn in range(40):
        messages.append({"role": "user", "content": f"({turn}) Hello world Hello world"})
        reply = served.http.post("/api/chat", json={"messages": messages})
        assert reply.status_code == 200 and "Rhyme." in prompts[-1] and f"({turn})" in prompts[-1]
        assert ("left out" in reply.headers.get("dunnock-warning", "")) == (
            "(0)" not in prompts[-1]
        )
        messages.append({"role": "assistant", "content": "Once upon time"})
    assert 1 < len({re.search(r"\(\d+\)", prompt)[0] for prompt in prompts}) < 8
    for body in (
        {"messages": messages[:-1], "truncate": False},
        {"messages": [HELLO[0] | {"content": "x" * 600}]},
    ):
        reply = served.http.post("/api/chat", json=body)
        assert reply.status_code == 400 and "--max-model-len" in reply.json()["error"]


def test_a_long_loop_of_calls_loses_its_first_rounds_and_keeps_its_question(served, monkeypatch):
    prompts, messages = [], list(HI)
    script(monkeypatch, served.llm.tokenizer, lambda prompt: prompts.append(prompt) or "")
    for turn in range(40):
        call = {"function": {"name": "now", "arguments": {}}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": f"({turn})" * 9},
        ]
    none = {
        "type": "function",
        "function": {"name": "now", "parameters": {"type": "", "properties": None}},
    }
    assert served.http.post("/api/chat", json={"messages": messages, "tools": [none]}).is_success
    assert "\nHi" in prompts[0] and "(39)" in prompts[0] and "(0)" not in prompts[0]


def test_local_pages_and_containers_reach_only_what_they_reach_in_ollama(served):
    def allowed(path, origin):
        asked = {"origin": origin, "access-control-request-method": "POST"}
        return served.http.options(path, headers=asked).headers.get("access-control-allow-origin")

    for origin in ("http://localhost:3000", "app://obsidian.md"):
        assert (allowed("/api/chat", origin), allowed("/v1/completions", origin)) == (origin, None)
    assert allowed("/api/chat", "https://other.example") is None
    assert served.http.get("/api/tags", headers={"host": "host.docker.internal:11434"}).is_success


def test_embed_normalizes_and_truncates_by_default(tmp_path):
    folder, texts = embedder(tmp_path), ["Hello world", "bird " * 900]
    with serving(folder) as served, LLM(folder, backend="reference") as llm:
        expected = llm.embed(texts, truncate_prompt_tokens=-1, use_activation=True)
        reply = served.ollama.embed("tiny", texts)
        np.testing.assert_allclose(reply.embeddings, expected, atol=1e-5)
        assert reply.prompt_eval_count > llm.max_model_len
        short = served.ollama.embed("tiny", texts[0], dimensions=8).embeddings
        assert np.shape(short) == (1, 8) and np.linalg.norm(short) == pytest.approx(1)
        old = served.ollama.embeddings("tiny", texts[0]).embedding
        np.testing.assert_allclose(old, llm.embed(texts[0])[0], atol=1e-5)
        assert (
            served.ollama.embed("tiny").embeddings
            == served.ollama.embeddings("tiny").embedding
            == []
        )
        with pytest.raises(ollama.ResponseError, match="text 1"):
            served.ollama.embed("tiny", texts, truncate=False)
        assert served.ollama.show("tiny").capabilities == ["embedding"]


def test_what_apps_read_of_tags_show_ps_and_version(served, thinker):
    [listed], [running] = served.ollama.list().models, served.ollama.ps().models
    assert listed.model == running.model == "tiny:latest" and listed.size > 0 and listed.modified_at
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    assert running.expires_at.tzinfo and running.context_length == 512
    assert re.fullmatch(r"\d+\.\d+\.\d+", served.http.get("/api/version").json()["version"])
    shown = served.http.post("/api/show", json={"name": "tiny:latest"}).json()
    assert re.search(r"^num_ctx +512$", shown["parameters"], re.MULTILINE)
    assert shown["model_info"]["llama.context_length"] == 512 and ".Suffix" not in shown["template"]
    able = thinker.ollama.show("tiny")
    assert (
        able.capabilities == ["completion", "tools", "insert", "thinking"]
        and ".Suffix" in able.template
    )


def test_curls_examples_work_and_stream_by_default(served):
    body = json.dumps(
        {"Model": "tiny", "prompt": "Hi", "options": FEW, "system": "", "format": None}
    )
    reply = served.http.post("/api/generate", content=body, headers=FORM)
    assert reply.headers["content-type"].startswith("application/x-ndjson")
    assert [json.loads(line)["done"] for line in reply.iter_lines()][-2:] == [False, True]
    assert served.http.post("/v1/completions", content=body, headers=FORM).status_code == 400


@pytest.mark.parametrize(
    ("origin", "kind", "status"),
    [
        ("https://other.example", "text/plain", 403),
        ("https://other.example", "application/json", 403),
        ("http://localhost.other.example", "text/plain", 403),
        ("http://localhost:3000", "text/plain", 200),
        ("null", "text/plain", 403),
        ("moz-extension://notes", "text/plain", 403),
        ("moz-extension://notes", "application/json", 200),
        ("https://friend.example", "text/plain", 200),
        ("own", "text/plain", 200),
    ],
)
def test_another_sites_form_is_refused(folder, origin, kind, status):
    with serving(folder, cors_origins=["https://friend.example"]) as served:
        headers = {"origin": served.server.url if origin == "own" else origin, "content-type": kind}
        assert served.http.post("/api/chat", content="{}", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat", {"messages": [HELLO[0] | {"images": ["AA=="]}]}, 400, "only text"),
        ("chat", {"messages": "Hi"}, 400, "list of objects"),
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": HELLO, "options": {"top_p": "high"}}, 400, "options.top_p"),
        ("generate", {"prompt": "Hi", "images": ["AA=="]}, 400, "only text"),
        ("generate", {"prompt": "Hi", "template": "{{ .System }}"}, 400, "set raw"),
        ("generate", {"prompt": "Hi", "context": [999]}, 400, "token id"),
        ("pull", {"model": "org/repo"}, 403, "--allow-pull"),
        ("create", {}, 404, "no route"),
    ],
)
def test_an_error_is_one_text(served, path, body, status, cause):
    reply = served.http.post(f"/api/{path}", json=body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert cause in reply.json()["error"]


def test_a_fault_within_a_stream_raises_in_the_client(folder):
    with serving(folder) as served:
        with Steps(served.llm) as steps:
            steps.fault = RuntimeError("a bad step")
        with pytest.raises(ollama.ResponseError, match="a bad step"):
            list(served.ollama.chat("tiny", HELLO, stream=True))


@pytest.fixture
def pulling(own_hub, store):
    add_to_ollama(store, "own/latest", model=tiny_gguf())
    models = OnDemandModels([], Catalog(flags={"backend": "reference"}), None, 60)
    with serving_models(models, allow_pull=True) as served:
        yield served


def test_pull_run_update_and_delete(pulling, own_hub):
    client, name, answers = pulling.ollama, "hf.co/org/repo:Q8_0", []
    for seed in range(2):
        own_hub.publish({"tiny-Q8_0.gguf": (data := tiny_gguf("Q8_0", seed=seed))})
        first, *progress, last = client.pull(name, stream=True)
        assert (first.status, last.status) == ("pulling manifest", "success")
        assert progress[-1].completed == progress[-1].total == len(data)
        answers.append(client.chat(name, HELLO, options=FEW).message.content)
    assert answers[0] != answers[1] and client.pull(name).status == "success"
    assert [model.model for model in client.list().models] == [name, "own:latest"]
    assert client.delete(name).status == "success"
    assert (client.ps().models, len(client.list().models)) == ([], 1)


def test_only_the_hubs_cache_is_pulled_into_or_deleted_from(pulling, own_hub, store, folder):
    assert pulling.ollama.pull("own").status == "success"
    for name in ("llama3.2", str(folder), f"{own_hub.url}/org/repo"):
        with pytest.raises(ollama.ResponseError, match="only from Hugging Face"):
            pulling.ollama.pull(name)
    assert own_hub.requests == 0
    for call, name, status in (
        ("pull", "org/other", 404),
        ("delete", "own", 400),
        ("delete", "x", 404),
    ):
        with pytest.raises(ollama.ResponseError) as caught:
            getattr(pulling.ollama, call)(name)
        assert caught.value.status_code == status
    assert len(pulling.ollama.list().models) == 1
