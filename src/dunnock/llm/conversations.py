"""Calls that take one conversation or a list of them, and the prompts that those become."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from dunnock.checks import must_be
from dunnock.errors import InvalidRequest, StringToTokenError
from dunnock.stopping import heed_stop
from dunnock.text.chat.image_parts import with_files_read
from dunnock.text.chat.prompting import next_turn
from dunnock.text.chat.template import ChatTemplate, Messages
from dunnock.text.tools.offers import read_choice, read_tools

T = TypeVar("T")


def are_many(messages: object) -> bool:
    """Whether it is a list of conversations. An empty list counts as one with no messages."""
    if not isinstance(messages, list | tuple) or not messages:
        return False
    return isinstance(messages[0], list | tuple)


def map_conversations(
    function: Callable[..., T], conversations: Sequence[Messages], *others: Iterable[object]
) -> list[T]:
    """Like `map`, with each conversation's image files read. An error names the conversation."""
    results = []
    for index, (conversation, *own) in enumerate(zip(conversations, *others, strict=True)):
        heed_stop()
        try:
            results.append(function(with_files_read(conversation), *own))
        except (InvalidRequest, StringToTokenError) as error:
            error.args = (f"conversation {index}: {error}",)
            raise
    return results


def templated(
    template: ChatTemplate,
    messages: Any,
    *,
    tokenize: bool,
    add_generation_prompt: bool,
    tools: Messages | None,
    tool_choice: object,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> object:
    """The prompt for a conversation, or for each of a list, as ids or as text."""
    for name, value in (("tokenize", tokenize), ("add_generation_prompt", add_generation_prompt)):
        if not isinstance(value, bool):
            raise must_be(name, "True or False", value)
    offered = read_tools(tools)
    shown = offered.values() if read_choice(tool_choice, offered).allowed else ()
    options: dict[str, Any] = {
        "tools": [tool.declaration for tool in shown],
        "chat_template_kwargs": chat_template_kwargs,
        "add_generation_prompt": add_generation_prompt,
    }

    def prompt(conversation: Messages) -> list[int] | str:
        if not add_generation_prompt:
            return (template.encode if tokenize else template.render)(conversation, **options)
        ids, _ = next_turn(template, conversation, **options)
        if tokenize:
            return ids
        # Where the template cannot turn reasoning off, `next_turn` adds an empty block of it.
        added = ids[len(template.encode(conversation, **options)) :]
        spelled = b"".join(template.tokenizer.token_to_bytes(token, True) for token in added)
        return template.render(conversation, **options) + spelled.decode()

    if are_many(messages):
        return map_conversations(prompt, messages)
    return prompt(with_files_read(messages))
