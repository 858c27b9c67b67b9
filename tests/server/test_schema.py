"""Requests that schemathesis makes from the OpenAPI document, valid or not."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from dunnock.server.routes import ROUTES
from tests.pooling.folders import classifier, embedder
from tests.server.serving import HELLO, PATIENCE, serving

pytestmark = pytest.mark.heavy

# A random body seldom gets past the first check, so its fields are also tried in a good one.
GOOD = {
    "messages": HELLO,
    "prompt": "Hello",
    "input": "Hello",
    "text_1": "Hello",
    "text_2": "world",
    "query": "Hello",
    "documents": ["world"],
    "tokens": [5],
}


@pytest.fixture(scope="module")
def served(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("schema")
    folders = {
        "chat": folder,
        "embedder": embedder(root / "embedder"),
        "reranker": classifier(root / "reranker", "s"),
        "labeller": classifier(root / "labeller", "abc"),
    }
    with serving(folders, {"max_model_len": 32}) as served:
        yield served


@pytest.fixture(scope="module")
def schema(served):
    import schemathesis

    schema = schemathesis.openapi.from_dict(served.http.get("/openapi.json").json())
    schema.validate()
    return schema


@pytest.fixture(scope="module")
def session():
    import requests

    with requests.Session() as session:
        session.trust_env = False  # no proxy
        yield session


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_no_request_is_a_server_error_or_gets_an_undocumented_reply(served, schema, session, route):
    from schemathesis import GenerationMode, checks

    operation = schema[route.path.replace(":path}", "}")][route.method]
    modes = list(GenerationMode) if route.method != "GET" else [GenerationMode.POSITIVE]
    good = {name: value for name, value in GOOD.items() if name in route.schema.model_fields}
    if route.path == "/tokenize":
        del good["messages"]
    if "keep_alive" in route.schema.model_fields or route.path.endswith("/messages"):
        good |= {"model": "chat"}

    def send(case):
        reply = case.call(base_url=served.server.url, session=session, timeout=PATIENCE)
        assert reply.status_code < 500, reply.text
        if "text/event-stream" in reply.headers["content-type"][0]:
            assert 'data: {"error"' not in reply.text
            assert "event: error" not in reply.text
        elif "ndjson" in reply.headers["content-type"][0]:
            assert '\n{"error"' not in "\n" + reply.text
        else:
            case.validate_response(reply, checks=[checks.response_schema_conformance])

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=20,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    def fuzz(case):
        send(case)
        if isinstance(case.body, dict):
            for name, value in case.body.items():
                send(operation.Case(body=good | {name: value}, media_type="application/json"))

    fuzz()
    assert served.http.get("/health").status_code == 200
