"""The columns that the output adds, and what an answer puts in them."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain, count
from typing import Any, NamedTuple

from dunnock.jobs.lines import folded
from dunnock.sampling.params import SamplingParams

# Under any of these, an answer may hold more than the listed properties, or be no object at all.
_OPENING = (
    *("additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("allOf", "anyOf", "oneOf", "nullable", "$ref", "enum", "const"),
)


class Answer(NamedTuple):
    text: str | None = None
    probability: float | None = None  # among the choices, if there are any
    error: str | None = None  # why there is no text


class AddedColumns:
    """A column for each field or for the whole answer, then the probability, then the error."""

    def __init__(self, params: SamplingParams, taken: Iterable[str]) -> None:
        self._is_json = params.json_schema is not None
        self._has_probability = params.choices is not None
        self._fields, self._has_whole = _fields(params.json_schema or {})
        wanted = [*self._fields, *["answer"] * self._has_whole]
        wanted += [*["probability"] * self._has_probability, "error"]
        self.names = list(map(Names(taken).claim, wanted))
        self.renamed = [pair for pair in zip(wanted, self.names, strict=True) if pair[0] != pair[1]]

    def values(self, answer: Answer) -> list[Any]:
        """One for each name, as JSON would hold it."""
        whole = json.loads(answer.text) if self._is_json and answer.text else answer.text
        values = [whole.get(name) if isinstance(whole, dict) else None for name in self._fields]
        values += [whole] * self._has_whole + [answer.probability] * self._has_probability
        return [*values, answer.error]


def _fields(schema: Mapping[str, Any]) -> tuple[list[str], bool]:
    """The schema's properties, and whether an answer needs a column for the whole of it too."""
    match str(schema.get("$ref")).split("/"):
        case ["#", group, name] if isinstance(named := schema.get(group), dict):
            if isinstance(named.get(name), dict) and "properties" not in schema:
                schema = named[name]
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or not properties:
        return [], True
    fields = [*dict.fromkeys(chain(properties, required or ()))]
    is_open = any(schema.get(key, False) is not False for key in _OPENING)
    return fields, is_open or schema.get("type", "object") != "object"


class Names:
    """Gives out names for columns, which differ from all earlier ones in any letter case."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(folded, taken))

    def claim(self, wanted: str) -> str:
        numbered = (f"{wanted}_{number}" for number in count(2))
        name = next(each for each in chain([wanted], numbered) if folded(each) not in self._taken)
        self._taken.add(folded(name))
        return name


def as_text(value: Any) -> str:
    """A JSON value in a cell or a prompt."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
