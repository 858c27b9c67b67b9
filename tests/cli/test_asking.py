import json

import pytest

from dunnock import Tokenizer
from tests.cli import commands
from tests.cli.commands import dunnock
from tests.talking import hermes, script, talker, tool

TOOLS = json.dumps([tool("now", None)])
CALL = '{"name": "now", "arguments": {}}\n'


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--json-schema", '{\n"const": 7}'),
        ("--grammar", 'root ::= n\nn ::= "7"\n'),
        ("--grammar", 'start: N\nN: "7"\n'),
    ],
)
def test_a_constraint_inline_or_in_a_file(tmp_path, flag, value):
    path = tmp_path / "constraint"
    path.write_text(value, encoding="utf-8-sig", newline="\r\n")
    assert dunnock("run", "Hi", flag, value).out == dunnock("run", "Hi", flag, path).out == "7\n"


def test_regex_and_choices():
    assert dunnock("run", "Hi", "--raw", "--regex", "a{3}").out == "aaa\n"
    assert dunnock("chat", "--choices", "x", "--choices", "y", stdin=b"Hi\n").out in ("x\n", "y\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--json-schema", "missing.json"), "cannot read missing.json"),
        (("--json-schema", "{"), "not valid JSON"),
        (("--raw", "--no-think"), "--raw"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    result = dunnock("run", "Hi", *flags)
    assert result.code
    assert cause in result.err


def test_a_call_is_a_line_of_json():
    assert dunnock("run", "Hi", "--tools", TOOLS, "--tool-choice", "now").out == CALL
    whole = dunnock("run", "Hi", "--tools", TOOLS, "--tool-choice", "now", "--json").out
    assert json.loads(whole)["tool_calls"][0]["name"] == "now"


def test_chat_takes_the_next_line_as_the_result():
    flags = (
        "--tools",
        TOOLS,
        "--tool-choice",
        "now",
        "--choices",
        "noon",
        "--logit-bias",
        "30=-100",
    )
    result = dunnock("chat", *flags, stdin=b"Time?\n12:00\n")
    assert result.out == CALL + "noon\n"
    assert "result of now" in result.err


def test_reasoning_goes_to_standard_error(tmp_path, monkeypatch):
    folder = talker(tmp_path)
    monkeypatch.setattr(commands, "tiny_folder", lambda: folder)
    script(monkeypatch, Tokenizer.load(folder), f"<think>Hm</think>Wait.{hermes('A')}")
    result = dunnock("run", "Hi", "--tools", json.dumps([tool()]))
    assert result.out == 'Wait.\n{"name": "weather", "arguments": {"city": "A"}}\n'
    assert result.err.strip() == "Hm"
    assert dunnock("run", "Hi", "--no-think").err == ""
