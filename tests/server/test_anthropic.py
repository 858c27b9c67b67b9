"""Anthropic's dialect, through its own client."""

import json

import anthropic
import pytest
from anthropic import types
from pydantic import TypeAdapter

from dunnock import SamplingParams
from tests.server.serving import HELLO, Steps, serving
from tests.talking import HI, WEATHER, hermes, script, talker

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": WEATHER}]
THINK = {"type": "adaptive"}
KEY = {"x-api-key": "sesame"}
EVENT = TypeAdapter(types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with serving(
        talker(tmp_path_factory.mktemp("thinker")), api_key="sesame", strict=True
    ) as served:
        yield served


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    """The message. Each reply or event is also held to the client's own types."""

    def ask(served, messages=HI, **fields):
        own = {name: fields.pop(name) for name in ("temperature", "top_k") if name in fields}
        fields = {
            "model": "any",
            "max_tokens": 200,
            "messages": messages,
            "extra_body": own,
        } | fields
        if request.param == "whole":
            reply = served.anthropic.messages.with_raw_response.create(**fields)
            return types.Message.model_validate_json(reply.http_response.text, strict=True)
        with served.anthropic.messages.with_streaming_response.create(**fields, stream=True) as raw:
            for line in raw.iter_lines():
                if line.startswith("data: ") and "ping" not in line:
                    EVENT.validate_json(line.removeprefix("data: "), strict=True)
        with served.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def prompts_of(served, monkeypatch, answer="Fine."):
    prompts = []
    script(monkeypatch, served.llm.tokenizer, lambda prompt: prompts.append(prompt) or answer)
    return prompts


def test_an_answer_equals_the_librarys_and_is_counted(served, llm, ask):
    system = [{"type": "text", "text": "Rhyme.", "cache_control": {"type": "ephemeral"}}]
    expected = llm.chat(
        [{"role": "system", "content": "Rhyme."}, *HELLO], SamplingParams(max_tokens=6, top_k=1)
    )
    message = ask(served, HELLO, system=system, max_tokens=6, top_k=1)
    assert [block.text for block in message.content] == [expected.text]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 6)
    count = served.anthropic.messages.count_tokens(model="any", messages=HELLO, system=system)
    usage = message.usage
    assert (
        count.input_tokens
        == len(expected.prompt_token_ids)
        == usage.input_tokens + usage.cache_read_input_tokens
    )


def test_thinking_text_and_calls_come_as_blocks_and_go_back(thinker, monkeypatch, ask):
    prompts = prompts_of(
        thinker, monkeypatch, f"<think>Ask.</think>Wait.{hermes('Oban')}{hermes('Ayr')}"
    )
    first = ask(thinker, tools=TOOLS, thinking=THINK)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Ask.", "Wait.", "tool_use")
    assert [call.input for call in calls] == [
        {"city": "Oban"},
        {"city": "Ayr"},
    ] and thought.signature
    results = [
        {
            "type": "tool_result",
            "tool_use_id": calls[0].id,
            "content": [{"type": "text", "text": "wet"}],
        },
        {
            "type": "tool_result",
            "tool_use_id": calls[1].id,
            "content": "no such town",
            "is_error": True,
        },
        {"type": "text", "text": "Well?"},
    ]
    history = [
        *HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    ask(thinker, history, tools=TOOLS, thinking=THINK)
    words = (
        "Today's.",
        "Ask.",
        "Wait.",
        "Ayr",
        "tool\nwet",
        "tool\nError: no such town",
        "user\nWell?",
    )
    places = [prompts[-1].index(word) for word in words]
    assert places == sorted(places)


def test_reasoning_is_off_unless_asked_for_and_can_be_left_out(thinker, monkeypatch, ask):
    prompts = prompts_of(thinker, monkeypatch)
    assert ask(thinker).stop_reason == "end_turn" and prompts[-1].endswith("</think>\n\n")
    prompts_of(thinker, monkeypatch, "<think>Secret.</think>Fine.")
    thought, text = ask(thinker, thinking=THINK | {"display": "omitted"}).content
    assert (thought.thinking, text.text) == ("", "Fine.")


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"type": "auto"}, 2),
        ({"type": "any", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "weather"}, 1),
        ({"type": "none"}, 0),
    ],
)
def test_tool_choice(thinker, monkeypatch, ask, choice, count):
    prompts_of(thinker, monkeypatch, f"{hermes('Oban')}\n{hermes('Ayr')}")
    blocks = ask(thinker, tools=TOOLS, tool_choice=choice).content
    assert sum(block.type == "tool_use" for block in blocks) == count


def test_the_stop_sequence_is_named(thinker, monkeypatch, ask):
    prompts_of(thinker, monkeypatch, "one, two; three")
    message = ask(thinker, stop_sequences=["three", ";"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ";",
    )


def test_a_last_answer_is_continued(thinker, monkeypatch, ask):
    prompts = prompts_of(thinker, monkeypatch, " is B.")
    message = ask(thinker, [*HI, {"role": "assistant", "content": "The answer"}])
    assert prompts[-1].endswith("assistant\nThe answer") and message.content[0].text == " is B."


def test_a_schema_holds_the_answer(served, ask):
    schema = {"type": "object", "properties": {"on": {"const": 1}}, "required": ["on"]}
    form = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    assert json.loads(ask(served, output_config={"format": form}).content[0].text) == {"on": 1}


def test_an_agents_second_turn_comes_from_the_prefix_cache(thinker, monkeypatch, ask):
    prompts = prompts_of(thinker, monkeypatch)

    def turn(number, messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number:05};"
        system = [{"type": "text", "text": text} for text in (billing, "You write code. " * 20)]
        fields = {"system": system, "tools": TOOLS, "max_tokens": 32000, "thinking": THINK}
        fields |= {"metadata": {"user_id": "x"}, "extra_query": {"beta": "true"}}
        return ask(
            thinker, messages, **fields, extra_body={"context_management": {"edits": []}}
        ).usage

    first = turn(1, HI)
    later = [
        {"role": "assistant", "content": "Fine."},
        *HI,
        {"role": "system", "content": "A file changed."},
    ]
    second = turn(2, HI + later)
    assert second.cache_read_input_tokens > first.input_tokens + first.cache_read_input_tokens - 32
    assert "billing" not in prompts[-1] and prompts[-1].index("A file") > prompts[-1].index("Fine.")


def test_pings_come_while_the_prompt_is_computed(folder, monkeypatch):
    monkeypatch.setattr("dunnock.server.anthropic.replies.PING_SECONDS", 0.01)
    body = {"messages": HELLO, "max_tokens": 2, "stream": True}
    with (
        serving(folder) as served,
        Steps(served.llm) as steps,
        served.http.stream("POST", PATH, json=body) as reply,
    ):
        names = (
            line.removeprefix("event: ") for line in reply.iter_lines() if line.startswith("event")
        )
        assert [next(names) for _ in range(4)] == ["message_start", "ping", "ping", "ping"]
        steps.allow()
        assert list(names)[-2:] == ["message_delta", "message_stop"]


def test_a_full_context_is_told_in_the_words_that_agents_know(served, ask):
    with pytest.raises(
        anthropic.BadRequestError, match=r"Prompt is too long: \d+ tokens > 511 maximum"
    ):
        ask(served, [{"role": "user", "content": "x" * 600}])
    almost = [{"role": "user", "content": "x" * 498}]
    assert (
        ask(served, almost, max_tokens=32000, temperature=0).stop_reason
        == "model_context_window_exceeded"
    )


def test_the_key_comes_in_x_api_key_or_beside_a_wrong_one(thinker):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        thinker.anthropic.with_options(api_key="wrong").messages.count_tokens(
            model="a", messages=HI
        )
    assert caught.value.body["error"]["type"] == "authentication_error"
    headers = {"x-api-key": "dummy", "authorization": "Bearer sesame"}
    assert thinker.http.post(
        f"{PATH}/count_tokens", json={"messages": HI}, headers=headers
    ).is_success


def test_a_thread_is_reported_lost_so_that_the_client_sends_all_of_it(thinker, monkeypatch):
    prompts = prompts_of(thinker, monkeypatch)
    first = thinker.http.post(
        PATH, json={"messages": HI, "thread": {"type": "create"}}, headers=KEY
    )
    thread = {"type": "continue", "previous_message_id": first.json()["id"]}
    second = thinker.http.post(PATH, json={"messages": HI, "thread": thread}, headers=KEY)
    assert (
        second.json()["error"]["details"] == {"error_code": "thread_not_found"}
        and len(prompts) == 1
    )


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def test_a_document_of_text_is_read(thinker, monkeypatch):
    prompts = prompts_of(thinker, monkeypatch)
    source = {"type": "text", "media_type": "text/plain", "data": "Oban is wet."}
    body = user(
        {"type": "document", "title": "Notes", "source": source}, {"type": "text", "text": "Why?"}
    )
    thinker.anthropic.messages.create(model="any", max_tokens=9, **body)
    assert "Notes\nOban is wet.\n\nWhy?" in prompts[0]


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "does not reason"),
        ({"undocumented": {"a": 1}}, "undocumented"),
        (user("Hi", {"type": "container_upload"}), "container_upload"),
    ],
)
def test_what_has_no_effect_is_named(served, fields, word):
    reply = served.http.post(PATH, json={"messages": HELLO, "max_tokens": 1} | fields)
    assert reply.status_code == 200 and word in reply.headers["dunnock-warning"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (user({"type": "image", "source": {}}), "in place of an image"),
        (user({"type": "text"}), "a block with a type and text"),
        ({"messages": []}, "not empty"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "role"),
        ({"system": 1}, "system must be"),
        ({"tools": [{"description": "Nameless."}]}, "needs a name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "needs a schema"),
    ],
)
def test_an_error_has_anthropics_shape(served, fields, cause):
    reply = served.http.post(PATH, json={"messages": HELLO, "max_tokens": 1} | fields)
    error = types.ErrorResponse.model_validate_json(reply.text, strict=True).error
    assert (reply.status_code, error.type) == (
        400,
        "invalid_request_error",
    ) and cause in error.message


def test_a_fault_within_a_stream_raises_in_the_client(folder):
    with serving(folder) as served:
        with Steps(served.llm) as steps:
            steps.fault = RuntimeError("a bad step")
        with pytest.raises(anthropic.APIStatusError, match="a bad step"):
            list(
                served.anthropic.messages.create(model="a", messages=HI, max_tokens=2, stream=True)
            )
