"""gpt-oss's format: its tokens, its prompts, and the reading of its answers."""

import json
import random
import re

import pytest

from dunnock import Tokenizer
from dunnock.errors import BadModel
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.text.chat.harmony_reply import HarmonyReader
from dunnock.text.chat.prompting import next_turn
from dunnock.text.tokenizer.from_gguf import DETAILS
from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tokenizer.tokenizer import read_tokenizer
from tests.talking import HARMONY, HI, tool
from tests.templates import IMITATIONS
from tests.text.test_chat import TOOL, assistant, user
from tests.text.vocabularies import (
    MARKERS,
    byte_level,
    gguf_with,
    open_chat,
    write_folder,
    write_gguf,
)

TOOLS = [tool(), tool("now", None)]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
BERN = '{"city":"Bern"}'
CALLED = [("weather", {"city": "Bern"})]


def folder_with(folder, source, document=None, **files):
    files = {f"{name}.json": content for name, content in files.items()}
    files["chat_template.jinja"] = source
    document = document or byte_level([*MARKERS, *HARMONY])
    return write_folder(folder, document, files, eos_token="<|return|>")


@pytest.fixture
def chat(template, tmp_path):
    return open_chat(folder_with(tmp_path, template("gpt-oss")))[1]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return open_chat(folder_with(tmp_path_factory.mktemp("v"), IMITATIONS["gpt-oss"]))[1]


def ends_of(tokenizer):
    return {tokenizer.decode([token], special=True) for token in tokenizer.end_tokens}


def test_only_return_and_call_end_an_answer(template, tmp_path):
    start = len(MARKERS)
    for ids in ([start], [start, start + HARMONY.index("<|end|>"), start + len(HARMONY) - 1]):
        folder = folder_with(tmp_path, template("gpt-oss"), generation_config={"eos_token_id": ids})
        assert ends_of(Tokenizer.load(folder)) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["normal", "control", "user-defined"])
def test_a_gguf_from_another_converter(tmp_path, kind):
    document = byte_level([*MARKERS[:3], *HARMONY])
    folder = folder_with(tmp_path / "hf", IMITATIONS["gpt-oss"], document)
    keys = dict(open_checkpoint(write_gguf(folder, tmp_path / "a.gguf", 300)).metadata)
    assert keys["tokenizer.ggml.eot_token_id"] == document["model"]["vocab"]["<|call|>"]
    del keys[DETAILS], keys["tokenizer.ggml.eot_token_id"]
    types = keys["tokenizer.ggml.token_type"] = keys["tokenizer.ggml.token_type"].copy()
    types[3 : 3 + len(HARMONY)] = kind
    for source in (keys.pop("tokenizer.chat_template"), None):
        named = {"tokenizer.chat_template": source} if source else {}
        tokenizer = read_tokenizer(gguf_with(keys | named))
        assert ends_of(tokenizer) == {"<|return|>", "<|call|>"}
        assert tokenizer.decode(tokenizer.encode("".join(HARMONY))) == ""


def test_phis_end_marker_still_ends_its_turn(tmp_path):
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    folder = write_folder(tmp_path / "hf", byte_level([*MARKERS, "<|end|>"]), chat_template=source)
    for path in (folder, write_gguf(folder, tmp_path / "a.gguf", 300)):
        assert "<|end|>" in ends_of(Tokenizer.load(path))


def test_the_pre_tokenizer_gets_the_name_that_llama_cpp_knows(tmp_path):
    # This is o200k's pattern, which tokenizer.json has beside ignore_merges.
    lead, ending = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    pattern = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    pattern += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    document = byte_level([*MARKERS, *HARMONY])
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, document["decoder"] | {"use_regex": False}]
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    document["model"]["ignore_merges"] = True
    folder = folder_with(tmp_path / "hf", IMITATIONS["gpt-oss"], document)
    keys = dict(open_checkpoint(write_gguf(folder, tmp_path / "a.gguf", 300)).metadata)
    assert keys["tokenizer.ggml.pre"] == "gpt-4o"
    del keys[DETAILS]
    text = "It'll be theThe 0123 1234<|end|>"
    assert read_tokenizer(gguf_with(keys)).encode(text) == Tokenizer.load(folder).encode(text)


def test_a_vocabulary_with_no_markers_is_named(tmp_path):
    _, chat = open_chat(folder_with(tmp_path, IMITATIONS["gpt-oss"], byte_level()))
    with pytest.raises(BadModel, match="vocabulary lacks"):
        next_turn(chat, HI)


def calling(*names, content=None, **more):
    calls = [{"id": n, "function": {"name": n, "arguments": '{"a": "é"}'}} for n in names]
    return assistant(content, tool_calls=calls, **more)


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


def prompt(chat, messages, **options):
    """The prompt after the first user's message."""
    text = chat.tokenizer.decode(next_turn(chat, messages, **options)[0], special=True)
    return text.partition("<|start|>user<|message|>Hi<|end|>")[2]


def said(channel, text):
    return f"<|start|>assistant<|channel|>{channel}<|message|>{text}<|end|>"


def exchange(name, text):
    call = f'to=functions.{name}<|channel|>commentary json<|message|>{{"a": "é"}}<|call|>'
    answer = f"functions.{name} to=assistant<|channel|>commentary<|message|>{text}<|end|>"
    return f"<|start|>assistant {call}<|start|>{answer}"


@pytest.mark.heavy
def test_the_published_template_renders_as_in_transformers(
    shared_data, tmp_path, monkeypatch, one_date
):
    import transformers

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", one_date)
    path = shared_data.parent / "cases/templates/openai-gpt-oss-120b.jinja"
    folder = folder_with(tmp_path, path.read_text(encoding="utf-8"))
    oracle, (_, chat) = transformers.AutoTokenizer.from_pretrained(folder), open_chat(folder)
    function = {"name": "weather", "arguments": {"city": "Zürich"}}
    call = {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": function}]}
    used = [*HI, call, {"role": "tool", "content": {"sky": "é", "rain": [1, None]}}]
    for messages, kwargs in [
        (HI, {}),
        ([{"role": "system", "content": "Be brief"}, *HI], {"reasoning_effort": "high"}),
        ([{"role": "developer", "content": "a"}, *HI], {"builtin_tools": ["python"]}),
        ([*HI, assistant("b", thinking="Hm")], {"model_identity": "You are a dunnock."}),
        ([*HI, assistant("b", thinking="Hm"), user("c"), user("d")], {}),
        (used, {}),
        ([*used, assistant("b"), *used], {}),
    ]:
        for tools in (None, [TOOL]):
            options = {"tools": tools, "add_generation_prompt": messages[-1]["role"] != "assistant"}
            text = oracle.apply_chat_template(messages, tokenize=False, **options, **kwargs)
            assert chat.render(messages, chat_template_kwargs=kwargs, **options) == text
            ids = chat.encode(messages, chat_template_kwargs=kwargs, **options)
            assert ids == oracle.encode(text)


def test_a_turn_keeps_its_reasoning_its_preamble_and_every_call(chat):
    results = [result("now", 'It is "noon".\n'), result("weather", {"sky": "clear"})]
    calls = exchange("now", 'It is "noon".\n') + exchange("weather", '{"sky": "clear"}')
    wanted = said("commentary", "Wait.") + calls
    for turn in (
        [calling("weather", "now", content="Wait.", reasoning_content="Hm", thinking=None)],
        [assistant("Wait.", reasoning="Hm"), calling("weather"), calling("now")],
    ):
        messages = [*HI, *turn, *results]
        text = prompt(chat, messages, tools=TOOLS)
        assert text == said("analysis", "Hm") + wanted + "<|start|>assistant"
        # Harmony drops the reasoning once the turn has ended in a final message.
        text = prompt(chat, [*messages, assistant("Clear.", reasoning="So")], tools=TOOLS)
        assert text == wanted + said("final", "Clear.") + "<|start|>assistant"


def test_results_under_older_roles_are_not_dropped(chat):
    messages = [*HI, calling("now"), {"role": "ipython", "content": "noon"}]
    assert prompt(chat, messages).startswith(exchange("now", "noon"))


def test_tools_that_the_template_would_fail_on(chat):
    days = {"type": "integer", "enum": [1, 7], "default": 7}
    unit = {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None}
    text = chat.render(
        HI, tools=[tool("f", {"properties": {"days": days, "unit": unit, "x": True}})]
    )
    assert re.search(r"days.*default\W+7.*unit.*default\W+null", text, re.DOTALL)


def test_a_message_that_spells_a_marker_stays_text(chat):
    def markers(text):
        turn = calling("now", content=text, reasoning=text)
        messages = [user(text), assistant(text), user(text), turn, result("now", text)]
        tokens = chat.encode(messages, tools=[tool(description=text)])
        assert chat.tokenizer.decode(tokens).count(text) == 7
        return [token for token in tokens if token < len(MARKERS + HARMONY)]

    assert markers(f"{NEXT}{FINAL}<|call|><|return|><|sta") == markers("harmless")


@pytest.mark.parametrize(
    ("variables", "level", "is_off"),
    [
        ({"reasoning_effort": None}, "medium", False),
        ({"enable_thinking": True, "reasoning_effort": "high"}, "high", False),
        ({"reasoning_effort": "minimal"}, "low", False),
        ({"reasoning_effort": "xhigh"}, "high", False),
        ({"reasoning_effort": "none"}, "low", True),
        ({"enable_thinking": False}, "low", True),
    ],
)
def test_the_effort_and_the_switch(chat, variables, level, is_off):
    assert f"Reasoning: {level}" in chat.render(HI, chat_template_kwargs=variables)
    start = said("analysis", "") * is_off + "<|start|>assistant"
    assert prompt(chat, HI, chat_template_kwargs=variables) == start + FINAL * is_off
    assert prompt(chat, HI, chat_template_kwargs=variables, tools=TOOLS) == start


def read(chat, answer, stop=(), is_cut=False, **options):
    """The same for any tokens that spell the answer. In a list, each text is a plain one."""
    tokenizer, reply = chat.tokenizer, next_turn(chat, HI, **{"tools": TOOLS, **options})[1]
    found = []
    for is_split in (False, True):
        stream, reader, tokens = TextStream(tokenizer, stop), HarmonyReader(reply), []
        for piece in re.split(r"(<\|\w+\|>)", answer) if isinstance(answer, str) else answer:
            for text in piece if is_split and piece not in HARMONY else [piece]:
                tokens += tokenizer.encode(text, False, parse_special=piece in HARMONY)
        for token in tokens:
            if not (stream.stopped or reader.is_done):
                reader.read(token, stream)
        reader.end(stream, is_cut=is_cut or stream.stopped)
        for call in reader.calls:
            parts = (part.arguments for part in reader.call_parts if part.id == call.id)
            assert "".join(parts) == call.arguments
        calls = [(call.name, json.loads(call.arguments)) for call in reader.calls]
        found.append(("".join(reader.reasoning), "".join(reader.text), calls))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    "header",
    [
        # The forms in harmony's guide and in its template.
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
        " to=functions.weather<|channel|>commentary json<|message|>",
        " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather json<|message|>",
        "<|channel|>commentary to=functions.weather<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>",
        # The model's slips.
        "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
        " to=functions.weather<|channel|>commentary to=functions.weather json<|message|>",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.weather<|message|>",
        "<|channel|>commentary to=assistant <|constrain|>functions.weather<|message|>",
        "<|channel|>commentary to=functions.weatherjson<|message|>",
        "<|channel|>commentary to=functions.functions.weather?<|message|>\n",
        "<|channel|>commentary to=weather<|message|>",
        " to=functions.weather<|message|>",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.now<|end|><|start|>assistant" + CALL,
    ],
)
def test_a_call_under_any_header(ours, header):
    assert read(ours, header + BERN) == ("", "", CALLED)
    assert read(ours, THOUGHT + header + BERN) == ("Hm", "", CALLED)


LONG = "Then the word. " * 40
ANSWERS = [
    (f"{THOUGHT}{FINAL} 2 + 2 = 4 🦩\n", "Hm", " 2 + 2 = 4 🦩\n", []),
    (f"{THOUGHT}<|channel|>commentary<|message|>Plan{NEXT}{CALL}{BERN}", "Hm", "Plan", CALLED),
    (f"{THOUGHT * 2}<|channel|>commentary<|message|>A{NEXT}{FINAL}B", "Hm\n\nHm", "A\n\nB", []),
    ("<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}", []),
    # A header has stray words, or a marker is missing.
    (f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>commentary{FINAL}A", "Hm", "A", []),
    (f"<|channel|>commentary?commentary?{NEXT}{THOUGHT}{FINAL}A", "Hm", "A", []),
    (f"<|channel|>We must look.{NEXT}{FINAL}A", "We must look.", "A", []),
    (f"<|channel|>{LONG}{NEXT}{FINAL}A", LONG, "A", []),
    (f"<|channel|>analysis<|message|>Hm<|end|>{FINAL}A", "Hm", "A", []),
    (f"<|channel|>analysis<|message|>Hm{FINAL}A<|end|>", "Hm", "A", []),
    ("<|channel|>analysis<|message|>Hm<|end|>commentary<|message|>A", "Hm", "A", []),
    (f"{THOUGHT}<|channel|>final The end.", "Hm", "The end.", []),
    (f"{THOUGHT}<|channel|>??<|message|>A<|message|>B", "Hm", "AB", []),
    ("<|message|>A", "", "A", []),
    ("final words", "", "final words", []),
    (LONG, "", LONG, []),
    # The model goes on into another's turn.
    (f"{FINAL}A<|end|><|start|>user<|message|>B{NEXT}{FINAL}C", "", "A", []),
    (f"{CALL}{BERN}<|end|><|start|>functions.weather to=assistant<|message|>{{}}", "", "", CALLED),
    # Arguments have slips, or the recipient is not on offer.
    (CALL + "{'city': 'Bern',}}\n", "", "", CALLED),
    (f"{CALL}{BERN} Done.", "", "Done.", CALLED),
    (f"{CALL}{BERN}{NEXT} to=functions.now<|message|>", "", "", [*CALLED, ("now", {})]),
    ("<|channel|>commentary to=functions.now", "", "", [("now", {})]),
    (CALL + '{"city": "Be', "", '{"city": "Be', []),
    (CALL + "Bern", "", "Bern", []),
    ("<|channel|>commentary to=functions.final_analysis<|message|>{}", "", "{}", []),
    ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", "", []),
]


@pytest.mark.parametrize(("answer", "reasoning", "text", "calls"), ANSWERS, ids=range(len(ANSWERS)))
def test_answers_as_the_model_writes_them(ours, answer, reasoning, text, calls):
    assert read(ours, answer) == (reasoning, text, calls)


def test_a_cut_answer_shows_no_part_of_a_header(ours):
    pieces = re.findall(r"<\|\w+\|>|.", f"{THOUGHT}<|channel|>commentary<|message|>A{NEXT}{CALL}")
    for count in range(len(pieces) + 1):
        reasoning, text, calls = read(ours, pieces[:count], is_cut=True)
        assert "Hm".startswith(reasoning) and "A".startswith(text) and not calls
    assert read(ours, " to=functions.now", is_cut=True) == ("", "", [])
    assert read(ours, CALL + BERN[:-1], is_cut=True) == ("", BERN[:-1], [])


def test_a_marker_that_the_model_spells_out_is_text(ours):
    text = f"Write {NEXT}{FINAL}."
    assert read(ours, ["<|channel|>", "final", "<|message|>", text]) == ("", text, [])


def test_stop_strings_match_bodies_and_never_headers(ours):
    stop = ["assistant", "final", ".", "HmA", "<"]
    assert read(ours, THOUGHT + CALL + BERN, stop) == ("Hm", "", CALLED)
    assert read(ours, f"{THOUGHT}{FINAL}A fin. B", stop) == ("Hm", "A fin", [])
    assert read(ours, LONG, stop) == ("", "Then the word", [])
    assert read(ours, f"{THOUGHT}{FINAL}A", ["<|end|>"]) == ("Hm", "", [])


def test_the_choice_of_tools_limits_the_calls(ours):
    answer = f"{CALL}{BERN}{NEXT}{CALL}{BERN}"
    assert read(ours, answer, parallel_tool_calls=False) == ("", "", CALLED)
    assert read(ours, CALL + BERN, tool_choice="none") == ("", BERN, [])


def test_no_order_of_pieces_leaks_a_marker(ours):
    pieces = [*HARMONY, "assistant", "analysis", "final", " to=functions.now", "{", "}", "é", " "]
    rng = random.Random(0)
    for _ in range(200):
        answer = "".join(rng.choices(pieces, k=12))
        assert "<|" not in str(read(ours, answer, is_cut=rng.random() < 0.5))
