"""The OpenAPI document, made from the schemas that check requests, and a page that shows it."""

import inspect
import json
import re
from collections.abc import Sequence
from html import escape
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from dunnock.server.encoding import Json
from dunnock.server.route import Route

# The page has no script and fetches nothing, so it works offline and no third party sees a key.
PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"

_SCHEMAS = "#/components/schemas/"
_STYLE = (
    ":root{color-scheme:light dark}body{font:16px/1.5 system-ui;max-width:62rem;margin:auto;"
    "padding:1rem}table{border-collapse:collapse;width:100%}td,th{border-top:1px solid #8886;"
    "padding:.3rem .6rem .3rem 0;text-align:left;vertical-align:top}h2{margin-top:2.5rem}"
)


def document(routes: Sequence[Route], *, needs_key: bool) -> Json:
    bodies = list(dict.fromkeys(route.schema for route in routes if route.method != "GET"))
    _, found = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=_SCHEMAS + "{model}"
    )
    paths: Json = {}
    for route in routes:
        operation = _operation(route)
        if needs_key and route.path != "/health":
            operation["security"] = [{"key": []}]
        paths.setdefault(route.path.replace(":path}", "}"), {})[route.method.lower()] = operation
    metrics = {"200": {"description": "Prometheus's text format", "content": {"text/plain": {}}}}
    paths["/metrics"] = {"get": {"summary": "Give the metrics.", "responses": metrics}}
    if needs_key:
        paths["/metrics"]["get"]["security"] = [{"key": []}]
    keys = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "dunnock", "version": version("dunnock")},
        "paths": paths,
        "components": {"schemas": found["$defs"], "securitySchemes": keys},
    }


def _operation(route: Route) -> Json:
    replies: Json = {"application/json": {"schema": {"type": ["object", "array"]}}}
    if "stream" in route.schema.model_fields:
        replies[route.dialect.stream_type] = {}
    error = {"application/json": {"schema": route.dialect.error_schema}}
    operation: Json = {
        "summary": inspect.getdoc(route.handle),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ],
        "responses": {
            "200": {"description": "The reply", "content": replies},
            "default": {"description": "An error", "content": error},
        },
    }
    if route.method != "GET":
        body = {"application/json": {"schema": {"$ref": _SCHEMAS + route.schema.__name__}}}
        operation["requestBody"] = {"required": True, "content": body}
    return operation


def page(document: Json) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>dunnock API</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        '<h1>dunnock API</h1><p>For programs: <a href="openapi.json">openapi.json</a>.</p>',
    ]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            parts += [f"<h2>{method.upper()} {escape(path)}</h2><p>{_prose(operation['summary'])}"]
            if body := operation.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].removeprefix(_SCHEMAS)
                parts.append(_table(document["components"]["schemas"][name]))
    return "\n".join(parts)


def _table(schema: Json) -> str:
    required, fields = schema.get("required", ()), schema["properties"]
    rows = [
        f"<tr><td><code>{escape(name)}</code>{' (required)' if name in required else ''}"
        f"<td>{escape(_kind(fields[name]))}<td>{_prose(fields[name].get('description', ''))}"
        for name in sorted(fields, key=lambda name: name not in required)
    ]
    return "\n".join(["<table><tr><th>Field<th>Takes<th>Meaning", *rows, "</table>"])


def _kind(schema: Json) -> str:
    if "anyOf" in schema:
        return " or ".join(_kind(each) for each in schema["anyOf"] if each != {"type": "null"})
    if "enum" in schema:
        return " or ".join(json.dumps(value) for value in schema["enum"] if value is not None)
    if "items" in schema:
        return f"list of {_kind(schema['items'])}"
    kind = schema.get("type", "object" if "$ref" in schema else "anything")
    return f"{kind} up to {schema['maximum']}" if "maximum" in schema else str(kind)


def _prose(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(text))
