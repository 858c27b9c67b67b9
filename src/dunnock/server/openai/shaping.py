"""The fields for tools, reasoning and structured output, which several routes share."""

from typing import Annotated, Any

from pydantic import SkipValidation, WithJsonSchema

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.server.answers import Effort, with_effort
from dunnock.server.body import Fields, optional
from dunnock.server.encoding import Json
from dunnock.warning import warn

_TOOL = {
    "type": "object",
    "anyOf": [{"required": ["function"]}, {"required": ["name"]}],
}
# `read_tools` and `read_choice` check them.
Tools = SkipValidation[list[Annotated[dict[str, Any], WithJsonSchema(_TOOL)]] | None]

_FORMAT_KEYS = {"type", "name", "description", "schema", "strict"}
_SCHEMA_KEYS = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def schema_of(form: Json | None, param: str) -> Json | None:
    """The JSON Schema that a `response_format` or `text.format` asks for. None for free text."""
    if form is None:
        return None
    inner = form.get("json_schema") or {}
    if not isinstance(inner, dict):
        raise InvalidRequest(f"{param}.json_schema must be an object", param=param)
    found = {key: value for key, value in (form | inner).items() if value is not None}
    if "schema" not in found and inner.keys() & _SCHEMA_KEYS and inner.get("type") != "json_schema":
        # This is the schema itself, with no wrapper.
        return {key: value for key, value in inner.items() if key not in ("name", "strict")}
    if others := found.keys() - _FORMAT_KEYS - {"json_schema"}:
        if "schema" not in found:
            why = f"{param} has the field {shown(min(others))}; a schema goes under the key schema"
            raise InvalidRequest(why, param=param)
        warn(f"the field {min(others):.64} of {param} is not known, and has no effect", param)
    kind, schema = form.get("type"), found.get("schema")
    if kind == "text" and schema is None:
        return None
    if kind == "json_object" and schema is None:
        return {"type": "object"}
    if kind not in ("json_schema", "json_object"):
        why = f"{param} needs the type json_schema, json_object, or text with no schema"
        raise InvalidRequest(why, param=param)
    if not isinstance(schema, dict):
        raise InvalidRequest(f"{param} needs a schema, which is a JSON object", param=param)
    return schema


class TurnFields(Fields):
    tools: Tools = optional("Functions that the model may call.")
    tool_choice: SkipValidation[str | Json | None] = optional(
        "`auto`, `none`, `required` or a function."
    )
    parallel_tool_calls: bool | None = optional("If false, one call at most.")
    chat_template_kwargs: Json | None = optional("Variables for the model's own chat template.")

    def turn_options(self, llm: AsyncLLM, effort: Effort | None, param: str) -> Json:
        """For `chat_request`."""
        options = {name: getattr(self, name) for name in TurnFields.model_fields}
        variables = with_effort(self.chat_template_kwargs, llm, effort, param)
        return options | {"chat_template_kwargs": variables}
