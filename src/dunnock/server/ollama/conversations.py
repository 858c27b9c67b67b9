"""From Ollama's messages to a chat's, and dropping the oldest of them as Ollama does."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, pairwise

from dunnock.errors import InvalidRequest
from dunnock.formats.pictures import MAX_IMAGES
from dunnock.server.encoding import Json
from dunnock.stopping import heed_stop
from dunnock.text.chat.messages import MAX_MESSAGES
from dunnock.warning import warn

_KEPT_KEYS = ("role", "content", "images", "thinking", "tool_calls", "tool_call_id")


def as_messages(given: object) -> list[Json]:
    """A tool's result may have neither an id nor a name. It then answers the next open call."""
    if not isinstance(given, list) or not all(type(each) is dict for each in given):
        raise InvalidRequest("messages must be a list of objects", param="messages")
    messages: list[Json] = []
    unanswered: list[Json] = []
    for index, own in enumerate(given[: MAX_MESSAGES + 1]):  # the template refuses so many
        own = {key.lower(): value for key, value in own.items() if value}
        message: Json = {"content": ""} | {key: own[key] for key in _KEPT_KEYS if key in own}
        message["role"] = str(own.get("role")).lower()
        if isinstance(calls := own.get("tool_calls"), list):
            message["tool_calls"] = [
                _call(call, f"call_{index}_{i}") for i, call in enumerate(calls)
            ]
            unanswered = message["tool_calls"][:128]
        elif message["role"] == "tool":
            message |= _origin(own, unanswered)
        messages.append(message)
    return messages


def with_latest_images(messages: list[Json]) -> list[Json]:
    """A client sends its whole history, which in time has more images than a request may."""
    kept, count = list[Json](), 0
    for message in reversed(messages):
        count += len(images) if isinstance(images := message.get("images"), list) else 0
        if count > MAX_IMAGES and kept and images:
            warn(f"only the latest {MAX_IMAGES} images are shown to the model", "messages")
            message = message | {"images": []}
        kept.append(message)
    return kept[::-1]


def _call(call: object, spare_id: str) -> Json:
    match call:
        case {"function": {"name": str(name), **others}, **beside}:
            function = {"name": name, "arguments": others.get("arguments")}
            return {"id": beside.get("id") or spare_id, "type": "function", "function": function}
    raise InvalidRequest("each of tool_calls needs a function with a name", param="messages")


def _origin(result: Json, unanswered: list[Json]) -> Json:
    """The id and name of the call that a result answers, which leaves `unanswered`."""
    name = result.get("tool_name", result.get("name"))

    def distance(call: Json) -> tuple[bool, bool]:
        return call["id"] != result.get("tool_call_id"), call["function"]["name"] != name

    if not unanswered:
        return {"name": name} if name else {}
    unanswered.remove(call := min(unanswered, key=distance))
    return {"tool_call_id": call["id"], "name": call["function"]["name"]}


def shortened(
    messages: list[Json], length_of: Callable[[list[Json]], int], most: int
) -> list[Json]:
    """The system messages, and the latest others that fit in `most` tokens, or else the last turn.

    An answer keeps the question that led to it, however many calls lie between them. A new start is
    computed afresh, so it moves in strides of about a quarter of the context.
    """
    ends = list(
        accumulate(
            len(str(each["content"]))
            + len(str(each.get("tool_calls", "")))
            + most * ("images" in each)  # an image is a stride by itself
            for each in messages
        )
    )
    starts = [
        at for at, each in enumerate(messages) if at and each["role"] in ("user", "assistant")
    ]
    strides = (
        at for old, at in pairwise([1, *starts]) if ends[at - 1] // most > ends[old - 1] // most
    )
    cuts = sorted({*strides, *starts[-1:]})

    def kept(cut: int) -> list[Json]:
        asked = next((at for at in range(cut, -1, -1) if messages[at]["role"] == "user"), None)
        return [
            m for at, m in enumerate(messages) if at >= cut or at == asked or m["role"] == "system"
        ]

    def fits(cut: int) -> bool:
        heed_stop()
        return length_of(kept(cut)) <= most

    if not cuts:
        return messages
    found = kept(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])
    if len(found) < len(messages):
        why = f"the context is full, so {len(messages) - len(found)} earlier messages are left out"
        warn(f"{why}; truncate: false refuses instead", "messages", kind="truncated messages")
    return found
