import json
from functools import cache
from typing import Literal

import jsonschema
import pytest
from openai import types
from openai.types import chat, responses
from pydantic import BaseModel, TypeAdapter

from dunnock import LLM
from tests.server.serving import serving
from tests.tiny import tiny_model


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="package")
def served(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture(scope="package")
def llm(folder):
    """The same model with no server around it."""
    with LLM(folder, backend="reference") as llm:
        yield llm


class _ErrorResponse(BaseModel):
    error: types.ErrorObject


class _ModelList(BaseModel):
    object: Literal["list"]
    data: list[types.Model]


# By their names in OpenAI's specification, from which the client's types are generated.
_TYPES = {
    "CreateChatCompletionResponse": chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": chat.ChatCompletionChunk,
    "CreateCompletionResponse": types.Completion,
    "CreateEmbeddingResponse": types.CreateEmbeddingResponse,
    "ErrorResponse": _ErrorResponse,
    "ListModelsResponse": _ModelList,
    "Response": responses.Response,
    "ResponseFailedEvent": responses.ResponseFailedEvent,
    "ResponseStreamEvent": responses.ResponseStreamEvent,
}


@cache
def _adapter(name):
    return TypeAdapter(_TYPES[name])


@pytest.fixture(
    scope="package", params=["client", pytest.param("specification", marks=pytest.mark.heavy)]
)
def conforms(request):
    """Checks a value against the `openai` package's type, and then against the specification."""
    if request.param == "client":
        return lambda value, name: _adapter(name).validate_json(json.dumps(value), strict=True)

    def with_nulls(node):  # the file mixes OpenAPI 3.0's `nullable` into 3.1
        nullable = node.get("nullable") is True
        return {"anyOf": [node, {"type": "null"}]} if nullable else node

    path = request.getfixturevalue("shared_data") / "openai-openapi.json"
    components = json.loads(path.read_bytes(), object_hook=with_nulls)["components"]

    def conforms(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return conforms
