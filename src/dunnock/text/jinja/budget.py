"""Limits on the time and memory of one render, and forecasts of what an operation will cost.

A value's size is about the length of its text: a list that holds one string twice counts it twice.
"""

import re
import time
from collections.abc import ItemsView, KeysView, Mapping, Sequence, ValuesView
from string import Formatter
from typing import Any, NoReturn, TypeVar

from dunnock.errors import InvalidRequest

T = TypeVar("T")

MAX_SECONDS = 3.0
MAX_DEPTH = 100
_VALUE_SIZE, _VALUE_PER_INPUT = 1 << 20, 8
_TOTAL_SIZE, _TOTAL_PER_INPUT = 1 << 25, 128
_ITEM = 8  # the size of a place in a list
_MAX_BITS = 64
_COLLECTIONS = (list, tuple, set, dict, range, KeysView, ValuesView, ItemsView)

_WIDE = {"center", "ljust", "rjust", "zfill", "|center", "|batch", "|slice"}
_QUADRATIC = {"strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition", "|trim"}
# A width of four digits or more, or one that an argument supplies.
_WIDE_PERCENT = re.compile(r"[%)][-+ #_^.\d]*?(?:\*|\d{4})")
_WIDE_BRACES = re.compile(r"\{|\d{4}")


class RenderBudget:
    """Limits that grow with the size of `variables`, so that a long conversation fits too."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._inputs: dict[int, int] = {}  # sizes by id(), for values that outlive the render
        self._largest = 1 << 62
        given = self._measure(variables, 0, self._inputs)
        self._largest = _VALUE_SIZE + _VALUE_PER_INPUT * given
        self._left = _TOTAL_SIZE + _TOTAL_PER_INPUT * given
        self._deadline = time.monotonic() + MAX_SECONDS
        self._cpu_deadline = time.thread_time() + MAX_SECONDS

    def tick(self) -> None:
        """Stop a render that has had its time."""
        # The thread's own time decides, so a busy machine refuses nothing; it is slower to read.
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:
            _refuse(f"runs for over {MAX_SECONDS:g} seconds")

    def require(self, size: int) -> None:
        """Refuse a value of this size if it is too large."""
        if size > self._largest:
            _refuse(f"makes a value of over {self._largest} characters")

    def size(self, value: object) -> int:
        """The size of a value, which must not be too large."""
        return self._measure(value, 0, None)

    def charge(self, value: T) -> T:
        """Account for a value that the template has just made, and pass it on."""
        self.tick()
        if id(value) not in self._inputs:
            self._spend(self.size(value))
        return value

    def charge_slice(self, value: T) -> T:
        """A list's slice shares its items. gpt-oss's template slices the messages at every call."""
        if not isinstance(value, list):
            return self.charge(value)
        self.tick()
        self._spend(_ITEM * len(value))
        return value

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            _refuse("uses too much memory")

    def _measure(self, value: Any, depth: int, record: dict[int, int] | None) -> int:
        if isinstance(value, str):
            size = len(value)
        elif id(value) in self._inputs:
            return self._inputs[id(value)]
        elif isinstance(value, int):
            if record is None and value.bit_length() > _MAX_BITS:
                _refuse(f"makes a number of over {_MAX_BITS} bits")
            size = 1
        elif isinstance(value, _COLLECTIONS):
            if depth > MAX_DEPTH:
                _refuse(f"nests values over {MAX_DEPTH} deep")
            size = _ITEM * len(value)
            items = [*value, *value.values()] if isinstance(value, dict) else value
            for item in () if isinstance(value, range) else items:
                self.require(size)
                size += self._measure(item, depth + 1, record)
        elif isinstance(owner := getattr(value, "__self__", None), str):
            size = len(owner)  # a method of Markup prints its string
        else:
            return _ITEM
        self.require(size)
        if record is not None:
            record[id(value)] = size
        return size


def forecast_operator(budget: RenderBudget, operator: str, left: Any, right: Any) -> None:
    """Refuse `left operator right` if its result could be too large."""
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(times, int):
                budget.require(budget.size(repeated) * times)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        if abs(left) > 1 and right > _MAX_BITS:
            _refuse(f"makes a number of over {_MAX_BITS} bits")
    elif operator == "%" and isinstance(left, str):
        _forecast_format(budget, left, right)


def forecast_call(
    budget: RenderBudget, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Refuse a method, or a filter (`|name`), of `subject` if it could take too much."""
    budget.tick()
    values = [*args, *kwargs.values()]
    budget.size(values)  # a macro can pass all of its arguments on as one
    if not values:
        return
    # The widest that an argument can be, as a count or as text.
    widest = max(abs(value) if isinstance(value, int) else budget.size(value) for value in values)
    if name in ("replace", "|replace"):
        old = str(args[0]) if args else ""
        new = len(str(args[1] if len(args) > 1 else kwargs.get("new")))
        budget.require(str(subject).count(old) * new)
    elif name == "join" and isinstance(subject, str):
        budget.require(len(values[0]) * len(subject))
    elif name in ("|join", "|sort", "|groupby"):
        budget.require(len(subject) * widest)
    elif name == "|sum":  # given a list to start from, it copies the total for each item
        budget.require(len(subject) * (budget.size(subject) + widest) // 256)
    elif name in ("|indent", "expandtabs"):
        budget.require((len(str(subject).replace("\t", "\n").splitlines()) + 1) * widest)
    elif name in ("|tojson", "|round"):
        budget.require(widest * 1024)
    elif name in _WIDE:
        budget.require(widest * _ITEM)
    elif name in _QUADRATIC and isinstance(subject, str):
        budget.require(len(subject) * budget.size(values[0]) // 256)
    elif name in ("format", "|format", "_strftime_now"):
        pattern = values[0] if name == "_strftime_now" else subject
        _forecast_format(budget, str(pattern), values, braces=name == "format")


def _forecast_format(
    budget: RenderBudget, pattern: str, values: object, braces: bool = False
) -> None:
    fields = pattern.count("%") + pattern.count("{")
    budget.require(fields * (budget.size(values) + 1000) // 4 + len(pattern) * 64)
    if braces:
        wide = any(_WIDE_BRACES.search(spec or "") for _, _, spec, _ in Formatter().parse(pattern))
    else:
        wide = bool(_WIDE_PERCENT.search(pattern))
    if wide:
        _refuse("pads a value to a width of 1000 or more")


def _refuse(what: str) -> NoReturn:
    raise InvalidRequest(f"the chat template {what} on these messages", param="messages")
