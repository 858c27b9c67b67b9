import json

import jsonschema
import pytest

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


@pytest.fixture(scope="package")
def conforms(shared_data):
    """Checks a value against a schema of OpenAI's specification."""

    def with_nulls(node):  # the file mixes OpenAPI 3.0's `nullable` into 3.1
        nullable = node.get("nullable") is True
        return {"anyOf": [node, {"type": "null"}]} if nullable else node

    text = (shared_data / "openai-openapi.json").read_text(encoding="utf-8")
    components = json.loads(text, object_hook=with_nulls)["components"]

    def conforms(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return conforms
