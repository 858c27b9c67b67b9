"""From the items of the Responses API's input to a chat's messages."""

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.server.encoding import Json
from dunnock.server.openai.response_tools import ResponseTools
from dunnock.server.recent import MAX_ENTRY_BYTES, Recent
from dunnock.warning import warn


def whole_input(given: object, previous: str | None, recent: Recent) -> list[Json]:
    """The conversation's items, with those that it only refers to filled in."""
    if given and isinstance(given, str):
        given = [{"role": "user", "content": given}]
    is_list = isinstance(given, list) and all(type(item) is dict for item in given)
    if not (isinstance(given, list) and is_list and (given or previous)):
        raise InvalidRequest("input must be text or a list of items, and not empty", param="input")
    size = 0

    def held(key: object, param: str) -> list[Json]:
        nonlocal size
        try:
            items, own = recent.find(str(key))
        except KeyError:
            why = f"{key!s:.80} is not among the recent responses that this server holds"
            way_out = "set store to false, and send the whole conversation as input"
            raise InvalidRequest(f"{why}; {way_out}", param=param) from None
        if (size := size + own) > MAX_ENTRY_BYTES:
            raise InvalidRequest(f"input refers to over {MAX_ENTRY_BYTES} bytes", param=param)
        return list(items)

    items = held(previous, "previous_response_id") if previous else []
    for item in given:
        is_reference = item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}
        items += held(item.get("id"), "input") if is_reference else [item]
    return items


def as_messages(items: list[Json], instructions: str | None, tools: ResponseTools) -> list[Json]:
    messages: list[Json] = []

    def answer(*later: str) -> Json:
        """The assistant message for the next item. A new one starts if it has any of `later`."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                answer("content")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if thought := _thought(item, index):
                    turn = answer("reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = thought
            case "function_call" | "custom_tool_call" as kind:
                is_custom = kind == "custom_tool_call"
                arguments = {"input": item.get("input")} if is_custom else item.get("arguments")
                function = {"name": tools.name_of(item), "arguments": arguments}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case kind if str(kind).startswith(("input_", "output_text")):
                why = f"input[{index}] has the type {shown(kind)}, which belongs in a message"
                raise InvalidRequest(why, param="input")
            case kind:
                warn(f"input items of type {kind!s:.64} are left out", "input")
    return _instructed(messages, instructions) if instructions else messages


def _instructed(messages: list[Json], instructions: str) -> list[Json]:
    """The input's own system message joins the instructions, as most models expect only one."""
    content: object = instructions
    match messages:
        case [{"role": "system" | "developer", "content": str(own)}, *rest]:
            content, messages = f"{instructions}\n\n{own}", rest
        case [{"role": "system" | "developer", "content": list(parts)}, *rest]:
            content, messages = [f"{instructions}\n", *parts], rest
    return [{"role": "system", "content": content}, *messages]


def _thought(item: Json, index: int) -> str:
    parts = item.get("content") or item.get("summary") or []
    try:
        return "\n".join(part["text"] for part in parts)
    except (TypeError, KeyError):
        raise InvalidRequest(f"input[{index}] has a part with no text", param="input") from None
