"""Conversations that a model's own template would refuse, or drop a part of."""

import logging
import re

import pytest

from dunnock.text.chat.prompting import next_turn
from tests.talking import HI, tool
from tests.text.vocabularies import byte_level, open_chat, write_folder

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
SHAPES = ["su", "ssu", "sdsu", "uasu", "suaus", "uu", "uaau", "sau", "s", "uctu", "uCttau", "uCtt"]
SHAPES += ["suct", "uwt", "uwtau", "uactau", "ucu", "ucau", "ucctt", "ut", "uat", "stu", "sa"]
SHAPES += ["ueu", "ctu"]
MODELS = [
    "nemo",
    "gemma2",
    "gemma4",
    "gpt-oss",
    "granite",
    "lfm",
    "llama",
    "mistral",
    "qwen3",
    "qwen3.5",
    "smollm3",
]


@pytest.fixture
def chat_of(template, tmp_path):
    def opened(name):
        files = {"chat_template.jinja": template(name)}
        return open_chat(write_folder(tmp_path, byte_level(), files))[1]

    return opened


def call(label, arguments):
    return {
        "id": label,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


def conversation(shape):
    messages = []
    for place, letter in enumerate(shape):
        message = {"role": ROLES.get(letter, "assistant"), "content": f"word{place}."}
        if letter == "e":
            message["content"] = ""
        if letter in "cCw":
            labels = range(place + 1, place + 2 + (letter == "C"))
            calls = [call(f"call_{n}", f'{{"city": "city{n}."}}') for n in labels]
            message |= {
                "content": None if letter == "c" else message["content"],
                "tool_calls": calls,
            }
        messages.append(message | ({"tool_call_id": f"call_{place}"} if letter == "t" else {}))
    return messages


@pytest.mark.parametrize("name", MODELS)
def test_every_shape_is_rendered_whole(chat_of, name):
    chat = chat_of(name)
    for shape in SHAPES:
        messages = conversation(shape)
        text = chat.render(messages, tools=[tool()] if "t" in shape else None)
        given = re.findall(r"(?:word|city)\d+\.", str(messages))
        assert sorted(re.findall(r"(?:word|city)\d+\.", text)) == sorted(given), shape
        assert conversation(shape) == messages


def test_a_late_system_message_leaves_the_start_of_the_prompt_alone(chat_of):
    chat, messages = chat_of("qwen3.5"), conversation("suausu")
    text = chat.render(messages)
    assert re.findall(r"word(\d)", text) == list("012345")
    assert text.startswith(chat.render(messages[:2], add_generation_prompt=False))


def test_llamas_calls_each_come_before_their_own_result(chat_of):
    messages = conversation("uCtt")
    text = chat_of("llama").render([*messages[:2], *reversed(messages[2:])], tools=[tool()])
    assert re.findall(r"(?:word|city)\d", text)[2:] == ["city3", "word3", "city2", "word2"]


@pytest.mark.parametrize("label", ["call_8f3a1c0d92be", "", None, "abcDEF123"])
def test_mistral_takes_any_id(chat_of, label):
    turn = {"role": "assistant", "tool_calls": [call(label, "{}")]}
    messages = [*HI, turn, {"role": "tool", "tool_call_id": label, "content": "Noon."}]
    chat = chat_of("nemo")
    text = chat.render(messages, tools=[tool()])
    assert "Noon." in text and text == chat.render(messages, tools=[tool()])
    assert len(set(re.findall(r'id": "(\w+)"', text))) <= 1


@pytest.mark.parametrize("arguments", ['{"city": "Ob', '["Ob"]', '"{\\"city\\": \\"Ob\\"}"'])
def test_a_past_call_with_broken_arguments_is_shown(chat_of, arguments):
    turn = {"role": "assistant", "tool_calls": [call("1", arguments)]}
    messages = [*HI, turn, {"role": "tool", "content": {"error": "unreadable"}}]
    text = chat_of("qwen3.5").render(messages, tools=[tool()])
    assert "Ob" in text and '{"error": "unreadable"}' in text


def test_a_part_keeps_the_keys_that_the_template_reads(chat_of):
    part = {"type": "text", "source_lang_code": "en", "target_lang_code": "de", "text": "Quiet."}
    text = chat_of("translategemma").render([{"role": "user", "content": [part]}])
    assert "Quiet." in text and re.search(r"\ben\b.*\bde\b", text)


def test_a_part_with_other_keys_is_plain_text(chat_of):
    chat, part = chat_of("gemma4"), {"type": "text", "text": "Hi", "cache_control": {"type": "x"}}
    assert chat.render([{"role": "User", "content": [part]}]) == chat.render(HI)


@pytest.mark.parametrize("name", ["gemma2", "llama", "qwen3", "qwen3.5"])
def test_the_final_message_can_be_continued(chat_of, name):
    chat = chat_of(name)
    messages = [*HI, {"role": "assistant", "content": "One, two,"}]
    tokens, reply = next_turn(chat, messages, continue_final_message=True)
    text = chat.tokenizer.decode(tokens, special=True)
    assert text.endswith("One, two,") and reply.thinking is None
    assert text.removeprefix("<s>") in chat.render(messages, add_generation_prompt=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_reasoning_can_be_continued(chat_of, name):
    chat, messages = chat_of(name), [*HI, {"role": "assistant", "content": "<think>\nHm,"}]
    tokens, reply = next_turn(chat, messages, continue_final_message=True)
    assert chat.tokenizer.decode(tokens, special=True).endswith("assistant\n<think>\nHm,")
    assert reply.starts_thinking


def test_granite_gets_its_own_switch_and_tool_format(chat_of, caplog):
    def prompt(messages=HI, **options):
        return chat.tokenizer.decode(next_turn(chat, messages, **options)[0], special=True)

    chat, on, off = chat_of("granite"), {"enable_thinking": True}, {"enable_thinking": False}
    assert "<think>" in prompt(chat_template_kwargs=on)
    assert prompt(chat_template_kwargs=off) == prompt() and "<think>" not in prompt()
    text = prompt(conversation("uct"), tools=[tool()])
    assert '<|tool_call|>[{"name": "weather"' in text and "<tool_call>" not in text
    assert not caplog.records
    with caplog.at_level(logging.WARNING):
        prompt(conversation("su"), chat_template_kwargs=on)
    assert "leaves reasoning off" in caplog.text
