"""From a request's bytes to its checked fields."""

import json
import json.scanner
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dunnock.checks import shown, valid_unicode
from dunnock.errors import InvalidRequest
from dunnock.server.errors import ApiError
from dunnock.stopping import heed_stop
from dunnock.text.chat.image_parts import image_bytes
from dunnock.warning import MAX_WARNINGS, warn

MAX_NESTING = 64
MAX_CONTAINERS = 500_000  # the garbage collector walks all of them while it holds the GIL
_MOST_FOR_C_PARSER = 100_000  # brackets and quotes, which it gets through in about 20 ms


def optional(description: str, **limits: Any) -> Any:
    """A field that is None by default."""
    return Field(None, description=description, **limits)


def _describe_other_fields(schema: dict[str, Any], fields: Any) -> None:
    for name, own in fields.aliases.items():
        schema["properties"][name] = {"description": f"Another name for `{own}`."}
    for name in sorted(fields.inert):
        schema["properties"][name] = {"description": "Accepted, and changes nothing."}
    for name, values in fields.neutral.items():
        only = " or ".join(map(json.dumps, values))
        outcome = "refused" if name in fields.refused else "ignored, with a warning"
        schema["properties"][name] = {"description": f"Any value but `{only}` is {outcome}."}


class Fields(BaseModel):
    """A JSON object. No string is read as a number, and no field is silently ignored."""

    model_config = ConfigDict(strict=True, frozen=True, json_schema_extra=_describe_other_fields)

    # Other engines' names for fields.
    aliases: ClassVar[dict[str, str]] = {}
    # Fields that change no result, whatever they hold.
    inert: ClassVar[frozenset[str]] = frozenset()
    # Features that the server lacks, each with the values that leave it off.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Those of them without which an answer is useless, each with the way out.
    refused: ClassVar[dict[str, str]] = {}
    # Fields that may need a grammar to be compiled.
    grammar_fields: ClassVar[tuple[str, ...]] = ()
    takes_images: ClassVar[bool] = False

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The fields, with other engines' forms of them put in ours. It may change `data`."""
        for name in cls.aliases:
            put(data, cls.aliases[name], data.pop(name, None), name)
        return data

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        fields, known = cls.translated(dict(data)), cls.model_fields

        def is_in_use(name: str) -> bool:
            return fields.get(name) not in (None, *cls.neutral.get(name, ()))

        for name in filter(is_in_use, cls.refused):
            raise InvalidRequest(f"{name} is not supported; {cls.refused[name]}", param=name)
        others = (name for name in fields if name not in known and name not in cls.inert)
        for name in islice(filter(is_in_use, others), MAX_WARNINGS):
            cause = "supported" if name in cls.neutral else "known"
            warn(f"the field {name:.64} is not {cause}, and has no effect", name[:64])
        return {name: _whole(value) for name, value in fields.items() if name in known}


def put(data: dict[str, Any], name: str, value: object, given_as: str) -> None:
    """Set a field to a value that came under another name, unless that value is null."""
    if value is not None:
        if data.get(name) not in (None, value):
            raise InvalidRequest(
                f"{given_as} and {name} disagree; give one of them", param=given_as
            )
        data[name] = value


class Body(Fields):
    model: str | None = optional("Any name will do when one model is loaded.")


class _PythonParser(json.JSONDecoder):
    """The standard library's parser in Python, which gives up the GIL as the one in C does not."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._containers = 0
        for name in ("parse_array", "parse_object"):
            setattr(self, name, partial(self._counted, getattr(self, name)))
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _counted(self, parse: Callable[..., object], *arguments: object) -> object:
        heed_stop()
        self._containers += 1
        if self._containers > MAX_CONTAINERS:
            raise InvalidRequest(f"the body has over {MAX_CONTAINERS} arrays and objects")
        return parse(*arguments)


R = TypeVar("R", bound=Fields)


def parse_json(body: bytes) -> object:
    is_heavy = sum(map(body.count, b'[{"')) > _MOST_FOR_C_PARSER
    try:
        return json.loads(
            body,
            cls=_PythonParser if is_heavy else None,
            object_pairs_hook=_without_repeats,
            # Each call into Python lets the C parser hand the GIL to a thread that waits for it.
            parse_int=lambda text: int(text),
            parse_float=lambda text: float(text),
        )
    except RecursionError:
        raise InvalidRequest(f"the body is nested over {MAX_NESTING} deep") from None
    except InvalidRequest:
        raise
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def read_body(schema: type[R], body: bytes, text_limit: int | None = None) -> R:
    """Raises `InvalidRequest`, with the field at fault as its `param`."""
    data = parse_json(body)
    # Some writers escape each slash of base64, or its line breaks.
    excess = len(body) - (text_limit or len(body))
    if excess > 0 and excess > image_bytes(data) * 17 // 16:
        why = f"the body is over the limit of {text_limit} bytes, even without its images"
        raise ApiError(413, "body_too_large", why)
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    _check_values(list(data), None)
    for name, value in data.items():
        _check_values([value], name[:64])
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise _first_fault(error) from None


def _whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 16 as 16.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {key: value for key, value in pairs}  # noqa: C416 (`dict` would hold the GIL)
    if len(found) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {shown(name)} twice in one object")
    return found


def _check_values(level: list[Any], param: str | None) -> None:
    """Refuse what Python's parser lets through, one level of nesting at a time."""
    where, refusal = param or "the body", partial(InvalidRequest, param=param)
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is list:
                below += value
            elif kind is dict:
                below += (*value, *value.values())
            elif kind is float and not math.isfinite(value):
                raise refusal(f"{where} has a number that is not finite")
            elif kind is str:
                valid_unicode(where, value, refusal)
        if not (level := below):
            return
    raise refusal(f"{where} is nested over {MAX_NESTING} deep")


def _first_fault(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_url=False)[0]
    if isinstance(own := fault.get("ctx", {}).get("error"), InvalidRequest):
        return own
    param, *inner = fault["loc"]
    where = f"{param}" + "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in inner)
    if fault["type"] == "missing":
        return InvalidRequest(f"{where} is required", param=str(param))
    why = fault["msg"].removeprefix("Value error, ")
    message = f"{where:.200}: {why[0].lower()}{why[1:]} (got {shown(fault['input'])})"
    return InvalidRequest(message, param=str(param))
