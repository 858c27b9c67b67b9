import json
import random

import pytest

from dunnock.text.chat.dialect import dialect_of
from dunnock.text.chat.reply import ReplyFormat, ReplyReader, Thinking
from dunnock.text.tools.calls import read_tools
from dunnock.text.tools.gemma import GEMMA
from dunnock.text.tools.in_json import HERMES, LLAMA, MISTRAL, OLDER_MISTRAL
from dunnock.text.tools.lfm import LFM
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
}
KINDS = {"city": "string", "code": "string", "days": "integer", "hot": "boolean", "more": "object"}
PROPERTIES = {name: {"type": kind} for name, kind in KINDS.items()}
PROPERTIES["maybe"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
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
SAMPLES = [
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
    (LLAMA, 'Send {"name": "now", "parameters": {}}'),
    (LFM, "<|tool_call_start|>[__import__('os').getcwd()]<|tool_call_end|>"),
]


def read(pieces, **reply):
    reader = ReplyReader(ReplyFormat(tools=read_tools(TOOLS), **reply))
    for piece in pieces:
        reader.push(piece)
    reader.push("", last=True)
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
    end = text.rindex(form.closer or "}") + len(form.closer or "}")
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
