"""From a request's bytes to its checked fields."""

import json
import math
from collections import Counter
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dunnock.checks import shown
from dunnock.errors import InvalidRequest

MAX_NESTING = 64


def _describe_idle_fields(schema: dict[str, Any], fields: Any) -> None:
    for name in sorted(fields.inert):
        schema["properties"][name] = {"description": "Accepted, and changes nothing."}
    for name, values in fields.neutral.items():
        only = {"enum": [*values, None], "description": "Other values are not supported."}
        schema["properties"][name] = only


class Fields(BaseModel):
    """A JSON object. No text is read as a number, and no field is passed over in silence."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, json_schema_extra=_describe_idle_fields
    )

    # Fields that change no result, whatever they hold.
    inert: ClassVar[frozenset[str]] = frozenset()
    # Features that the server lacks, each with the values that leave it off.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that may need a grammar to be compiled.
    grammar_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        for name, value in data.items():
            if name in known or name in cls.inert or value is None:
                continue
            if name not in cls.neutral:
                raise _Unsupported(name, f"the field {shown(name)} is not supported")
            if value not in cls.neutral[name]:
                allowed = " or ".join(map(json.dumps, cls.neutral[name]))
                raise _Unsupported(name, f"{name} is not supported, except as {allowed}")
        return {name: _whole(value) for name, value in data.items() if name in known}


class Body(Fields):
    model: str | None = Field(None, description="Any name will do when one model is loaded.")


class _Unsupported(Exception):
    """Not a ValueError, so that it passes through pydantic as it is."""


R = TypeVar("R", bound=Fields)


def read_body(schema: type[R], body: bytes) -> R:
    """Raises `InvalidRequest`, with the field at fault as its `param`."""
    try:
        data = json.loads(body, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InvalidRequest(f"the body is nested over {MAX_NESTING} deep") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    _check_values(list(data), None)
    for name, value in data.items():
        _check_values([value], name[:64])
    try:
        return schema.model_validate(data)
    except _Unsupported as error:
        name, message = error.args
        raise InvalidRequest(message, param=name[:64]) from None
    except ValidationError as error:
        raise _first_fault(error) from None


def _whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 16 as 16.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {shown(name)} twice in one object")
    return found


def _check_values(level: list[Any], param: str | None) -> None:
    """Refuse what Python's parser lets through, one level of nesting at a time."""
    where = param or "the body"
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is list:
                below += value
            elif kind is dict:
                below += (*value, *value.values())
            elif kind is float and not math.isfinite(value):
                raise InvalidRequest(f"{where} has a number that is not finite", param=param)
            elif kind is str and not value.isascii():
                try:
                    value.encode()
                except UnicodeEncodeError:
                    why = f"{where} has a lone surrogate, which is not valid Unicode"
                    raise InvalidRequest(why, param=param) from None
        if not (level := below):
            return
    raise InvalidRequest(f"{where} is nested over {MAX_NESTING} deep", param=param)


def _first_fault(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_url=False)[0]
    param, *inner = fault["loc"]
    where = f"{param}" + "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in inner)
    if fault["type"] == "missing":
        return InvalidRequest(f"{where} is required", param=str(param))
    why = fault["msg"].removeprefix("Value error, ")
    message = f"{where:.200}: {why[0].lower()}{why[1:]} (got {shown(fault['input'])})"
    return InvalidRequest(message, param=str(param))
