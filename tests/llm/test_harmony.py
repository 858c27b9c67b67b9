"""A model that speaks gpt-oss's format, through Python, the command line and the server."""

import json

import jsonschema
import pytest

from dunnock import LLM
from tests.cli.commands import typed
from tests.llm.test_tools import ANSWER, OFF, SCHEMAS, TOOLS, cities
from tests.sampling.test_constraints import hot, record
from tests.server.serving import CHAT, serving
from tests.server.test_tools import FUNCTION, RESPONSES, response_events
from tests.talking import HARMONY, HI, script, talker, tool
from tests.templates import IMITATIONS
from tests.text.test_harmony import BERN, CALL, FINAL, NEXT, THOUGHT

PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
SPACED = '{"city": "Bern"}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("m"), IMITATIONS["gpt-oss"], "special", HARMONY)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="reference", speculate="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, {"speculate": "off"}) as served:
        yield served


@pytest.fixture
def says(llm, monkeypatch):
    return lambda text: script(monkeypatch, llm.tokenizer, text)


def written(llm, tokens):
    return llm.tokenizer.decode(tokens, special=True)


def test_a_call_and_then_an_answer(template, tmp_path, says):
    folder = talker(tmp_path, template("gpt-oss"), "special", HARMONY)
    with LLM(folder, backend="reference", speculate="off") as llm:
        says(f"{THOUGHT}{PREAMBLE}{CALL}{BERN}<|call|>junk")
        deltas = list(llm.stream(HI, tools=[tool()]))
        answer = deltas[-1].completion
        assert (answer.reasoning, answer.text, cities(answer)) == ("Hm", "Wait.", ["Bern"])
        assert answer.finish_reason == "tool_calls"
        assert "".join(delta.reasoning + delta.text for delta in deltas) == "HmWait."
        assert [call for delta in deltas for call in delta.tool_calls] == answer.tool_calls

        says(f"{THOUGHT}{FINAL}Clear.<|return|>junk")
        last = llm.chat([*HI, answer.message, {"role": "tool", "content": "sun"}], tools=[tool()])
        assert (last.reasoning, last.text, last.finish_reason) == ("Hm", "Clear.", "stop")
        before = written(llm, answer.prompt_token_ids) + THOUGHT + PREAMBLE
        assert written(llm, last.prompt_token_ids).startswith(before)


@pytest.mark.parametrize(
    "header",
    [
        CALL,
        "<|channel|>analysis to=functions.weather<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather<|message|>",
        " to=functions.weather<|channel|>commentary json<|message|>",
    ],
)
def test_a_grammar_leaves_a_well_made_call_alone(llm, says, header):
    tools = [tool(strict=True), tool("weather_2")]
    for start, choice in ((THOUGHT + PREAMBLE, "auto"), (THOUGHT, "required"), ("", "weather")):
        says(output := start + header + SPACED)
        answer = llm.chat(HI, hot(), tools=tools, tool_choice=choice)
        assert written(llm, answer.token_ids) == output
        assert (cities(answer), answer.finish_reason) == (["Bern"], "tool_calls")


def test_beside_a_strict_tool_text_is_free_and_a_call_is_put_right(llm, says):
    tools = [tool(parameters=record(city={"enum": ["Oslo"]}), strict=True)]
    says(f"{THOUGHT * 2}{FINAL}No {{ call<|return|>")
    answer = llm.chat(HI, hot(), tools=tools)
    assert (answer.text, answer.finish_reason) == ("No { call", "stop")
    says(f"{THOUGHT}{CALL}{SPACED}")
    assert cities(llm.chat(HI, hot(), tools=tools)) == ["Oslo"]


@pytest.mark.parametrize("options", [{}, OFF])
@pytest.mark.parametrize(("strict", "choices"), [(True, None), (False, ["a"])])
def test_a_grammar_never_turns_reasoning_into_a_call(llm, says, options, strict, choices):
    says(f"{THOUGHT * 2}{FINAL}a<|return|>")
    answer = llm.chat(HI, hot(choices=choices), tools=[tool(strict=strict)], **options)
    assert (answer.text, answer.tool_calls) == ("a", [])


@pytest.mark.parametrize("options", [{}, OFF, {"add_generation_prompt": False}])
def test_a_random_models_answers_fit_their_schemas(served, options):
    # Without this, a random model would hardly ever end its reasoning or a string.
    bias = dict.fromkeys(served.llm.tokenizer.encode('"<|end|>', add_special=False), 9)
    body = {"messages": HI, "logit_bias": bias, "temperature": 1, "max_tokens": 600, **options}
    for seed, choice in enumerate(["get", "get_all", "now", "required", "required"]):
        given = body | {"seed": seed, "tools": TOOLS, "tool_choice": choice}
        message = served.http.post(CHAT, json=given).json()["choices"][0]["message"]
        [function] = (call["function"] for call in message["tool_calls"])
        assert choice in ("required", function["name"]) and message["content"] is None
        jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])

        given = body | {"seed": seed, "json_schema": ANSWER}
        message = served.http.post(CHAT, json=given).json()["choices"][0]["message"]
        jsonschema.validate(json.loads(message["content"]), ANSWER)
        assert options is not OFF or "reasoning_content" not in message


def test_a_constraint_holds_only_the_final_channel(llm, says):
    says(f"<|channel|>analysis<|message|>Not {{ JSON é{NEXT}<|channel|>final <|constrain|>json")
    answer = llm.chat(HI, hot(json_schema=ANSWER))
    assert answer.reasoning == "Not { JSON é"
    jsonschema.validate(json.loads(answer.text), ANSWER)
    assert llm.chat(HI, hot(choices=[f"a{NEXT}b"])).text == f"a{NEXT}b"
    assert llm.chat(HI, hot(grammar='root ::= "7"')).text == "7"
    says(THOUGHT + CALL + SPACED)
    assert cities(llm.chat(HI, hot(json_schema=ANSWER), tools=[tool()])) == ["Bern"]


def test_the_last_message_is_continued(served, says):
    def continued(content, **fields):
        messages = [*HI, {"role": "assistant", "reasoning_content": "Hm", "content": content}]
        body = {"messages": messages, "continue_final_message": True, **fields}
        message = served.http.post(CHAT, json=body).json()["choices"][0]["message"]
        return message.get("reasoning_content"), message["content"], "tool_calls" in message

    says(lambda text: " two" if text.endswith("Hmassistantfinal1,") else f" so{NEXT}{FINAL}7")
    for fields in ({}, {"tools": [tool(strict=True)]}, {"regex": " two|7"}):
        assert continued("1,", **fields) == (None, " two", False)
        assert continued("", **fields) == (" so", "7", False)
    assert continued("1,", tools=TOOLS, tool_choice="now") == (None, None, True)


def test_the_effort_reaches_the_prompt(served, says):
    says(lambda text: FINAL + text.partition("Reasoning: ")[2].partition("user")[0])
    for fields, level in [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "none"}, "low"),
        ({"think": "high"}, "high"),
    ]:
        reply = served.http.post(CHAT, json={"messages": HI, **fields})
        assert reply.json()["choices"][0]["message"]["content"] == level
        assert "dunnock-warning" not in reply.headers
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}
    reply = served.http.post(CHAT, json={"messages": HI, **fields})
    assert "wins" in reply.headers["dunnock-warning"]
    reply = served.http.post(RESPONSES, json={"input": "Hi", "reasoning": {"effort": "high"}})
    assert reply.json()["output"][0]["content"][0]["text"] == "high"


def test_a_streamed_chat_completion(served, says):
    says(f"{THOUGHT}{PREAMBLE}{CALL}{BERN}<|call|>")
    body = {"messages": HI, "tools": [tool()], "stream": True, "skip_special_tokens": False}
    lines = served.http.post(CHAT, json=body).text.split("data: ")[1:-1]
    deltas = [json.loads(line)["choices"][0]["delta"] for line in lines]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm"
    assert "".join(delta["content"] for delta in deltas) == "Wait."
    [call] = (call for delta in deltas for call in delta.get("tool_calls", ()))
    assert call["function"] == {"name": "weather", "arguments": SPACED}


def test_responses_go_round(served, says):
    says(f"{THOUGHT}{PREAMBLE}{CALL}{BERN}<|call|>")
    body = {"input": "Hi", "tools": [FUNCTION]}
    streamed = response_events(served, **body)[-1]["response"]
    for response in (served.http.post(RESPONSES, json=body).json(), streamed):
        thought, preamble, call = response["output"]
        texts = [item["content"][0]["text"] for item in (thought, preamble)]
        assert (texts, call["arguments"], call["status"]) == (["Hm", "Wait."], SPACED, "completed")

    says(lambda text: FINAL + text.partition("userHi")[2])
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "sun"}
    body |= {"input": [output], "previous_response_id": streamed["id"]}
    seen = served.http.post(RESPONSES, json=body).json()["output"][0]["content"][0]["text"]
    assert seen.startswith("assistantanalysisHmassistantcommentaryWait.assistant to=functions.")


def test_the_command_line(folder, says):
    flags = ("--backend", "reference", "--tools", json.dumps([tool()]))
    says(lambda text: THOUGHT + (FINAL + "Sun." if "sun" in text else CALL + BERN))
    result = typed("chat", folder, *flags, stdin=b"Hi\nsun\n")
    assert result.out == '{"name": "weather", "arguments": {"city": "Bern"}}\nSun.\n'
    assert result.err.count("Hm") == 2
    says(lambda text: FINAL + str("Reasoning: high" in text))
    assert typed("run", folder, "Hi", *flags, "--reasoning-effort", "high").out == "True\n"
    assert "low, medium" in typed("run", folder, "Hi", "--reasoning-effort", "hgih").err
