"""What coding agents and their SDKs ask: streamed calls, stored items and other kinds of tool."""

import json

import pytest

from dunnock.server import recent
from tests.server.serving import CHAT, error_of, serving
from tests.server.test_tools import FUNCTION, RESPONSES, TWO_CALLS, response_events
from tests.talking import HI, hermes, script, talker, tool

PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit files."}
MAPS = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [FUNCTION]}
TEXT = '*** Begin "Patch"\n+é\\n'


@pytest.fixture(scope="module")
def talking(tmp_path_factory):
    folder = talker(tmp_path_factory.mktemp("talker"))
    with serving(folder, {"speculate": "off"}, stream_tool_calls=True) as served:
        yield served


@pytest.fixture
def says(talking, monkeypatch):
    return lambda text: script(monkeypatch, talking.llm.tokenizer, text)


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def post(served, **body):
    reply = served.http.post(RESPONSES, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_chat_streams_calls_as_they_are_written(talking, says, conforms):
    says(TWO_CALLS)
    chunks = talking.events(CHAT, messages=HI, tools=[tool()])
    for chunk in chunks:
        conforms(chunk, "CreateChatCompletionStreamResponse")
    pieces = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert len(pieces) > 6 and [piece["index"] for piece in pieces if "id" in piece] == [0, 1]
    with talking.client.chat.completions.stream(model="any", messages=HI, tools=[tool()]) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.arguments for call in calls] == ['{"city": "A"}', '{"city": "B"}']


def test_responses_stream_calls_as_they_are_written(talking, says):
    says(hermes("Llanfair"))
    events = response_events(talking, input="Hi", tools=[FUNCTION])
    pieces = [e["delta"] for e in events if e["type"] == "response.function_call_arguments.delta"]
    [call] = events[-1]["response"]["output"]
    assert len(pieces) > 6 and "".join(pieces) == call["arguments"] == '{"city": "Llanfair"}'


def test_a_streamed_call_that_breaks_is_incomplete_and_then_text(talking, says, conforms):
    broken = hermes("A").replace('"A"', "oops")
    says(broken)
    events = response_events(talking, input="Hi", tools=[FUNCTION])
    conforms(events[-1], "ResponseStreamEvent")
    call, message = events[-1]["response"]["output"]
    assert (call["status"], message["content"][0]["text"]) == ("incomplete", broken)
    [message] = post(talking, input="Hi", tools=[FUNCTION])["output"]
    assert message["content"][0]["text"] == broken


def test_a_turn_of_codexs_shape(talking, says, conforms):
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    body = {
        "instructions": "You help with code.",
        "input": [{"type": "message", "role": "developer", "content": "Be safe."}, *HI],
        "tools": [PATCH | {"format": lark}, MAPS, {"type": "web_search"}],
        "tool_choice": "auto",
        "reasoning": None,
        "store": False,
        "include": [],
        "prompt_cache_key": "k",
        "client_metadata": {"installation": "abc"},
    }
    says(calling("apply_patch", input=TEXT) + calling("weather", city="A"))
    events = response_events(talking, **body)
    for event in {event["type"]: event for event in events}.values():
        conforms(event, "ResponseStreamEvent")
    patch, call = events[-1]["response"]["output"]
    pieces = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 3 and "".join(pieces) == patch["input"] == TEXT
    assert (patch["type"], patch["name"]) == ("custom_tool_call", "apply_patch")
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "maps", "weather")

    says("Done")
    results = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "ok"}
        for each in (patch, call)
    ]
    second = post(talking, **body | {"input": [*body["input"], patch, call, *results]})
    assert second["output"][0]["content"][0]["text"] == "Done"
    assert second["usage"]["input_tokens"] > events[-1]["response"]["usage"]["input_tokens"] + 100


def test_one_name_in_two_namespaces(talking, says):
    says(calling("maps.weather", city="A"))
    choice = {"type": "function", "namespace": "maps", "name": "weather"}
    [call] = post(talking, input="Hi", tools=[FUNCTION, MAPS], tool_choice=choice)["output"]
    assert (call["namespace"], call["name"]) == ("maps", "weather")


def test_a_turn_goes_on_from_stored_items(talking, says):
    says(f"<think>Hm</think>\n\nWait.\n{hermes('A')}")
    first = post(talking, input=HI, instructions="Only once.", tools=[FUNCTION])
    result = {"type": "function_call_output", "call_id": "c", "output": "sun"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    says("Sunny")
    whole, referring, following = (
        post(talking, tools=[FUNCTION], **fields)
        for fields in (
            {"input": [*HI, *first["output"], result]},
            {"input": [*HI, *references, result]},
            {"input": [result], "previous_response_id": first["id"]},
        )
    )
    assert len({each["usage"]["input_tokens"] for each in (whole, referring, following)}) == 1
    lengths = [
        post(talking, input="More", previous_response_id=each["id"])["usage"]["input_tokens"]
        for each in (whole, following)
    ]
    assert lengths[0] == lengths[1]


def test_what_is_not_held_says_to_set_store_to_false(talking, says, monkeypatch):
    def refusal(response):
        body = {"input": "Hi", "previous_response_id": response["id"]}
        return error_of(talking.http.post(RESPONSES, json=body), 400)["message"]

    says("Yes")
    assert "set store to false" in refusal(post(talking, input="Hi", store=False))
    monkeypatch.setattr(recent, "MAX_BYTES", 3000)
    oldest, *_, newest = (post(talking, input="Hi") for _ in range(5))
    assert "set store to false" in refusal(oldest)
    post(talking, input="Hi", previous_response_id=newest["id"])


def test_truncation_auto_keeps_the_end_of_the_prompt(talking):
    reply = post(talking, input="0" * 5000, truncation="auto", max_output_tokens=6)
    assert reply["usage"]["input_tokens"] == talking.llm.max_model_len - 6


def test_the_older_form_of_functions(talking, says):
    says(hermes("A"))
    body = {"messages": HI, "functions": [tool()["function"]], "function_call": {"name": "weather"}}
    [choice] = talking.http.post(CHAT, json=body).json()["choices"]
    assert choice["message"]["function_call"] == {"name": "weather", "arguments": '{"city": "A"}'}
    assert choice["finish_reason"] == "function_call"


def test_allowed_tools(talking, says):
    says(hermes("A"))
    now = tool("now", {})
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [now]}}
    body = {"messages": HI, "tools": [tool(), now], "tool_choice": choice, "seed": 0}
    [answer] = talking.http.post(CHAT, json=body | {"think": False}).json()["choices"]
    assert {call["function"]["name"] for call in answer["message"]["tool_calls"]} == {"now"}
