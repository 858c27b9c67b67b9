"""The Responses API's kinds of tool, each offered to the model as plain functions."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.server.encoding import Json
from dunnock.text.tools.offers import read_tools
from dunnock.warning import warn

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """What the client knows a function as."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, which the model writes as the argument `input`


class ResponseTools:
    def __init__(self, given: object) -> None:
        given = [] if given is None else given
        if not isinstance(given, list):
            raise InvalidRequest("tools must be a list of objects", param="tools")
        entries = list(_entries(given))
        counts = Counter(origin.name for origin, _ in entries)
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}  # by the name that the model sees
        self._names: dict[tuple[str, str | None], str] = {}
        for origin, function in entries:
            name = origin.name
            if origin.namespace and counts[name] > 1:
                name = _qualified(origin.namespace, name)
            self.functions.append(function | {"name": name} if origin.namespace else function)
            self.origins[name], self._names[origin[:2]] = origin, name
        offered, unset = read_tools(self.functions), {"parameters": None, "strict": False}
        self.functions = [tool.declaration for tool in offered.values()]
        self.echo = [tool for tool in given if tool.get("type") in ("custom", "namespace")] + [
            {"type": "function", **unset, **tool.declaration["function"]}
            for name, tool in offered.items()
            if self.origins[name] == Origin(name)
        ]

    def name_of(self, item: Json) -> object:
        """The model's name for the tool of a call or of a `tool_choice`."""
        name, namespace = item.get("name"), item.get("namespace")
        return self._names.get((str(name), str(namespace) if namespace else None), name)


def _entries(tools: list[object], namespace: Json | None = None) -> Iterator[tuple[Origin, Json]]:
    for tool in tools:
        if not isinstance(tool, dict):
            raise InvalidRequest("tools must be a list of objects", param="tools")
        if tool.get("type") == "namespace" and not namespace and type(tool.get("tools")) is list:
            yield from _entries(tool["tools"], tool)
            continue
        is_custom = tool.get("type") == "custom"
        inner = tool.get("function")
        function = _custom(tool) if is_custom else inner if isinstance(inner, dict) else tool
        if namespace and (about := namespace.get("description")):
            own = function.get("description")
            function = function | {"description": f"{about}\n{own}" if own else str(about)}
        space = str(namespace.get("name")) if namespace else None
        yield Origin(str(function.get("name")), space, is_custom), function


def _custom(tool: Json) -> Json:
    about, form = str(tool.get("description") or ""), tool.get("format")
    if isinstance(form, dict) and (grammar := form.get("definition")):
        about += f"\nThe input must follow this {form.get('syntax') or 'lark'} grammar:\n{grammar}"
        warn("a custom tool's grammar is shown to the model, but is not enforced", "tools")
    return {"name": tool.get("name"), "description": about.strip(), "parameters": _TEXT_INPUT}


def _qualified(namespace: str, name: str) -> str:
    whole = f"{namespace}.{name}"
    return (
        whole if len(whole) <= 128 else hashlib.sha256(whole.encode()).hexdigest()[:8] + name[-99:]
    )
