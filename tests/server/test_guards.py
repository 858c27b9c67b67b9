import logging

import jsonschema
import openai
import pytest

from dunnock.errors import InvalidRequest
from dunnock.server.body import Body
from dunnock.server.route import ApiDialect, Route, Stream
from dunnock.server.routes import ROUTES
from dunnock.server.settings import ServerSettings
from tests.server.serving import CHAT, HELLO, JSON, TEXT, error_of, serving, until

KEY = "sesame-123"
BEARER = {"authorization": f"Bearer {KEY}"}
SITE = "https://app.example"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization",
}


@pytest.fixture(scope="module")
def guarded(folder):
    settings = {"cors_origins": ["https://App.example/"], "allowed_hosts": ["LLM.example"]}
    with serving(folder, api_key=KEY, max_body_bytes=1000, **settings) as served:
        yield served


def test_the_key_guards_everything_but_health(guarded):
    others = [("GET", path) for path in ("/metrics", "/docs", "/openapi.json", "/", "/health/x")]
    for method, path in [(route.method, route.path) for route in ROUTES] + others:
        for header in ("", KEY, f"Bearer {KEY}x", "Bearer", "Basic ?", b"Bearer \xff"):
            reply = guarded.http.request(method, path, headers={"authorization": header})
            if path == "/health":
                assert reply.json() == {"status": "ok"}
            elif path.startswith("/api/") or "/messages" in path:
                assert reply.status_code == 401 and "API key" in reply.text
            else:
                assert error_of(reply, 401)["code"] == "invalid_api_key"
    assert guarded.client.models.list().data[0].id == "tiny"
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()


def test_a_route_is_framed_and_refused_in_its_own_dialect(folder, monkeypatch):
    async def lines():
        yield "first\n"
        raise InvalidRequest("too late")

    async def handle(body, exchange):
        """Stream a line."""
        return Stream(lines(), lambda: None)

    dialect = ApiDialect(lambda e: {"why": e.code}, {}, "application/x-ndjson", lambda e: f"{e}\n")
    routes = (*ROUTES, Route(dialect, "POST", "/lines", Body, handle))
    monkeypatch.setattr("dunnock.server.app.ROUTES", routes)
    with serving(folder, api_key=KEY) as served:
        assert served.http.post("/lines", json={}).json() == {"why": "invalid_api_key"}
        served.http.headers.update(BEARER)
        assert served.http.get("/lines").json() == {"why": "method_not_allowed"}
        assert served.http.post("/lines", json=[]).json() == {"why": "invalid_request"}
        reply = served.http.post("/lines", json={})
        assert reply.headers["content-type"].startswith("application/x-ndjson")
        assert reply.text == "first\ntoo late\n"


def test_a_browser_opens_the_page_with_the_key_as_its_password(guarded):
    assert guarded.http.get("/docs").headers["www-authenticate"].startswith("Basic")
    page = guarded.http.get("/docs", auth=("", KEY))
    assert "<code>top_logprobs</code>" in page.text
    assert not any(text in page.text for text in (KEY, "<script", "//"))
    error_of(guarded.http.post("/tokenize", json={"prompt": "a"}, auth=("", KEY)), 401)


def test_the_openapi_document_agrees_with_the_server(served):
    document = served.http.get("/openapi.json").json()
    assert len(document["paths"]) == len(ROUTES) + 1
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    for change in (
        {"stop": "a", "user": "me", "tools": [], "seed": None},
        {"stream_options": {"include_usage": True, "include_obfuscation": False}},
        {"tools": [{}]},
        {"stop": 1},
        {"messages": [{"content": "Hi"}]},
        {"logprobs": True, "top_logprobs": 21},
        {"other": 1},
    ):
        body = {"messages": HELLO, "max_tokens": 1, **change}
        assert validator.is_valid(body) == served.http.post(CHAT, json=body).is_success, change


def test_the_host_header_must_name_this_machine(served, guarded):
    for host in ("localhost", "LocalHost:8000", "127.0.0.1:1", "[::1]:8000"):
        assert served.http.get("/health", headers={"host": host}).status_code == 200
    for host in ("llm.example", "localhost.example", "127.0.0.1.example", "a@localhost", "[", ""):
        reply = served.http.get("/v1/models", headers={"host": host})
        assert error_of(reply, 400)["code"] == "invalid_host"
    assert guarded.http.get("/health", headers={"host": "llm.example:443"}).status_code == 200


def test_cors_is_off_until_an_origin_is_named(served, guarded):
    def allowed(server, origin):
        reply = server.http.options(CHAT, headers={"origin": origin, **PREFLIGHT})
        return reply.headers.get("access-control-allow-origin")

    assert allowed(served, SITE) is allowed(guarded, "https://other.example") is None
    assert allowed(guarded, SITE) == SITE
    refused = guarded.http.get("/v1/models", headers={"origin": SITE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, SITE)


@pytest.mark.parametrize(
    "kind",
    ["", "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"],
)
def test_a_form_cannot_drive_the_server(served, kind):
    reply = served.http.post(TEXT, content=b'{"prompt": "a"}', headers={"content-type": kind})
    assert "Content-Type: application/json" in error_of(reply, 400)["message"]


def test_a_large_body_is_a_413_declared_or_not(guarded):
    def post(content):
        return guarded.http.post("/tokenize", content=content, headers=JSON | BEARER)

    body = b'{"prompt": "a"}'.ljust(1000)
    assert post(body).status_code == post(iter([body])).status_code == 200
    for content in (body + b" ", iter([body, b" "]), body * 5000):
        assert "1000 bytes" in error_of(post(content), 413)["message"]


def test_a_body_that_is_too_large_is_refused_unsent(served):
    with served.send_bytes(TEXT, b"", f"Content-Length: {4 * 2**20 + 1}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_logs_carry_the_request_id_and_none_of_the_text(served, caplog, monkeypatch):
    def fail(*arguments):
        raise KeyError(secret)

    secret = "rosebud"
    caplog.set_level(logging.DEBUG, "dunnock")
    good = served.http.post(f"{TEXT}?q={secret}", json={"prompt": secret, "model": secret})
    assert good.json()["id"] == f"cmpl-{good.headers['x-request-id']}"
    replies = [good, served.http.get(f"/no%0Aroute?{secret}")]
    replies.append(served.http.post(TEXT, json={"seed": secret}))
    monkeypatch.setattr("dunnock.server.openai.tokens.encode_prompt", fail)
    replies.append(served.http.post("/tokenize", json={"prompt": secret}))
    assert error_of(replies[-1], 500)["type"] == "server_error"
    for reply, route in zip(replies, (TEXT, "/no%0Aroute", TEXT, "/tokenize"), strict=True):
        line = f"{reply.headers['x-request-id']} {route} {reply.status_code}"
        until(lambda line=line: line in caplog.text)
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + served.http.get("/metrics").text


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": ""},
        {"api_key": "two words"},
        {"port": 65536},
        {"max_body_bytes": 0},
        {"cors_origins": ["example.com"]},
        {"cors_origins": ["https://example.com/page"]},
        {"allowed_hosts": ["https://example.com"]},
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_is_refused(settings):
    with pytest.raises(InvalidRequest):
        ServerSettings(**settings)
