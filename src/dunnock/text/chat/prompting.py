"""The prompt for a conversation's next turn, and what the answer to it may hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dunnock.checks import must_be
from dunnock.text.chat.dialect import dialect_of
from dunnock.text.chat.harmony_prompt import open_answer
from dunnock.text.chat.reply import ReplyFormat, Thinking
from dunnock.text.chat.template import ChatTemplate, Messages
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tools.offers import read_choice, read_tools
from dunnock.warning import warn

_TAIL = 32  # tokens: enough to spell a marker and the space after it


def next_turn(
    template: ChatTemplate,
    messages: Messages,
    *,
    tools: Messages | None = None,
    tool_choice: object = None,
    parallel_tool_calls: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    is_constrained: bool = False,
) -> tuple[list[int], ReplyFormat]:
    if not isinstance(parallel_tool_calls, bool | None):
        raise must_be("parallel_tool_calls", "true or false", parallel_tool_calls)
    offered = read_tools(tools)
    choice = read_choice(tool_choice, offered)
    if not choice.allowed:
        offered = {}  # a model that sees no tools does not try to call one
    declarations = [tool.declaration for tool in offered.values()]
    tokens = template.encode(
        messages,
        tools=declarations,
        chat_template_kwargs=chat_template_kwargs,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
    )

    tokenizer, source = template.tokenizer, template.source(has_tools=bool(offered))
    dialect = dialect_of(source)
    thinking, starts_thinking = dialect.thinking, False
    variables, harmony = chat_template_kwargs or {}, None
    if variables.get("reasoning_effort") and "reasoning_effort" not in source:
        warn("this model's template has no levels of reasoning_effort", "chat_template_kwargs")
    if dialect.is_harmony:
        tokens, harmony = open_answer(tokens, tokenizer, variables, has_tools=bool(offered))
    elif thinking is not None:
        tail = tokenizer.decode(tokens[-_TAIL:], special=True).rstrip()
        starts_thinking = tail.endswith(thinking.opener)
        wanted = variables.get(dialect.switch or "", variables.get("enable_thinking"))
        is_off, lacks_switch = wanted is False, thinking.opener in source and not dialect.switch
        if wanted and thinking.answer_opener and thinking.opener not in tokenizer.decode(tokens):
            why = "this model's template leaves reasoning off beside a system message or tools"
            warn(why, "chat_template_kwargs")
        if continue_final_message and (said := str(messages[-1].get("content") or "")):
            starts_thinking = thinking.opener in said.rpartition(thinking.closer)[2]
            thinking = thinking if starts_thinking else None
        elif tail.endswith(thinking.closer):
            thinking = None
        elif is_off and (starts_thinking or lacks_switch):
            # The template cannot turn thinking off, so add the empty block that others write.
            tokens += _empty_block(tokenizer, thinking, starts_thinking)
            thinking, starts_thinking = None, False

    calls = dialect.calls if offered and not harmony else None
    markers = [*(thinking or ())]
    if calls is not None:
        markers += [*calls.openers, calls.closer, *calls.markers, *calls.stop]
    special = [name for marker in markers for name in tokenizer._marker_pattern.findall(marker)]
    allowed, must_call, is_named = choice
    if must_call:
        allowed = {name: replace(tool, strict=True) for name, tool in allowed.items()}
    # A grammar ends the turn itself, and its text may contain these stop strings.
    stop = () if is_constrained or must_call else (*template.stop, *(calls.stop if calls else ()))
    return tokens, ReplyFormat(
        thinking=thinking,
        starts_thinking=starts_thinking,
        calls=calls,
        harmony=harmony,
        tools=allowed,
        must_call=must_call,
        one_call=is_named or parallel_tool_calls is False,
        verbatim=is_constrained,
        stop=stop,
        shown=frozenset(tokenizer._markers[name]["id"] for name in special),
    )


def _empty_block(tokenizer: Tokenizer, thinking: Thinking, is_open: bool) -> list[int]:
    opening = "" if is_open else thinking.opener + thinking.gap
    text = opening + thinking.closer + thinking.gap
    return tokenizer.encode(text, add_special=False)
