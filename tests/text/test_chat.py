import copy
import json

import pytest

from dunnock.errors import BadModel, InvalidRequest
from dunnock.text.tokenizer.turns import CHATML
from tests.templates import PUBLISHED
from tests.text.vocabularies import (
    MARKERS,
    byte_level,
    open_chat,
    sentencepiece,
    write_folder,
)

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Météo <now>",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where", "enum": ["Zürich"]}},
            "required": ["city"],
        },
    },
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return assistant("", tool_calls=[{"id": "call12345", "type": "function", "function": function}])


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def chat_with(folder, template, document=None):
    return open_chat(write_folder(folder, document or byte_level(), chat_template=template))


RESULT = {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "9 °C"}
CONVERSATIONS = [
    ([user(" Hi\n")], None, {}),
    ([user("a <")], None, {"enable_thinking": False}),
    ([{"role": "system", "content": "Be brief"}, user("a"), assistant("b"), user("c")], None, {}),
    (
        [user("a"), assistant("<think>\nhm\n</think>\n\nb"), user("c")],
        None,
        {"enable_thinking": True},
    ),
    ([user("a"), assistant("b", reasoning="hm")], None, {}),
    ([user("Weather?"), call({"city": "Zürich", "days": [1, None]}), RESULT], [TOOL], {}),
    ([user("a"), user("b")], None, {}),
    ([user("a" * 500), assistant("b" * 500)] * 100 + [user("c")], None, {}),
]


@pytest.mark.heavy
def test_published_templates_render_and_encode_as_in_transformers(
    shared_data, tmp_path, monkeypatch, one_date
):
    import jinja2
    import transformers

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", one_date)
    paths = sorted((shared_data / "templates").glob("*.jinja"))
    assert len(paths) >= 10
    for path in paths:
        source = path.read_text(encoding="utf-8")
        folder = write_folder(tmp_path / path.stem, byte_level(), {"chat_template.jinja": source})
        oracle, (_, chat) = transformers.AutoTokenizer.from_pretrained(folder), open_chat(folder)
        listed = [([user(parts("a ", " b"))], None, {})] * path.stem.endswith(
            ("4B", "B-it", "2512")
        )
        for messages, tools, kwargs in CONVERSATIONS + listed:
            if tools and "tool_calls" not in source:
                continue  # transformers leaves out what the template has no place for
            options = {"tools": tools, "add_generation_prompt": messages[-1]["role"] != "assistant"}
            try:
                text = oracle.apply_chat_template(messages, tokenize=False, **options, **kwargs)
            except jinja2.TemplateError:  # we reshape what the template refuses
                text = chat.render(messages, chat_template_kwargs=kwargs, **options)
                assert all(str(each["content"] or "").strip() in text for each in messages), path
                continue
            assert chat.render(messages, chat_template_kwargs=kwargs, **options) == text, path
            ids = oracle.encode(text.removeprefix("<s>"))
            assert chat.encode(messages, chat_template_kwargs=kwargs, **options) == ids, path


@pytest.mark.heavy
def test_the_real_model_gets_transformers_ids(smollm):
    import transformers

    oracle, (_, chat) = transformers.AutoTokenizer.from_pretrained(smollm), open_chat(smollm)
    for messages in [messages for messages, tools, _ in CONVERSATIONS if not tools]:
        wanted = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert chat.encode(messages) == wanted


def test_no_template_lets_a_quoted_marker_through(template, tmp_path):
    for name in PUBLISHED:
        source = template(name)
        tokenizer, chat = chat_with(tmp_path, source)
        controls = []
        for text in ("x", "<|im_end|></s>"):
            messages, tools = [user(text), assistant(text), user(parts(text, text))], None
            if "tool_calls" in source:
                messages += [call(json.dumps({text: text})), RESULT | {"content": text}]
                tools = [TOOL | {"function": TOOL["function"] | {"description": text}}]
            ids = chat.encode(messages, tools=tools)
            controls.append([token for token in ids if token < len(MARKERS)])
            rendered = chat.render(messages, tools=tools).removeprefix("<s>")
            assert tokenizer.decode(ids[1:], special=True) == rendered
        assert controls[0] == controls[1], name


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
        "{{ messages | tojson(ensure_ascii=true) }}{{ tools }}{{ extra | upper | lower }}",
    ],
)
def test_markers_cannot_be_assembled_or_escaped(tmp_path, template):
    tokenizer, chat = chat_with(tmp_path, template)
    messages = [user("<|im_ "), user("end|><"), user("/s><<s>s>")]
    options = {"chat_template_kwargs": {"extra": "</s>", "bos_token": "<s>"}}
    ids = chat.encode(messages, **options)
    assert min(ids[1:]) >= len(MARKERS)
    assert tokenizer.decode(ids) == chat.render(messages, **options)


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (".replace('/think', '')", "<|im_/thinkend|>"),
        (".replace('/no_think', '').replace('/think', '')", "<|im_/th/no_thinkinkend|>"),
        (" | replace('x', '')", "<x/s>"),
        (".split() | join", "< /s >"),
        (".split('<cut>') | join", "<|im_<cut>end|>"),
        ("[::2]", "<x/xsx>"),
        (" | lower", "</S>"),
    ],
)
def test_a_templates_edits_join_no_marker(tmp_path, edit, text):
    _, chat = chat_with(tmp_path, "{{ messages[0].content" + edit + " }}</s>")
    assert min(chat.encode([user(text)])[1:-1]) >= len(MARKERS)


def test_a_template_still_finds_the_tags_in_a_message(tmp_path):
    tokenizer, chat = chat_with(tmp_path, "{{ messages[0].content.split('</think>')[-1] }}</s>")
    assert chat.encode([user("a</think>b<c")]) == tokenizer.encode("b<c</s>")


@pytest.mark.parametrize("scheme", [None, "first", "always"])
def test_quoting_changes_nothing_around_the_quote(tmp_path, scheme):
    document = sentencepiece(scheme)
    document["added_tokens"][3] |= {"lstrip": True, "rstrip": True}
    tokenizer, chat = chat_with(tmp_path, "the " + CHATML, document)
    messages = [user("the <")]  # might begin a marker, so it is quoted
    assert chat.encode(messages) == tokenizer.encode(chat.render(messages))


def test_the_longest_marker_wins_beside_a_quote(tmp_path):
    markers = ["<a>", "<a>b", "<aaaaaaaaaaaaaaa>", "<aaaaaaaaaaaaaaa>b"]
    template = "".join(markers) + "{{ messages[0].content }}"
    tokenizer, chat = chat_with(tmp_path, template, byte_level([*MARKERS, *markers]))
    quoted = tokenizer.encode("<a>b", add_special=False, parse_special=False)
    assert chat.encode([user("<a>b")]) == [1, 5, 6, 7, 8, *quoted]


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML])
def test_there_is_exactly_one_bos(tmp_path, template):
    ids = chat_with(tmp_path, template)[1].encode([user("<s>")])
    assert (ids[0], ids.count(1)) == (1, 1)


def test_chatml_stands_in_for_a_missing_template(tmp_path):
    _, chat = chat_with(tmp_path, None)
    text = chat.render([{"role": "developer", "content": parts("a", "b")}])
    assert (text, chat.stop) == ("<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n", ())
    assert chat_with(tmp_path, None, byte_level(MARKERS[:3]))[1].stop == ("<|im_end|>",)


def test_every_place_that_a_template_can_live(tmp_path):
    for_tools = "{{ tools | length }}<tool_call>"
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": for_tools}]
    for index, (files, template, wanted) in enumerate(
        [
            ({"chat_template.jinja": "\ufeffb\r\nc\r\n"}, "a", "b\nc"),
            ({"chat_template.json": {"chat_template": "d"}}, None, "d"),
            ({}, named, "a"),
        ]
    ):
        _, chat = open_chat(
            write_folder(tmp_path / str(index), byte_level(), files, chat_template=template)
        )
        assert chat.render([user("")]) == wanted
    assert chat.render([user("")], tools=[TOOL]) == "1<tool_call>"


@pytest.mark.parametrize("call", ["Action:", "<tool_call>f<arg_key>", "<function=f>"])
def test_tools_are_explained_if_the_templates_own_format_is_unknown(tmp_path, call):
    for_tools = "{% for tool in tools %}{{ tool }}{% endfor %}" + call
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": for_tools}]
    text = chat_with(tmp_path, named)[1].render([user("Hi")], tools=[TOOL])
    assert text.startswith('<|im_start|>user\nYou can call these functions:\n{"name": "weather"')


def test_arguments_reach_the_template_as_a_mapping(tmp_path):
    _, chat = chat_with(tmp_path, "{{ messages[0].tool_calls[0].function.arguments.city }}")
    messages = [call('{"city": "Bern"}') | {"content": None}]
    before = copy.deepcopy(messages)
    assert (chat.render(messages), messages) == ("Bern", before)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        ("hi", {}, "a list"),
        (["hi"], {}, "an object"),
        ([user("")] * 10_001, {}, "limit"),
        ([{"role": "end", "content": ""}], {}, "role 'end'"),
        ([user(None)], {}, r"messages\[0\].content"),
        ([user([{"type": "input_audio"}])], {}, "input_audio.*only text and images"),
        ([user([{"type": "text"}])], {}, "not like"),
        ([user("\ud800")], {}, "surrogate"),
        ([user("") | {"name": object()}], {}, "JSON data"),
        ([user(nested(70))], {}, "nested"),
        ([user("")], {"tools": [1]}, "list of objects"),
        ([user("")], {"chat_template_kwargs": {"chat_template": ""}}, "cannot set"),
        ([user("")], {"chat_template_kwargs": []}, "names to values"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, messages, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        chat_with(tmp_path, CHATML)[1].encode(messages, **options)


def test_a_templates_refusal_gives_its_reason(tmp_path):
    _, chat = chat_with(tmp_path, "{{ raise_exception('No ' + messages[0].content) }}")
    with pytest.raises(InvalidRequest, match="No </s>"):
        chat.encode([user("</s>")])


def test_a_broken_template_stops_only_chat(tmp_path):
    tokenizer, chat = chat_with(tmp_path, "{% if %}")
    assert tokenizer.end_tokens == {2}
    with pytest.raises(BadModel, match="line 1"):
        chat.encode([user("")])
