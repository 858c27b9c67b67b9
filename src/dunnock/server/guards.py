"""What a request passes before it reaches a route, as plain ASGI middleware."""

import base64
import binascii
import hashlib
import hmac
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dunnock.server.errors import ApiError
from dunnock.server.metrics import Metrics
from dunnock.server.route import ApiDialect
from dunnock.server.settings import ServerSettings, host_name, is_loopback
from dunnock.server.transport import RECORD, Record, send_error
from dunnock.server.web_page import password_page

_log = logging.getLogger(__name__)
# How a container names the machine that it runs on. No site can own a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_LARGEST_BODIES = 8
_PAGES = ("/", "/docs")
_POLLED_PATHS = ("/engine", "/health", "/metrics", "/api/ps", "/api/version")


def logged(app: ASGIApp, metrics: Metrics, dialect_of: Callable[[str], ApiDialect]) -> ASGIApp:
    """Gives each request its record, a line in the log and a count."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[RECORD] = Record(dialect_of(scope["path"]))
        started = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", record.id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            metrics.count_reply(record.route, record.status)
            is_frequent = record.route in _POLLED_PATHS or record.route.startswith("/web/")
            is_routine = is_frequent and record.status == 200
            seconds = time.perf_counter() - started
            path = quote(scope["path"][:200]) if record.fault == "route_not_found" else record.route
            line = f"{record.id} {path} {record.status} {seconds:.3f}s {record.fault}"
            _log.log(logging.DEBUG if is_routine else logging.INFO, line.rstrip())

    return guard


def checking_host(app: ASGIApp, allowed: Sequence[str]) -> ASGIApp:
    """Stops a web page from reaching the server by pointing its own name at loopback."""
    names = frozenset(map(host_name, (*allowed, *_CONTAINER_HOSTS))) - {""}

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        name = host_name(Headers(scope=scope).get("host", "localhost"))  # HTTP/1.0 needs none
        if is_loopback(name) or name in names:
            return await app(scope, receive, send)
        why = "the Host header does not name this server; --allowed-host adds a name"
        await send_error(ApiError(400, "invalid_host", why), scope, receive, send)

    return guard


def checking_key(app: ASGIApp, key: str) -> ASGIApp:
    expected = hashlib.sha256(key.encode()).digest()  # a digest, so that timing shows no length

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        keys = _presented_key(scope), Headers(scope=scope).get("x-api-key", "").encode("latin-1")
        is_right = any(hmac.compare_digest(hashlib.sha256(k).digest(), expected) for k in keys)
        if scope["path"] == "/health" or is_right:
            return await app(scope, receive, send)
        why = (
            "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
        )
        # A browser answers Basic by asking for a password, which keeps the key out of URLs.
        challenge = 'Basic realm="dunnock"' if scope["path"] in _PAGES else "Bearer"
        error = ApiError(401, "invalid_api_key", why, headers={"WWW-Authenticate": challenge})
        if scope["path"] in _PAGES and "text/html" in Headers(scope=scope).get("accept", ""):
            scope[RECORD].fault = error.code
            return await password_page(error.headers)(scope, receive, send)
        await send_error(error, scope, receive, send)

    return guard


def _presented_key(scope: Scope) -> bytes:
    headers = Headers(scope=scope)
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    # A browser resends a Basic password even for another site's requests. So it counts only for a
    # GET, or beside the header that our own page adds and that no other site is allowed to.
    is_ours = headers.get("x-requested-with") == "dunnock"
    if scheme.lower() == b"basic" and (scope["method"] == "GET" or is_ours):
        with suppress(binascii.Error):
            return base64.b64decode(value).partition(b":")[2]
    return b""


def limiting_posts(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Bounds the open POST requests. Each holds a descriptor, and a body or an unread reply.

    What bodies with images have beyond the usual size comes out of one allowance for them all.
    """
    usual, largest = (settings.body_limit(with_images=each) for each in (False, True))
    count, limit, allowance = 0, settings.max_open_requests, _LARGEST_BODIES * largest

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal count, allowance
        size = taken = 0

        async def receive_counted() -> Message:
            nonlocal allowance, size, taken
            message = await receive()
            size += len(message.get("body", b""))
            if (more := max(size - usual, 0) - taken) > allowance:
                why = "too many large bodies are already open"
                raise ApiError(429, "too_many_requests", why, headers={"Connection": "close"})
            allowance, taken = allowance - more, taken + more
            return message

        if scope["method"] not in ("POST", "DELETE"):
            return await app(scope, receive, send)
        if count >= limit:
            why, closing = f"{limit} requests are already open", {"Connection": "close"}
            error = ApiError(429, "too_many_requests", why, headers=closing)
            return await send_error(error, scope, receive, send)
        count += 1
        try:
            await app(scope, receive_counted, send)
        finally:
            count, allowance = count - 1, allowance + taken

    return guard
