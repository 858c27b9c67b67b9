"""JSON data that comes from a caller."""

from collections.abc import Callable, Mapping
from typing import Any

from dunnock.checks import bad_param, valid_unicode

MAX_NESTING = 64


def plain(value: Any, param: str, depth: int = 0) -> Any:
    """A copy of `value` made of JSON's types alone, so that a template reaches no other object."""
    if depth > MAX_NESTING:
        raise bad_param(param)(f"{param} is nested over {MAX_NESTING} deep")
    if isinstance(value, str):
        return valid_unicode(f"a string in {param}", value, bad_param(param))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, param, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {plain(key, param): plain(item, param, depth + 1) for key, item in value.items()}
    raise bad_param(param)(f"{param} must be JSON data, but has a {type(value).__name__}")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data, with `change` applied to every string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return type(value)(map_strings(item, change) for item in value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return value
