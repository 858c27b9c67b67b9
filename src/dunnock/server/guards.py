"""What a request passes before it reaches a route, as plain ASGI middleware."""

import base64
import binascii
import hashlib
import hmac
import logging
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dunnock.server.errors import ApiError
from dunnock.server.metrics import Metrics
from dunnock.server.settings import host_name, is_loopback
from dunnock.server.transport import RECORD, Record, error_response

_log = logging.getLogger(__name__)
_OPEN_PATHS = ("/health",)
_PAGES = ("/", "/docs")
_POLLED_PATHS = ("/engine", "/health", "/metrics")


class Logged:
    """Gives each request an id, a line in the log and a count."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[RECORD] = Record()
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
            await self._app(scope, receive, send_with_id)
        finally:
            # The route's pattern and not the path, which is the client's text.
            route = getattr(scope.get("route"), "path_format", "-")
            self._metrics.count_reply(route, record.status)
            is_routine = route in _POLLED_PATHS and record.status == 200
            seconds = time.perf_counter() - started
            line = f"{record.id} {route} {record.status} {seconds:.3f}s {record.fault}"
            _log.log(logging.DEBUG if is_routine else logging.INFO, line.rstrip())


class HostCheck:
    """Stops a web page from reaching the server by pointing its own name at loopback."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = frozenset(map(host_name, allowed)) - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = host_name(Headers(scope=scope).get("host", "localhost"))  # HTTP/1.0 needs none
        app = self._app
        if not is_loopback(name) and name not in self._allowed:
            why = "the Host header does not name this server; --allowed-host adds a name"
            app = error_response(scope, ApiError(400, "invalid_host", why))
        await app(scope, receive, send)


class KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()  # so that no length shows in timing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        digest = hashlib.sha256(_presented_key(scope)).digest()
        if scope["path"] not in _OPEN_PATHS and not hmac.compare_digest(digest, self._digest):
            why = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            # A browser answers Basic by asking for a password, which keeps the key out of URLs.
            challenge = 'Basic realm="dunnock"' if scope["path"] in _PAGES else "Bearer"
            error = ApiError(401, "invalid_api_key", why)
            app = error_response(scope, error, {"WWW-Authenticate": challenge})
        await app(scope, receive, send)


def _presented_key(scope: Scope) -> bytes:
    headers = Headers(scope=scope)
    header = headers.get("authorization", "").encode("latin-1")
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    # A browser repeats a password unasked, so that form opens only what changes nothing, and what
    # our own page sends: no other site may add a header to a request that carries the password.
    is_ours = headers.get("x-requested-with") == "dunnock"
    if scheme.lower() == b"basic" and (scope["method"] == "GET" or is_ours):
        try:
            return base64.b64decode(value).partition(b":")[2]
        except binascii.Error:
            pass
    return b""


class OpenLimit:
    """Bounds the requests that hold memory outside the queue: unsent bodies and unread replies."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif self._open >= self._limit:
            error = ApiError(429, "too_many_requests", f"{self._limit} requests are already open")
            await error_response(scope, error)(scope, receive, send)
        else:
            self._open += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._open -= 1
