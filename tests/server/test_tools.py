"""Constraints, tools and reasoning over HTTP, in chat completions and in responses."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.serving import CHAT, TEXT, Steps, error_of, serving
from tests.talking import HI, WEATHER, hermes, script, talker, tool

RESPONSES = "/v1/responses"
TWO_CALLS = f"<think>Hm</think>\n\nWait.\n{hermes('A')}\n{hermes('B')}"
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
REMOTE = {"$ref": "other.json"}


class Forecast(BaseModel):
    sky: Literal["clear", "rain"]
    degrees: int = Field(ge=-9, le=40)


@pytest.fixture(scope="module")
def talking(tmp_path_factory):
    with serving(talker(tmp_path_factory.mktemp("talker")), {"speculate": "off"}) as served:
        yield served


@pytest.fixture
def says(talking, monkeypatch):
    return lambda text: script(monkeypatch, talking.llm.tokenizer, text)


def response_events(served, **body):
    reply = served.http.post(RESPONSES, json={**body, "stream": True})
    events = []
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def test_each_way_to_ask_for_a_constraint(talking, says):
    says('{"a": 1} and more')
    schema = {"type": "object", "required": ["a"]}
    for fields in (
        {"response_format": {"type": "json_object"}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": schema},
            }
        },
        {"json_schema": schema},
        {"regex": r"\{[^}]*\}"},
        {"choices": ['{"a": 1}', "no"]},
        {"grammar": 'root ::= "{" [^}]* "}"'},
    ):
        chat = talking.http.post(CHAT, json={"messages": HI, **fields}).json()
        text = talking.http.post(TEXT, json={"prompt": "Hi", **fields}).json()
        assert chat["choices"][0]["message"]["content"] == text["choices"][0]["text"] == '{"a": 1}'


def test_the_clients_parse_helpers(talking):
    client, options = talking.client, {"model": "any", "extra_body": {"seed": 1}}
    chat = client.chat.completions.parse(
        messages=HI, response_format=Forecast, reasoning_effort="none", **options
    )
    response = client.responses.parse(
        input="Hi", text_format=Forecast, reasoning={"effort": "none"}, **options
    )
    assert isinstance(response.output_parsed, Forecast)
    assert chat.choices[0].message.parsed == response.output_parsed


def test_two_calls_whole_and_streamed(talking, says, conforms):
    says(TWO_CALLS)
    reply = talking.http.post(CHAT, json={"messages": HI, "tools": [tool()]}).json()
    conforms(reply, "CreateChatCompletionResponse")
    chunks = talking.events(CHAT, messages=HI, tools=[tool()])
    for chunk in chunks:
        conforms(chunk, "CreateChatCompletionStreamResponse")
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", ())] == [0, 1]
    with talking.client.chat.completions.stream(model="any", messages=HI, tools=[tool()]) as stream:
        streamed = stream.get_final_completion().to_dict()
    for [choice] in (reply["choices"], streamed["choices"]):
        message = choice["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm", "Wait.")
        arguments = [call["function"]["arguments"] for call in message["tool_calls"]]
        assert arguments == ['{"city": "A"}', '{"city": "B"}']
        assert choice["finish_reason"] == "tool_calls"


def test_a_call_alone_has_no_content(talking, says):
    says(hermes("A"))
    reply = talking.client.chat.completions.create(model="any", messages=HI, tools=[tool()])
    assert reply.choices[0].message.content is None
    tokens = talking.http.post("/tokenize", json={"messages": HI, "tools": [tool()]}).json()
    assert tokens["count"] == reply.usage.prompt_tokens


def test_responses_follow_the_specification(talking, says, conforms):
    says(TWO_CALLS)
    body = {"input": "Hi", "instructions": "Be brief", "tools": [FUNCTION], "metadata": {"a": "b"}}
    reply = talking.http.post(RESPONSES, json=body).json()
    conforms(reply, "Response")
    events = response_events(talking, **body)
    for event in {event["type"]: event for event in events}.values():
        conforms(event, "ResponseStreamEvent")
    for response in (reply, events[-1]["response"]):
        kinds = [item["type"] for item in response["output"]]
        assert kinds == ["reasoning", "message", "function_call", "function_call"]
        assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 3
    cut = talking.http.post(RESPONSES, json=body | {"max_output_tokens": 2}).json()
    conforms(cut, "Response")
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_streamed_response_and_its_round_trip(talking, says):
    says(TWO_CALLS)
    with talking.client.responses.stream(model="any", input=HI, tools=[FUNCTION]) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        first = stream.get_final_response()
    assert text == first.output_text == "Wait."
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "sun"} for c in calls
    ]
    says("Sunny")
    second = talking.client.responses.create(
        model="any", input=[*HI, *first.output, *results], tools=[FUNCTION]
    )
    assert second.output_text == "Sunny"

    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    turn = {"role": "assistant", "reasoning_content": "Hm", "content": "Wait."}
    turn["tool_calls"] = [
        {"id": call.call_id, "type": "function", "function": function}
        for call, function in zip(calls, functions, strict=True)
    ]
    messages = [*HI, turn, *[{"role": "tool", "content": "sun"}] * 2]
    tokens = talking.http.post("/tokenize", json={"messages": messages, "tools": [FUNCTION]})
    assert second.usage.input_tokens == tokens.json()["count"]


@pytest.mark.parametrize("content", ["B", [{"type": "input_text", "text": "B"}]])
def test_instructions_and_a_developers_message_are_one_system_message(talking, content):
    body = {"instructions": "A", "input": [{"role": "developer", "content": content}, *HI]}
    usage = talking.http.post(RESPONSES, json=body | {"max_output_tokens": 1}).json()["usage"]
    messages = [{"role": "system", "content": "A\n\nB"}, *HI]
    tokens = talking.http.post("/tokenize", json={"messages": messages}).json()
    assert usage["input_tokens"] == tokens["count"]


def test_a_response_that_fails_midway_says_so(folder, conforms):
    with serving(folder) as served, Steps(served.llm) as steps:
        steps.fault = RuntimeError("broken")
        steps.allow()
        last = response_events(served, input="Hi")[-1]
        conforms(last, "ResponseFailedEvent")
        assert "broken" in last["response"]["error"]["message"]
        assert error_of(served.http.post(RESPONSES, json={"input": "Hi"}), 500)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "schema": REMOTE}}, "$ref"),
        (CHAT, {"response_format": {"type": "json_schema", "properties": {}}}, "key schema"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"response_format": {"type": "xml"}}, "json_object"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "both"),
        (CHAT, {"json_schema": {"enum": list(range(100_000))}}, "limit"),
        (CHAT, {"regex": "("}, "unclosed"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": REMOTE}}}, "$ref"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "store to false"),
        (RESPONSES, {"input": []}, "list of items"),
        (RESPONSES, {"input": ""}, "not empty"),
        (RESPONSES, {"max_output_tokens": 2**63}, "whole number"),
        (CHAT, {"max_completion_tokens": 2**63}, "whole number"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "store to false"),
        (RESPONSES, {"input": [{"type": "reasoning", "content": [1]}]}, "no text"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image"),
        (RESPONSES, {"input": "0" * 5000}, "set truncation to auto"),
        (CHAT, {"messages": HI * 2000}, "truncate_prompt_tokens to -1, or raise --max-model-len"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_comes_before_the_stream_and_names_the_field(talking, path, fields, cause):
    body = {"messages" if path == CHAT else "input": HI, "stream": True, **fields}
    error = error_of(talking.http.post(path, json=body), 400)
    assert error["param"] == next(iter(fields))
    assert cause in error["message"]


@pytest.mark.heavy
def test_the_real_model_through_the_openai_client(smollm):
    class Person(BaseModel):
        name: str
        age: int

    tools = [openai.pydantic_function_tool(Forecast, name="report"), tool()]
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": "any", "temperature": 0, "max_tokens": 120}
    with serving(smollm, {"backend": "cpu", "precision": "q8_0"}) as served:
        chat = served.client.chat.completions
        about = [{"role": "user", "content": "Anna is 31. Give her name and age as JSON."}]
        parsed = chat.parse(messages=about, response_format=Person, **options)
        assert parsed.choices[0].message.parsed == Person(name="Anna", age=31)

        [first] = chat.create(
            messages=question, tools=tools[1:], tool_choice="required", **options
        ).choices
        assert first.finish_reason == "tool_calls"
        results = []
        for call in first.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), WEATHER)
            results.append({"role": "tool", "tool_call_id": call.id, "content": "Rain, 12 degrees"})
        messages = [*question, first.message, *results]
        [last] = chat.create(messages=messages, tools=tools, tool_choice="none", **options).choices
        assert last.message.content

        choice = {"type": "function", "function": {"name": "report"}}
        for seed in range(8):
            hot = options | {"temperature": 2, "seed": seed}
            reply = chat.parse(messages=messages, tools=tools[:1], tool_choice=choice, **hot)
            [call] = reply.choices[0].message.tool_calls
            assert isinstance(call.function.parsed_arguments, Forecast)
