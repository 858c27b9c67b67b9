"""Honour, warn or refuse: other engines' fields, and those that nothing here can honour."""

import json

import pytest

from dunnock import Tokenizer
from tests.server.serving import CHAT, HELLO, TEXT, error_of, serving
from tests.server.test_refusals import GOOD
from tests.talking import script, talker, tool

HEADER = "dunnock-warning"
RESPONSES = "/v1/responses"
UNIQUE = {"type": "array", "uniqueItems": True}
BODIES = GOOD | {"/v1/embeddings": {"input": "a"}, "/rerank": {"query": "a", "documents": ["b"]}}
WARNED = [
    *[(path, {"temprature": 1}, "temprature") for path in GOOD],
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"stream": True, "stream_options": {"often": True}}, "often"),
    (CHAT, {"reasoning_effort": "low"}, "does not reason"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"mirostat": 2}, "mirostat"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "web_search"),
    (CHAT, {"json_schema": UNIQUE}, "uniqueItems"),
    (CHAT, {"tools": [tool(parameters={"properties": {"a": UNIQUE}}, strict=True)]}, "uniqueItems"),
    (CHAT, {"user": "x" * 70_000, "a\r\nX-Evil: é": 1}, r"a\r\nX-Evil: \xe9"),
    (TEXT, {"best_of": 3}, "best_of"),
    (TEXT, {"structured_outputs": {"regex": "a", "structural_tag": "b"}}, "structural_tag"),
    (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": False}]}, "web_search"),
    (
        RESPONSES,
        {"input": [*HELLO, {"type": "web_search_call", "status": "ok"}]},
        "web_search_call",
    ),
    ("/v1/embeddings", {}, "language model"),
    ("/rerank", {"model": "my-reranker"}, "language model"),
]


@pytest.fixture(scope="module")
def strict(folder):
    with serving(folder, strict=True) as served:
        yield served


@pytest.mark.parametrize(("path", "fields", "named"), WARNED, ids=lambda v: ascii(v)[:24])
def test_a_warning_is_a_header_and_one_log_line_or_under_strict_a_400(
    served, strict, caplog, path, fields, named
):
    for _ in range(2):
        reply = served.http.post(path, json=BODIES[path] | fields)
        assert reply.status_code == 200 and named in reply.headers[HEADER]
    assert [record.name for record in caplog.records if named in record.message] == ["dunnock"]
    assert named in error_of(strict.http.post(path, json=BODIES[path] | fields), 400)["message"]


def test_unknown_fields_do_not_hide_one_that_is_refused(served):
    body = GOOD[RESPONSES] | dict.fromkeys(map(str, range(20)), 1) | {"conversation": "conv_1"}
    assert error_of(served.http.post(RESPONSES, json=body), 400)["param"] == "conversation"


def test_any_number_of_unknown_fields_makes_a_small_header(served):
    unknown = {f"{number}{'x' * 200}": 1 for number in range(5000)}
    assert len(served.http.post(TEXT, json=GOOD[TEXT] | unknown).headers[HEADER]) < 4000


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9}),
        ({"max_tokens": None, "n_predict": 2}, {"max_tokens": 2}),
        ({"guided_json": '{"enum": [7]}'}, {"json_schema": {"enum": [7]}}),
        ({"n_predict": -1}, {}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"enum": [7]}}},
            {"regex": "7"},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "null"}}},
            {"regex": "null"},
        ),
        ({"guided_regex": "ab"}, {"regex": "ab"}),
        ({"guided_choice": ["ab"], "guided_decoding_backend": "outlines"}, {"regex": "ab"}),
        ({"guided_grammar": 'root ::= "ab"'}, {"regex": "ab"}),
        ({"structured_outputs": {"choice": ["ab"], "json": None}}, {"regex": "ab"}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"logit_bias": [[40, 100]], "grammar": ""}, {"logit_bias": {"40": 100}}),
        ({"max_tokens": -1, "regex": "a{30}"}, {"max_tokens": None, "regex": "a{30}"}),
        ({"client_metadata": {"a": 1}, "typical_p": 1.0, "id_slot": 0}, {}),
    ],
)
def test_another_engines_field_does_what_ours_does(strict, theirs, ours):
    for path in (CHAT, TEXT):
        body = GOOD[path] | {"max_tokens": 8, "temperature": 0}
        first, second = (strict.http.post(path, json=body | each) for each in (theirs, ours))
        assert first.json()["choices"] == second.json()["choices"]


def test_two_names_for_a_field_must_agree(served):
    body = GOOD[TEXT] | {"repeat_penalty": 1.1, "repetition_penalty": 1.2}
    assert "disagree" in error_of(served.http.post(TEXT, json=body), 400)["message"]


def test_routes_without_v1(strict):
    for path in (CHAT, TEXT, RESPONSES):
        assert strict.http.post(path.removeprefix("/v1"), json=GOOD[path]).status_code == 200
    assert strict.http.get("/models").json() == strict.http.get("/v1/models").json()


def test_llama_cpps_form_of_tokenize(strict, llm):
    tokens = strict.http.post("/tokenize", json={"content": "Hello world"}).json()["tokens"]
    assert tokens == llm.tokenizer.encode("Hello world", add_special=False)


def test_the_final_message_is_continued(strict, llm):
    messages = [*HELLO, {"role": "assistant", "content": "Once upon "}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    prompt = "<|im_start|>user\nHello world<|im_end|>\n<|im_start|>assistant\nOnce upon "
    assert strict.http.post("/tokenize", json=body).json()["tokens"] == llm.tokenizer.encode(prompt)
    greedy = {"max_tokens": 5, "temperature": 0}
    [chat] = strict.http.post(CHAT, json=body | greedy).json()["choices"]
    [text] = strict.http.post(TEXT, json={"prompt": prompt} | greedy).json()["choices"]
    assert chat["message"]["content"] == text["text"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": ["<|im_start|>"]}, "a"),
        ({"stop": ["a<|im_start|>b"]}, ""),
        ({"stop": ["<|im_start|>c"]}, "abc"),
        ({"stop": ["start", "bc"]}, "a"),
        ({"skip_special_tokens": False}, "a<|im_start|>bc"),
    ],
)
def test_special_tokens_in_an_answer(strict, monkeypatch, fields, text):
    script(monkeypatch, strict.llm.tokenizer, "a<|im_start|>bc")
    [choice] = strict.http.post(TEXT, json={"prompt": "Hi", **fields}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    chunks = strict.events(TEXT, prompt="Hi", **fields)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_a_suffix_makes_a_prompt_to_fill_in_the_middle(tmp_path, monkeypatch):
    names = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"]
    path = talker(tmp_path, markers="special") / "tokenizer.json"
    document = json.loads(path.read_text())
    for entry, name in zip(document["added_tokens"][-4:], names, strict=True):
        entry["content"] = name
    path.write_text(json.dumps(document))
    wanted = Tokenizer.load(tmp_path).encode("<fim_prefix>def f(<fim_suffix>):<fim_middle>")
    with serving(tmp_path, strict=True) as served:
        body = {"prompt": "def f(", "suffix": "):", "prompt_logprobs": 0}
        script(monkeypatch, served.llm.tokenizer, "x<fim_pad>y")
        [choice] = served.http.post(TEXT, json=body).json()["choices"]
    assert [int(*entry) for entry in choice["prompt_logprobs"][1:]] == wanted[1:]
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")


def test_javas_offer_to_upgrade_is_declined_quietly(strict, caplog):
    data = json.dumps(GOOD[CHAT]).encode()
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA"
    with strict.send_bytes(CHAT, data, f"{offer}\r\nContent-Length: {len(data)}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert not caplog.records
