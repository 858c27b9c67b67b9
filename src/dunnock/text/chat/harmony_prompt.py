"""Prompts in harmony, the format of gpt-oss, where its chat template falls short of the format."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from dunnock.errors import BadModel
from dunnock.text.chat.reply import Harmony, Place
from dunnock.text.chat.reshaping import with_turns_joined
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tokenizer.vocabulary import HARMONY_MARKERS, Json

_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_NO_THOUGHT = "<|channel|>analysis<|message|><|end|><|start|>assistant"


def for_harmony(given: Json) -> Json:
    """A template's variables, with the effort, messages and tools in the form that it needs."""
    effort = given.pop("reasoning_effort", None) or ("low" if _is_off(given) else None)
    if effort:
        given["reasoning_effort"] = _NEAREST_EFFORTS.get(str(effort), effort)
    for message in given["messages"]:
        if message["role"] in ("function", "ipython"):
            message["role"] = "tool"
        # The template tests for this key, and fails on a value that is not text.
        if thought := message.pop("thinking", None) or message.get("reasoning_content"):
            message["thinking"] = str(thought)
    for tool in given["tools"] or ():
        _complete(tool.get("function"))
    return given | {"messages": with_turns_joined(given["messages"])}


def _complete(function: object) -> None:
    """The template fails with no description, or on a default that it takes for text."""
    match function:
        case {"parameters": {"properties": dict(properties)}}:
            for schema in (each for each in properties.values() if isinstance(each, dict)):
                schema["description"] = schema.get("description") or ""
                is_listed = schema.get("enum") or schema.get("oneOf")
                if is_listed and not isinstance(schema.get("default", ""), str):
                    schema["default"] = json.dumps(schema["default"])
    if isinstance(function, dict):
        function.setdefault("description", "")


def render_harmony(render: Callable[[Json], str], variables: Json) -> str:
    """The template's text, with preambles and tools' results as harmony's own renderer has them.

    The template would write the text beside a call as reasoning or drop it, and would quote and
    escape a result. So it gets a random label in place of each, and the text goes in afterwards.
    """
    secret, messages = secrets.token_hex(8), []
    preambles: dict[str, str] = {}
    results: dict[str, str] = {}
    for index, message in enumerate(variables["messages"]):
        label, text = f"{secret}_{index}_", str(message["content"])
        if message["role"] == "tool":
            results[label] = text
            message = message | {"content": label}
        elif message["role"] == "assistant" and "tool_calls" in message:
            if text.strip():
                preambles[label] = (
                    f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|>"
                )
            first, *others = (call.get("function", call) for call in message["tool_calls"])
            functions = [first | {"name": label + first["name"]}, *others]
            message = message | {"content": "", "tool_calls": [{"function": f} for f in functions]}
        messages.append(message)
    labels, pieces = re.compile(f'"?({secret}_[0-9]+_)"?'), []
    for piece in re.split(r"(?=<\|start\|>)", render(variables | {"messages": messages})):
        if found := labels.search(piece):
            pieces.append(preambles.pop(found[1], ""))
        pieces.append(labels.sub(lambda each: results.get(each[1], ""), piece))
    return "".join(pieces)


def open_answer(
    tokens: list[int], tokenizer: Tokenizer, variables: Mapping[str, Any], *, has_tools: bool
) -> tuple[list[int], Harmony]:
    """The prompt, which skips the reasoning if that is switched off, and where it ends."""
    if missing := [marker for marker in HARMONY_MARKERS if marker not in tokenizer._markers]:
        raise BadModel(f"the chat template is in harmony, but the vocabulary lacks {missing[0]}")
    markers = {tokenizer._markers[marker]["id"]: marker for marker in HARMONY_MARKERS}
    last = next((at for at in reversed(range(len(tokens))) if tokens[at] in markers), 0)
    place: Place = "header" if markers.get(tokens[last]) == "<|start|>" else "between"
    if markers.get(tokens[last]) == "<|message|>":
        header = tokenizer.decode(tokens[:last][-len("analysis") :])
        place = "analysis" if header.endswith("analysis") else "final"
    if may_think := not (_is_off(variables) and place == "header"):
        return tokens, Harmony(markers, place, may_think)
    # A call has a header of its own, so only an answer with no tools can be opened for the model.
    opening = _NO_THOUGHT + ("" if has_tools else "<|channel|>final<|message|>")
    tokens = tokens + tokenizer.encode(opening, add_special=False)
    return tokens, Harmony(markers, "header" if has_tools else "final", may_think)


def _is_off(variables: Mapping[str, Any]) -> bool:
    return variables.get("enable_thinking") is False or variables.get("reasoning_effort") == "none"
