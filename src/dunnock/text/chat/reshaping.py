"""Reshaping a conversation that a chat template would refuse, or would drop a part of.

Whether a template takes some shape is found by rendering a small conversation of that shape.
A shape has a letter for each message: `s`ystem, `u`ser, `a`ssistant, `t`ool result, one `c`all,
two `C`alls, a call `w`ith text, an `e`mpty answer, and a user's text as a list of `p`arts.
"""

import hashlib
import re
from collections.abc import Callable
from itertools import groupby, pairwise, takewhile
from typing import Any

from dunnock.text.chat.dialect import as_users_text
from dunnock.text.chat.messages import Parts
from dunnock.text.tokenizer.vocabulary import Json

Takes = Callable[[str], bool]

_ROLES = {"s": "system", "u": "user", "p": "user", "t": "tool"}
_SYSTEM = ("system", "developer")
_MOST_SEARCHED = 128  # calls, for the one that a result answers
_FILLER = "..."  # for a turn that is missing; some templates refuse an empty one
# For two messages in a row, a shape that shows whether a template allows them.
_NEIGHBOURS = {
    "uu": "uu", "aa": "uaau", "ac": "uactau", "ca": "ucau", "cc": "ucctt", "cu": "ucu", "tu": "uctu"
}  # fmt: skip


def sample(shape: str) -> tuple[list[Json], list[str]]:
    """A conversation of this shape, and the words that its prompt must hold."""
    messages, words = [], list[str]()

    def word() -> str:
        words.append(f"sample{len(words)}x")
        return words[-1]

    for letter in shape:
        text = "" if letter in "cCe" else word()
        content = Parts([{"type": "text", "text": text}]) if letter == "p" else text
        message: Json = {"role": _ROLES.get(letter, "assistant"), "content": content}
        if letter in "cCw":
            functions = [
                {"name": "f", "arguments": {"x": word()}} for _ in range(1 + (letter == "C"))
            ]
            message["tool_calls"] = [{"type": "function", "function": f} for f in functions]
        messages.append(message)
    return with_short_ids(messages), words


def reshaped(messages: list[Json], takes: Takes) -> list[Json]:
    """`takes` is asked only about shapes that the conversation has. No text is lost."""
    if takes("u"):
        for step in (_system_placed, _results_placed, _one_call_a_turn, _text_kept, _alternating):
            messages = step(messages, takes)
    elif takes("p"):
        return [each | {"content": _as_parts(each["content"])} for each in messages]
    return messages


def with_short_ids(messages: list[Json]) -> list[Json]:
    """Give each call and its result an id of nine letters and digits, the same in every turn."""

    def short(given: object) -> str:
        if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:9]

    unanswered: list[str] = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = short(call.get("id") or (place, index))
            unanswered = [call["id"] for call in reversed(calls)]
        elif message["role"] == "tool":
            in_turn = unanswered.pop() if unanswered else None
            message["tool_call_id"] = short(message.get("tool_call_id") or in_turn)
    return messages


def with_turns_joined(messages: list[Json]) -> list[Json]:
    """Join the assistant's messages in a row that lead up to a call, as they are one turn."""
    found = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        calling = [at for at, each in enumerate(run, 1) if "tool_calls" in each]
        if role == "assistant" and calling:
            run[: calling[-1]] = [_joined(run[: calling[-1]])]
        found += run
    return found


def _system_placed(messages: list[Json], takes: Takes) -> list[Json]:
    """A late system message stays where it is, as a user's, so that the prefix cache still hits."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM, messages))
    rest = messages[len(leading) :]
    if any(message["role"] in _SYSTEM for message in rest) and not takes("uasu"):
        rest = [each | {"role": "user"} if each["role"] in _SYSTEM else each for each in rest]
    if len(leading) > 1 and not takes("ssu"):
        leading = [_joined(leading)]
    # Mistral Nemo writes the system message only where a user has the last word.
    shape = {"tool": "uct", "assistant": "ua"}.get(messages[-1]["role"], "u")
    if leading and not takes("s" + (shape if takes(shape) else "u")):
        count = int(bool(rest) and rest[0]["role"] == "user")
        return [_joined([*leading, *rest[:count]]) | {"role": "user"}, *rest[count:]]
    if not rest and not takes("s"):
        return [_joined(leading) | {"role": "user"}]
    return leading + rest


def _results_placed(messages: list[Json], takes: Takes) -> list[Json]:
    """A result with no call before it, as in a history that was trimmed, becomes a user's text."""
    before: Json = {"role": "system"}  # the last message that is not a result
    for message in messages:
        if message["role"] != "tool":
            before = message
        elif calls := before.get("tool_calls"):
            if not takes("uctt"):  # Gemma 4 fails on a result with no name and an unknown id
                message.setdefault("name", calls[0].get("function", calls[0])["name"])
        elif not takes({"user": "uta", "assistant": "uat"}.get(before["role"], "tau")):
            message |= as_users_text(message)
    return messages


def _text_kept(messages: list[Json], takes: Takes) -> list[Json]:
    """Some templates drop the text beside a call, and some refuse an answer with neither."""
    found = []
    for message in messages:
        if message["role"] == "assistant" and "tool_calls" not in message:
            if not message["content"] and message is not messages[-1] and not takes("ueu"):
                message["content"] = _FILLER
        elif "tool_calls" in message and str(message["content"]).strip() and _drops_text(takes):
            found += [message, _calling(*message.pop("tool_calls"))]
            continue
        found.append(message)
    return found


def _drops_text(takes: Takes) -> bool:
    return takes("uct") and not takes("uwt")


def _one_call_a_turn(messages: list[Json], takes: Takes) -> list[Json]:
    if all(len(message.get("tool_calls", ())) < 2 for message in messages) or takes("uCtt"):
        return messages
    found: list[Json] = []
    waiting: list[Json] = []  # calls, each of which goes before its result

    def place(call: Json) -> None:
        """The turn's first call stays in its message, beside the text and reasoning."""
        if found[-1].get("tool_calls") == []:
            found[-1]["tool_calls"] = [call]
        else:
            found.append(_calling(call))

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting[:_MOST_SEARCHED]]
            own = message.get("tool_call_id")
            place(waiting.pop(ids.index(own) if own in ids else 0))
        elif waiting:
            for call in waiting:
                place(call)
            waiting = []
        if len(message.get("tool_calls", ())) > 1:
            waiting, message["tool_calls"] = message["tool_calls"], []
        found.append(message)
    for call in waiting:
        place(call)
    return found


def _alternating(messages: list[Json], takes: Takes) -> list[Json]:
    """Where two messages may not be neighbours, join them or put a turn between them."""
    runs = [[messages[0]]]
    for before, message in pairwise(messages):
        pair = _letter(before) + _letter(message)
        if pair in _NEIGHBOURS and not takes(_NEIGHBOURS[pair]):
            if before["role"] == message["role"] and not ("c" in pair and _drops_text(takes)):
                runs[-1].append(message)
                continue
            if pair != "cc":
                role = "assistant" if message["role"] == "user" else "user"
                runs.append([{"role": role, "content": _FILLER}])
        runs.append([message])
    found = [_joined(run) for run in runs]
    first = sum(1 for _ in takewhile(lambda message: message["role"] in _SYSTEM, found))
    if first < len(found) and found[first]["role"] == "assistant":
        shape = "ctau" if "tool_calls" in found[first] else "au"
        if not takes(shape if any(message["role"] == "user" for message in found) else shape[0]):
            found.insert(first, {"role": "user", "content": _FILLER})
    return found


def _letter(message: Json) -> str:
    return "c" if "tool_calls" in message else str(message["role"][0])


def _calling(*calls: Json) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def _joined(messages: list[Json]) -> Json:
    """One message with the first one's role, and the text, reasoning and calls of all."""
    if len(messages) == 1:
        return messages[0]
    joined = {key: value for message in messages for key, value in message.items()}
    for key in joined.keys() & {"content", "reasoning_content", "thinking"}:
        joined[key] = "\n\n".join(str(each[key]) for each in messages if each.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return joined | {"role": messages[0]["role"]}


def _as_parts(content: Any) -> Parts:
    return content if isinstance(content, Parts) else Parts([{"type": "text", "text": content}])
