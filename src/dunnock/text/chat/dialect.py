"""Infers from a chat template's source how its model marks reasoning and tool calls."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

from dunnock.text.chat.reply import Thinking
from dunnock.text.tokenizer.turns import is_harmony
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.calls import CallFormat
from dunnock.text.tools.gemma import GEMMA
from dunnock.text.tools.in_json import GRANITE, HERMES, LLAMA, MISTRAL, OLDER_MISTRAL
from dunnock.text.tools.in_python import LFM
from dunnock.text.tools.qwen_xml import QWEN_XML

# Each format, with text that only its templates contain. The first that matches wins.
_FORMATS = (
    ("<function=", QWEN_XML),
    ("<tool_call>", HERMES),
    ("<|tool_call>", GEMMA),
    ("<|tool_call|>", GRANITE),
    ("[ARGS]", MISTRAL),
    ("[TOOL_CALLS]", OLDER_MISTRAL),
    ("List of tools", LFM),
    ("<|tool_call_start|>", LFM),
    ('"parameters": dictionary', LLAMA),
)
_THINKING = (
    Thinking("<think>", "</think>", "", "<response>", "</response>"),
    Thinking("<think>", "</think>", "\n\n"),
    Thinking("[THINK]", "[/THINK]", ""),
    Thinking("<|channel>thought", "<channel|>", ""),
)
# A vocabulary may have these as tokens that are not special.
MARKERS = frozenset(
    {"<tool_response>", "</tool_response>", "<|channel>"}
    | {marker for each in _THINKING for marker in each[:2]}
    | {marker for _, each in _FORMATS for marker in (each.opener, each.closer, *each.markers)}
)
_READS_TOOLS = re.compile(r"""(?<![\w.'"])tools\b""")
_READS_RESULTS = re.compile("""['"]tool['"]""")
# Granite's and DeepSeek's templates test a variable that no message sets.
_READS_THINKING = re.compile(r"\b(?:if|elif|not|and)\s+thinking\b")
_SETS_THINKING = re.compile(r"\bset\s+thinking\s*=\s*+(?![fF]alse|[tT]rue)")
_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n<tool_call>\n"
    '{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None
    switch: str | None  # the variable that turns reasoning on and off
    calls: CallFormat
    # Whether the template can render tool declarations, past calls and their results.
    takes_tools: bool
    takes_calls: bool
    takes_results: bool
    is_harmony: bool = False  # its own markers then take the place of `thinking` and `calls`


@lru_cache(16)
def dialect_of(source: str) -> Dialect:
    if is_harmony(source):
        takes_tools, takes_calls = bool(_READS_TOOLS.search(source)), "tool_calls" in source
        return Dialect(None, None, HERMES, takes_tools, takes_calls, takes_calls, is_harmony=True)
    found = (each for each in _THINKING if each.closer in source and each.answer_closer in source)
    thinking, switch = next(found, None), None
    if "enable_thinking" in source:
        switch = "enable_thinking"
    elif _READS_THINKING.search(source) and not _SETS_THINKING.search(source):
        switch = "thinking"
    calls = next((each for words, each in _FORMATS if words in source), None)
    # GLM, Seed and Functionary use some of those words for formats of their own.
    is_other = "<arg_key>" in source or (calls is QWEN_XML and QWEN_XML.opener not in source)
    takes_calls = "tool_calls" in source
    if calls is None or is_other or not _READS_TOOLS.search(source):
        takes_results = bool(_READS_RESULTS.search(source))
        return Dialect(thinking, switch, HERMES, False, takes_calls, takes_results)
    return Dialect(thinking, switch, calls, True, takes_calls, True)


def with_tools_as_text(given: Json, dialect: Dialect) -> Json:
    """A template's variables, with the tool data that it cannot render put in the messages."""
    messages: list[Json] = []
    follows_result = False
    explains = bool(given["tools"]) and not dialect.takes_tools  # then we supply the format
    for message in map(dict, given["messages"]):
        if (explains or not dialect.takes_calls) and "tool_calls" in message:
            said = [str(message["content"]), _written(message.pop("tool_calls"), dialect.calls)]
            message["content"] = "\n".join(filter(None, said))
        is_result = (explains or not dialect.takes_results) and message["role"] == "tool"
        if is_result:
            message = as_users_text(message)
        if follows_result and message["role"] == "user":  # some templates want roles to alternate
            messages[-1]["content"] += f"\n{message['content']}"
        else:
            messages.append(message)
        follows_result = is_result
    if not explains:
        return given | {"messages": messages}
    # A new system message would displace a default one or be refused, so join the first message.
    listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in given["tools"])
    instructions, first = _INSTRUCTIONS.format(tools="\n".join(listed)), messages[0]
    parts = [str(first["content"]), instructions]
    first["content"] = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
    return given | {"messages": messages, "tools": None}


def as_users_text(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _written(calls: list[Json], form: CallFormat) -> str:
    functions = (call.get("function", call) for call in calls)
    bodies = [form.write(function["name"], function["arguments"]) for function in functions]
    between = form.between or ""
    if form.brackets:
        bodies = [form.brackets[0] + between.join(bodies) + form.brackets[1]]
    return between.join(form.opener + body + form.closer for body in bodies)
