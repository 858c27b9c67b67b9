import asyncio
import json

import jsonschema
import pytest

from dunnock import LLM, AsyncLLM, SamplingParams
from dunnock.errors import InvalidRequest
from tests.sampling.test_constraints import SHORT, SMALL, hot, record
from tests.talking import HI, MARKERS, hermes, script, talker, tool

OFF = {"chat_template_kwargs": {"enable_thinking": False}}
FLAT = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["007", "true", "c"]},
        "note": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "from": SMALL,
        "hot": {"type": "boolean"},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "spot": {"$ref": "#/$defs/spot"},
    },
    "required": ["code", "spot"],
    "additionalProperties": False,
    "$defs": {"spot": record(x={"type": "array", "items": SMALL, "maxItems": 2})},
}
TANGLED = {"type": "object", "anyOf": [record(a=SMALL), record(b=SHORT)]}
SCHEMAS = {"get": FLAT, "get_all": TANGLED, "now": {"type": "object", "maxProperties": 0}}
TOOLS = [tool("get", FLAT), tool("get_all", TANGLED), tool("now", None)]
ANSWER = record(ok={"type": "boolean"})


def opened(folder, *arguments):
    return LLM(talker(folder, *arguments), backend="reference", speculate="off")


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def llm(request, tmp_path_factory):
    with LLM(
        talker(tmp_path_factory.mktemp("m"), markers=request.param), backend="reference"
    ) as llm:
        yield llm


def cities(answer):
    return [json.loads(call.arguments)["city"] for call in answer.tool_calls]


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma4", "lfm", "llama", "mistral", "qwen3", "qwen3.5"]
)
def test_a_random_models_forced_calls_fit_their_schemas(template, tmp_path, name):
    markers = "added" if name.startswith("qwen") else "special"
    with opened(tmp_path, template(name), markers) as llm:
        # Without this, a random model would hardly ever end a string.
        ends = llm.tokenizer.encode('"<|"|></parameter>\n', add_special=False)
        for seed, choice in enumerate(["get", "get", "get_all", "now", "required"]):
            params = hot(seed=seed, logit_bias=dict.fromkeys(ends, 9), max_tokens=600)
            tools = TOOLS if name != "qwen3.5" else [without_note(each) for each in TOOLS]
            options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
            answer = llm.chat(HI, params, **options, **OFF)
            assert (answer.finish_reason, answer.text) == ("tool_calls", "")
            assert choice == "required" or [call.name for call in answer.tool_calls] == [choice]
            for call in answer.tool_calls:
                jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])

        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny and warm"}
        again = llm.chat([*HI, answer.message, result], hot(max_tokens=1), tools=TOOLS)
        prompt = llm.tokenizer.decode(again.prompt_token_ids)
        assert "sunny and warm" in prompt
        assert "get_all" in prompt
        assert call.name in prompt[prompt.rindex("Hi") :]


def without_note(declared):
    """No bias makes a random model spell the tag that ends a bare string."""
    return json.loads(json.dumps(declared).replace('"note": {"type": "string"}, ', ""))


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", f"<think>\nHm\n</think>\n\n{hermes('0 <1')}"),
        (
            "qwen3.5",
            "Hm\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n0 <1\n"
            "</parameter>\n</function>\n</tool_call>",
        ),
        ("mistral", '[THINK]Hm[/THINK][TOOL_CALLS]weather[ARGS]{"city": "0 <1"}'),
        ("llama", '{"name": "weather", "parameters": {"city": "0 <1"}}'),
        ("lfm", '<|tool_call_start|>[weather(city="0 <1")]<|tool_call_end|>'),
        (
            "gemma4",
            '<|channel>thought\nHm<channel|><|tool_call>call:weather{city:<|"|>0 <1<|"|>}'
            "<tool_call|>",
        ),
    ],
    ids=lambda value: value[:8],
)
def test_a_grammar_leaves_a_well_made_call_alone(
    template, tmp_path, monkeypatch, name, output, markers
):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    with opened(tmp_path, template(name), markers) as llm:
        script(monkeypatch, llm.tokenizer, output)
        for strict, choice in ((False, "auto"), (True, "auto"), (False, "required")):
            tools = [tool(strict=strict)]
            answer = llm.chat(HI, hot(max_tokens=200), tools=tools, tool_choice=choice, **options)
            assert llm.tokenizer.decode(answer.token_ids, special=True).startswith(output)
            assert (cities(answer), answer.text) == (["0 <1"], "")
            assert answer.reasoning == ("Hm" if "Hm" in output else None)


@pytest.mark.parametrize("strict", [False, True])
def test_two_calls_in_one_streamed_turn(llm, monkeypatch, strict):
    script(monkeypatch, llm.tokenizer, f"<think>Hm</think>\n\nWait.\n{hermes('A')}\n{hermes('B')}")
    deltas = list(llm.stream(HI, tools=[tool(strict=strict)]))
    answer = deltas[-1].completion
    assert (answer.reasoning, answer.text, cities(answer)) == ("Hm", "Wait.", ["A", "B"])
    assert answer.finish_reason == "tool_calls"
    assert [call for delta in deltas for call in delta.tool_calls] == answer.tool_calls
    assert "".join(delta.reasoning + delta.text for delta in deltas) == "HmWait."
    assert len({call.id for call in answer.tool_calls}) == 2
    assert cities(llm.chat(HI, tools=[tool(strict=strict)], parallel_tool_calls=False)) == ["A"]


def test_a_strict_call_is_put_right(llm, monkeypatch):
    script(monkeypatch, llm.tokenizer, f"Wait.\n{hermes('Atlantis')}")
    tools = [tool(parameters=record(city={"enum": ["Bern"]}), strict=True)]
    answer = llm.chat(HI, hot(), tools=tools, parallel_tool_calls=False)
    assert (answer.text, cities(answer)) == ("Wait.", ["Bern"])


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>"])
def test_a_strict_call_is_put_right_after_either_of_granites_openers(
    template, tmp_path, monkeypatch, opener, markers
):
    tools = [tool(parameters=record(city={"enum": ["Bern"]}), strict=True)]
    call = opener + '[{"name": "weather", "arguments": {"city": "Atlantis"}}]'
    with opened(tmp_path, template("granite"), markers) as llm:
        for text, choice in (("", "auto"), ("Wait.", "auto"), ("", "required")):
            script(monkeypatch, llm.tokenizer, text + call)
            answer = llm.chat(HI, hot(), tools=tools, tool_choice=choice, parallel_tool_calls=False)
            assert (answer.text, cities(answer)) == (text, ["Bern"])
            assert opener in llm.tokenizer.decode(answer.token_ids, special=True)


def test_with_no_tools_on_offer_a_call_is_text(llm, monkeypatch):
    script(monkeypatch, llm.tokenizer, hermes("A"))
    answer = llm.chat(HI, tools=[tool()], tool_choice="none")
    assert (answer.finish_reason, answer.tool_calls) == ("stop", [])
    assert '"city": "A"' in answer.text
    assert answer.prompt_token_ids == llm.chat(HI).prompt_token_ids


def test_reasoning_stays_free_under_a_schema(llm, monkeypatch):
    script(monkeypatch, llm.tokenizer, "<think>Not { JSON é</think>Surely not")
    answer = llm.chat(HI, hot(json_schema=ANSWER))
    assert answer.reasoning == "Not { JSON é"
    jsonschema.validate(json.loads(answer.text), ANSWER)
    answer = llm.chat(HI, hot(json_schema=ANSWER), **OFF)
    assert answer.reasoning is None
    jsonschema.validate(json.loads(answer.text), ANSWER)


def test_a_template_that_opens_the_think_block(template, tmp_path, monkeypatch):
    with opened(tmp_path, template("qwen3.5")) as llm:
        script(monkeypatch, llm.tokenizer, "Free words\n</think>\n\nNo JSON")
        answer = llm.chat(HI, hot(json_schema=ANSWER))
        assert answer.reasoning == "Free words"
        jsonschema.validate(json.loads(answer.text), ANSWER)
        assert llm.chat(HI, hot(json_schema=ANSWER), **OFF).reasoning is None


def test_a_schema_and_tools_together(llm, monkeypatch):
    for output, text, called in (('{"ok": true}', '{"ok": true}', []), (hermes("A"), "", ["A"])):
        script(monkeypatch, llm.tokenizer, output)
        answer = llm.chat(HI, hot(json_schema=ANSWER), tools=[tool()])
        assert (answer.text, cities(answer)) == (text, called)


def test_a_users_quoted_markers_stay_text(llm):
    text = "a " + "".join(MARKERS[:4]) + " b <thi"
    messages = [{"role": "user", "content": text}, {"role": "tool", "content": text}]
    tokens = llm.chat(messages, hot(max_tokens=1)).prompt_token_ids
    assert max(tokens) < 320
    assert llm.tokenizer.decode(tokens).count(text) == 2


def test_the_templates_stop_string_is_not_counted_as_the_users(tmp_path, monkeypatch):
    folder = talker(tmp_path)
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text().replace("<|im_end|>", "<|other|>")
        (folder / name).write_text(text.replace('"chat_template"', '"unused"'))
    with LLM(folder, backend="reference") as llm:
        assert llm.model.chat_template.stop
        params = SamplingParams(stop=[f"stop {i}" for i in range(64)], max_tokens=1)
        assert len(llm.chat(HI, params).token_ids) == 1
        # It ends the turn and does not cut it, so a call that needs the turn's end counts.
        script(monkeypatch, llm.tokenizer, "weather(city='Bern')<|im_end|>")
        assert llm.chat(HI, tools=[tool()]).finish_reason == "tool_calls"


def test_the_asyncio_twin(tmp_path):
    async def main():
        async with AsyncLLM(talker(tmp_path), backend="reference") as llm:
            options = {"params": hot(), "tools": TOOLS, "tool_choice": "now", **OFF}
            streamed = [call async for d in llm.stream(HI, **options) for call in d.tool_calls]
            return streamed + (await llm.chat(HI, **options)).tool_calls

    assert [(call.name, call.arguments) for call in asyncio.run(main())] == [("now", "{}")] * 2


def test_bad_tools_are_refused_by_name(llm):
    remote = {"properties": {"a": {"$ref": "other.json"}}}
    for options, cause in [
        ({"tools": {}}, "list of objects"),
        ({"tools": [tool("a b")]}, "name"),
        ({"tools": [tool(), tool(parameters={})]}, "two functions"),
        ({"tools": [tool(f"f{i}") for i in range(129)]}, "limit"),
        ({"tools": [tool(parameters={"type": "array"})]}, "type object"),
        ({"tools": [tool(parameters=remote, strict=True)]}, "within the schema"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": {"function": {"name": "other"}}, "tools": [tool()]}, "other"),
        ({"parallel_tool_calls": 1}, "true or false"),
    ]:
        with pytest.raises(InvalidRequest, match=cause) as caught:
            llm.chat(HI, **options)
        assert caught.value.param == next(iter(options))
