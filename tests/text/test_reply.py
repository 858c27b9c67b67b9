import json
import random

import pytest

from dunnock.text.chat.dialect import dialect_of
from dunnock.text.chat.reply import ReplyFormat, ReplyReader, Thinking
from dunnock.text.tools.gemma import GEMMA
from dunnock.text.tools.in_json import GRANITE, HERMES, LLAMA, MISTRAL, OLDER_MISTRAL
from dunnock.text.tools.in_python import LFM
from dunnock.text.tools.offers import read_tools
from dunnock.text.tools.qwen_xml import QWEN_XML
from tests.talking import HI, hermes, tool
from tests.text.vocabularies import byte_level, open_chat, write_folder

THINK = Thinking("<think>", "</think>", "\n\n")
FORMATS = {
    "qwen3": HERMES,
    "qwen2.5": HERMES,
    "qwen3.5": QWEN_XML,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "gemma4": GEMMA,
    "lfm": LFM,
    "phi": HERMES,
    "granite": GRANITE,
    "nemo": OLDER_MISTRAL,
}
KINDS = {"city": "string", "code": "string", "days": "integer", "hot": "boolean", "more": "object"}
PROPERTIES = {name: {"type": kind} for name, kind in KINDS.items()}
PROPERTIES["maybe"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
PROPERTIES["short"] = {"type": ["string", "null"], "maxLength": 99}
TOOLS = [tool(parameters={"properties": PROPERTIES}, description="d"), tool("now", {})]
ARGUMENTS = {
    "city": 'Zürich "old" 🦩\n</tool_call> [TOOL_CALLS] <tool_call|> <|tool_call_end|>, x=1)',
    "code": "007",
    "days": -3,
    "hot": True,
    "maybe": "12",
    "more": {"a": [1.5, "b", False], "c": {}},
}
BERN = ("weather", {"city": "Bern"})
NOW = ("now", {})
BARE = '{"name": "weather", "arguments": {"city": "Bern"}}'


def xml(*lines, name="weather"):
    return "\n".join(["<tool_call>", f"<function={name}>", *lines, "</function>", "</tool_call>"])


def parameter(name, text):
    return f"<parameter={name}>\n{text}\n</parameter>"


def city(text, **more):
    return [("weather", {"city": text, **more})]


IN_BERN = parameter("city", "Bern")
TAGS = "End with </parameter> or </function>, and\n<parameter=other>\n</tool_call> too <"
SLIPS = [
    # An opener or a closer is missing.
    (HERMES, f"<tool_call>\n{BARE}\n{hermes('Bern')}", "", [BERN] * 2),
    (HERMES, f"<tool_call>\n{BARE}\nDone.", "\nDone.", [BERN]),
    (HERMES, f"I will look.\n{BARE}\n</tool_call>", "I will look.", [BERN]),
    (HERMES, BARE, "", [BERN]),
    (HERMES, f"```json\n{BARE}\n```", "", [BERN]),
    (HERMES, f"<tool_call>{BARE[:-1]}</tool_call>", "", [BERN]),
    (HERMES, f"<tool_call>{BARE}}}</tool_call>", "", [BERN]),
    (MISTRAL, 'weather[ARGS]{"city": "Bern"}', "", [BERN]),
    (GEMMA, 'So call:weather{city:<|"|>Bern<|"|>}<tool_call|>', "So", [BERN]),
    (LFM, "So [now()]<|tool_call_end|>", "So", [NOW]),
    (GRANITE, f"[{BARE}]", "", [BERN]),
    (QWEN_XML, "Well.\n\n" + xml(IN_BERN).removeprefix("<tool_call>\n"), "Well.", [BERN]),
    (QWEN_XML, xml(IN_BERN).replace("</function>", ""), "", [BERN]),
    (QWEN_XML, xml(IN_BERN).partition("</function>")[0], "", [BERN]),
    (QWEN_XML, xml("<parameter=city>\nBern"), "", [BERN]),
    (QWEN_XML, xml("<parameter=city>\nBern", parameter("days", 2)), "", city("Bern", days=2)),
    (QWEN_XML, xml(IN_BERN, "</function>\n<function=now>"), "", [BERN, NOW]),
    (HERMES, f"<tool_call>\n{hermes('Bern')}\n</tool_call>", "", [BERN]),
    (HERMES, f"<tool_call>\n{BARE}\n<tool_call>", "", [BERN]),
    (HERMES, f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>", "", [BERN]),
    (HERMES, f"<tool_call>\n{{{BARE}}}\n</tool_call>", "", [BERN]),
    (HERMES, f"<tools>\n{BARE}\n</tools>\n```\n{BARE}\n```", "", [BERN] * 2),
    (HERMES, 'So.\n{\n "name": "now", "arguments": {}}</tool_call>', "So.", [NOW]),
    (GRANITE, f"<tool_call>[{BARE}]", "", [BERN]),
    (GRANITE, f"<tool_call>{BARE}</tool_call>\n<tool_call>{BARE}</tool_call>", "", [BERN] * 2),
    (GRANITE, f"Wait. <tool_call>[{BARE}]", "Wait.", [BERN]),
    (GRANITE, f'<tool_call>[{{"arguments": {{"city": "Bern"}}, {BARE[1:]}]', "", [BERN]),
    (LLAMA, "I will look.\n\n[weather(city='Bern')]", "I will look.", [BERN]),
    (LLAMA, f"I will look.\n{BARE}", "I will look.", [BERN]),
    (LLAMA, "weather(city='Bern')\nnow()", "", [BERN, NOW]),
    (LLAMA, "[weather(city='Bern')]\n[now()]", "", [BERN, NOW]),
    (QWEN_XML, xml("<parameter=city>Bern<parameter=days>2"), "", city("Bern", days=2)),
    # Names have quotes, or the call is in another format.
    (QWEN_XML, xml(parameter('"city"', "Bern"), name="'weather'"), "", [BERN]),
    (QWEN_XML, xml('<parameter name="city">Bern</parameter>'), "", [BERN]),
    (QWEN_XML, hermes("Bern"), "", [BERN]),
    (HERMES, xml(IN_BERN), "", [BERN]),
    (HERMES, "<tool_call>{'arguments': {city: 'Bern',}, 'name': 'weather'}", "", [BERN]),
    (HERMES, f'<tool_call>{{"type": "function", "function": {BARE}}}</tool_call>', "", [BERN]),
    (GEMMA, '<|tool_call>call:"weather"{"city":"Bern"}<tool_call|>', "", [BERN]),
    (LLAMA, '[weather(city="Bern"), now()]', "", [BERN, NOW]),
    (LLAMA, "weather('Bern', days=2)", "", city("Bern", days=2)),
    (LLAMA, "[weather(city='''a\n'b' \\d\\x41''')]", "", city("a\n'b' \\dA")),
    (LLAMA, 'Sure. <function=weather>{"city": "Bern"}</function>', "Sure.", [BERN]),
    (HERMES, '<tool_call>weather\n{"city": "Bern"}</tool_call>', "", [BERN]),
    (GEMMA, '<|tool_call>call:weather(city="Bern")<tool_call|>', "", [BERN]),
    # Values are empty, or look like something else.
    (HERMES, '<tool_call>{"name": "now", "arguments": }</tool_call>', "", [NOW]),
    (HERMES, '<tool_call>{"name": "now"\n</tool_call>', "", [NOW]),
    (GEMMA, "<|tool_call>call:now<tool_call|>", "", [NOW]),
    (MISTRAL, "[TOOL_CALLS]now[ARGS]", "", [NOW]),
    (QWEN_XML, xml("</parameter>", name="now"), "", [NOW]),
    (QWEN_XML, xml("<parameter=days/>", IN_BERN), "", [BERN]),
    *[
        (QWEN_XML, xml(parameter("city", text)), "", city(text))
        for text in ("End with </parameter></function> here", "As </parameter> <parameter=y> is")
    ],
    (HERMES, '<tool_call>{"name": "now", "arguments": ""}', "", [NOW]),
    (HERMES, '<tool_call>{"name": "now", "arguments": null}', "", [NOW]),
    (HERMES, hermes("\\ud83e\\udda9 \\ud800"), "", city("🦩 \ud800")),
    (LFM, "<|tool_call_start|>[weather(city='Bern', days=)]", "", [BERN]),
    (QWEN_XML, xml(*(parameter(n, "") for n in ("days", "city", "hot", "more"))), "", city("")),
    (QWEN_XML, xml(parameter("city", TAGS)), "", city(TAGS)),
    *[
        (QWEN_XML, xml(parameter(name, text)), "", [("weather", {name: text})])
        for name in ("city", "maybe", "short")
        for text in ('"a"', "12", " nullable ", "{}")
    ],
]
SAMPLES = [
    *SLIPS,
    (HERMES, f"Let me see.\n{hermes('Bern')}\n{hermes('Bern')}\n", "Let me see.", [BERN] * 2),
    (HERMES, hermes("Bern").removesuffix("</tool_call>"), "", [BERN]),
    (HERMES, '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [("now", {})]),
    (LLAMA, ' {"name": "now", "parameters": {}}; {"name": "now"}', "", [("now", {})] * 2),
    (OLDER_MISTRAL, '[TOOL_CALLS] [{"name": "now", "arguments": {}}]', "", [("now", {})]),
    (MISTRAL, "On it[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", "On it", [("now", {})]),
    (GEMMA, '<|tool_call>call:weather{city:<|"|>Bern<|"|>}<tool_call|>', "", [BERN]),
    (
        LFM,
        "<|tool_call_start|>[weather(city='Bern'), now(from=None)]<|tool_call_end|>Checking.",
        "Checking.",
        [BERN, ("now", {"from": None})],
    ),
    (
        QWEN_XML,
        "<tool_call>\n<function=weather>\n<parameter=maybe>\nNone\n</parameter>\n"
        '<parameter=code>\n"1"\n</parameter>\n</function>\n</tool_call>',
        "",
        [("weather", {"maybe": None, "code": '"1"'})],
    ),
]
NOT_CALLS = [
    (HERMES, "Write <tool_call> and then </tool_call>. <tool_"),
    (HERMES, 'a \n<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "now", "arguments": {"a": '),
    (HERMES, "<tool_call>" + "[" * 5000),
    (LLAMA, '{"name": "now", "age": 3}'),
    (HERMES, f"You could send {BARE} to it."),
    (HERMES, '{"name": "Anna"}'),
    (HERMES, "Use <function=weather> for it, or <function=now>"),
    (LLAMA, f"Like this:\n{BARE}\nor this:\n```\n[now()]\n```\n\n[1] a\n{{"),
    (LLAMA, "weather(city='Bern') is how you call it"),
    (LLAMA, "[now] or [1] never"),
    (QWEN_XML, "<tool_call>\n<function=weather>\n<parameter=city>\nBe"),
    (LLAMA, 'Send {"name": "now", "parameters": {}}'),
    (LFM, "<|tool_call_start|>[__import__('os').getcwd()]<|tool_call_end|>"),
]


def read(pieces, tools=TOOLS, is_cut=False, **reply):
    reader = ReplyReader(ReplyFormat(tools=read_tools(tools), **reply))
    for piece in pieces:
        reader.push(piece)
    reader.push("", last=True, is_cut=is_cut)
    for call in reader.calls:
        assert "".join(p.arguments for p in reader.call_parts if p.id == call.id) == call.arguments
    assert [call.index for call in reader.calls] == list(range(len(reader.calls)))
    calls = [(call.name, json.loads(call.arguments)) for call in reader.calls]
    return "".join(reader.reasoning), "".join(reader.text), calls


def read_at_every_split(text, **reply):
    whole = read([text], **reply)
    assert read(text, **reply) == whole
    for cut in range(min(len(text), 1000)):
        assert read([text[:cut], text[cut:]], **reply) == whole
    return whole


@pytest.mark.parametrize("name", FORMATS)
def test_calls_read_back_as_a_template_writes_them(template, tmp_path, name):
    source = template(name)
    form = dialect_of(source).calls
    assert form is FORMATS[name]
    _, chat = open_chat(write_folder(tmp_path, byte_level(), {"chat_template.jinja": source}))
    wanted = [("weather", ARGUMENTS), ("now", {})][: 1 if form is LLAMA else 2]
    calls = [{"function": {"name": n, "arguments": json.dumps(a)}} for n, a in wanted]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    text = chat.render([*HI, turn], tools=TOOLS, add_generation_prompt=False)
    text = text[text.rindex("Hi") :]
    start = text.index(form.opener or "{")
    closer = form.closer or "}" + (form.brackets or ("", ""))[1]
    end = text.rindex(closer) + len(closer)
    assert read_at_every_split(text[start:end], calls=form) == ("", "", wanted)


@pytest.mark.parametrize(("form", "output", "text", "calls"), SAMPLES)
def test_calls_as_models_write_them(form, output, text, calls):
    assert read_at_every_split(output, calls=form) == ("", text, calls)
    thought = f"<think>\nSo {hermes('Rome')}\n</think>\n\n{output}"
    wanted = (f"So {hermes('Rome')}", text, calls)
    assert read_at_every_split(thought, calls=form, thinking=THINK) == wanted


@pytest.mark.parametrize(("form", "output"), NOT_CALLS, ids=range(len(NOT_CALLS)))
def test_what_is_no_call_stays_text(form, output):
    assert read_at_every_split(output, calls=form) == ("", output, [])


@pytest.mark.parametrize(("form", "call"), [(HERMES, hermes("Bern")), (QWEN_XML, xml(IN_BERN))])
def test_a_call_within_reasoning_counts_if_no_answer_follows(form, call):
    reply = {"calls": form, "thinking": THINK, "starts_thinking": True}
    for ending in ("", "\n</think>", "\n</think>\n\n"):
        assert read_at_every_split(f"Hm.\n\n{call}{ending}", **reply) == ("Hm.", "", [BERN])
    assert read_at_every_split(f"Hm. {call}</think>No.", **reply) == (f"Hm. {call}", "No.", [])
    assert read([f"Hm. {call}"], is_cut=True, **reply) == (f"Hm. {call}", "", [])


def test_reasoning_that_only_mentions_the_opener_is_not_held_back():
    reader = ReplyReader(ReplyFormat(calls=HERMES, tools=read_tools(TOOLS), thinking=THINK))
    reader.push("<think>I write <tool_call> and then more.")
    assert "".join(reader.reasoning) == "I write <tool_call> and then more."


def test_a_strict_call_that_the_grammar_ended_within_reasoning_counts():
    output, tools = f"<think>Hm. {hermes('Bern')}", [tool(strict=True)]
    assert read([output], tools, calls=HERMES, thinking=THINK) == ("Hm.", "", [BERN])


def test_an_object_with_only_a_tools_name_is_text_if_that_needs_arguments():
    tools = [tool(parameters={"properties": PROPERTIES, "required": ["city"]})]
    assert read(['{"name": "weather"}'], tools, calls=HERMES)[2] == []


def test_a_strict_tool_is_called_only_where_its_grammar_applies():
    tools = [tool(strict=True)]
    assert read([hermes("Bern")], tools, calls=HERMES)[2] == [BERN]
    for output in (BARE, f"So {BARE}</tool_call>", f"<think>{hermes('Bern')}</think>"):
        assert read([output], tools, calls=HERMES, thinking=THINK)[2] == []


@pytest.mark.parametrize("form", [HERMES, LLAMA])
def test_a_repeated_call_with_no_opener_is_read_once(form, monkeypatch):
    ids = []
    monkeypatch.setattr(type(form), "new_id", lambda form: ids.append(0) or "id")
    output = "Again:" + f"\n{BARE}" * 50
    assert read([output], calls=form, is_cut=True) == ("", output, []) and len(ids) == 50


def test_a_call_that_is_cut_short_is_text():
    output = xml(IN_BERN).partition("</function>")[0]
    assert read_at_every_split(output, calls=QWEN_XML, is_cut=True) == ("", output, [])


@pytest.mark.parametrize(
    ("form", "start"),
    [
        (HERMES, '<tool_call>\n{"name": "weather", "arguments": {"city": "a\\nlong '),
        (LLAMA, "[weather(city='a\\nlong "),
        (MISTRAL, '[TOOL_CALLS]weather[ARGS]{"city": "a\\nlong '),
        (GEMMA, '<|tool_call>call:weather{city:<|"|>a\nlong '),
        (QWEN_XML, "<tool_call>\n<function=weather>\n<parameter=city>\na\nlong "),
    ],
)
def test_arguments_come_as_they_are_written(form, start):
    reader = ReplyReader(ReplyFormat(calls=form, tools=read_tools(TOOLS)))
    reader.push(start)
    assert {part.name for part in reader.call_parts} == {"weather"}
    assert "".join(part.arguments for part in reader.call_parts) == '{"city": "a\\nlong '


def test_granites_tags_around_its_answer_are_dropped(template):
    thinking = dialect_of(template("granite")).thinking
    output = "<think>Hm</think><response>A <b> c </response>"
    assert read_at_every_split(output, thinking=thinking) == ("Hm", "A <b> c", [])


def test_only_a_leading_block_is_reasoning():
    for output, reply, wanted in [
        ("\n<think> a\n\nb </think>\n c </think> ", {}, ("a\n\nb", "c </think> ")),
        ("Say <think>a</think>", {}, ("", "Say <think>a</think>")),
        (" <thin", {}, ("", " <thin")),
        ("<think>cut </thi", {}, ("cut </thi", "")),
        ("a</think>b", {"starts_thinking": True}, ("a", "b")),
        ("<think>a</think>\n\n\n b", {"verbatim": True}, ("a", "\n b")),
    ]:
        assert read_at_every_split(output, thinking=THINK, **reply)[:2] == wanted


def test_constrained_text_may_quote_a_call():
    output = json.dumps({"a": '<tool_call>{"name": "now"}</tool_call>'}).replace("\\", "")
    assert read_at_every_split(output, calls=HERMES, verbatim=True) == ("", output, [])


def test_damaged_output_reads_the_same_however_it_is_split():
    chance = random.Random(0)
    scraps = ["<think>", "</think>", " ", "\n", "\\ud800", "\\", '"', "'", "{", "<", "é", "1e999"]
    for _ in range(3000):
        form, text, _, _ = chance.choice(SAMPLES)
        text *= chance.randint(1, 2)
        for _ in range(chance.randint(0, 3)):
            at = chance.choice([0, chance.randrange(len(text) + 1)])
            scrap = chance.choice([*scraps, form.opener, form.closer, ""])
            text = text[:at] + scrap + text[at + chance.randint(0, 2) :]
        reply = {
            flag: chance.random() < 0.2 for flag in ("starts_thinking", "verbatim", "one_call")
        }
        reply |= {"calls": form, "thinking": chance.choice([THINK, None])}
        cuts = sorted(chance.choices(range(len(text) + 1), k=5))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(pieces, **reply) == read([text], **reply) == read(text, **reply), text


@pytest.mark.parametrize(
    ("form", "call"), [(MISTRAL, "now[ARGS]{}"), (OLDER_MISTRAL, '[{"name": "now"}]')]
)
def test_mistrals_templates_get_the_ids_that_they_insist_on(form, call):
    reader = ReplyReader(ReplyFormat(calls=form, tools=read_tools(TOOLS)))
    reader.push(f"[TOOL_CALLS]{call}" * 2, last=True)
    first, second = (each.id for each in reader.calls)
    assert first != second and len(first) == 9 and first.isalnum()
