"""Carries a route over HTTP. It is plain ASGI throughout, so that no layer hides a disconnect."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.server.encoding import CHUNK_BYTES, to_json
from dunnock.server.errors import ApiError, api_error
from dunnock.server.route import ApiDialect, Respond, Route, Stream, new_request_id
from dunnock.server.settings import LOCAL_ORIGINS, ServerSettings

RECORD = "dunnock.record"  # the key of a request's `Record` in its ASGI scope
WARNING_HEADER = "Dunnock-Warning"
_JSON = "application/json"
_MAX_WARNING = 3000  # characters: by default, nginx takes 4 KiB for all of a reply's headers


@dataclass
class Record:
    """What the guards and the log know of a request. It holds no part of a body."""

    dialect: ApiDialect
    id: str = field(default_factory=new_request_id)
    route: str = "-"  # the pattern that the path matched
    status: int = 499  # nginx's number for a client that left first
    fault: str = ""


async def send_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    record: Record = scope[RECORD]
    told = api_error(error, record.id)
    record.fault = told.code
    headers = {"Retry-After": "1", **told.headers} if told.status == 429 else told.headers
    body = to_json(record.dialect.error_body(told))
    await Response(body, told.status, headers, _JSON)(scope, receive, send)


@dataclass(frozen=True)
class RouteApp:
    """Reads the body, runs the route and sends its reply, all only while the client is there."""

    route: Route
    respond: Respond
    settings: ServerSettings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read(scope, receive)
        except (ApiError, InvalidRequest) as error:
            return await send_error(error, scope, receive, send)
        if body is not None:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._answer(body, scope, receive, send))
                hang_up = tasks.create_task(_hang_up(receive))
                work.add_done_callback(lambda _: hang_up.cancel())
                hang_up.add_done_callback(lambda _: work.cancel())
        if body is None or work.cancelled():
            scope[RECORD].fault = "disconnected"

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """The body, or None if the client has left. A GET's fields are those in its path."""
        if self.route.method == "GET":
            return to_json(scope["path_params"]).encode()
        limit = self.settings.body_limit(with_images=self.route.schema.takes_images)
        headers = Headers(scope=scope)
        too_large = 413, "body_too_large", f"the body is over the limit of {limit} bytes"
        if int(headers.get("content-length", 0)) > limit:
            raise ApiError(*too_large)
        # A browser lets a page on another site post any other type without a CORS preflight.
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == _JSON
        if not self.route.dialect.needs_json_type:
            _check_origin(headers, self.settings, is_json)
        elif not is_json:
            raise InvalidRequest("send the body with the header Content-Type: application/json")
        body, seconds = bytearray(), self.settings.stall_seconds
        while True:
            try:
                async with asyncio.timeout(seconds):
                    message = await receive()
            except TimeoutError:
                why = f"no more of the body came for {seconds} seconds"
                raise ApiError(408, "body_timeout", why) from None
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            if len(body) > limit:
                raise ApiError(*too_large)
            if not message["more_body"]:
                return bytes(body)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply, warnings = await self.respond(self.route, body, scope[RECORD].id)
        except Exception as error:
            return await send_error(error, scope, receive, send)
        headers = {WARNING_HEADER: "; ".join(warnings)[:_MAX_WARNING].strip()} if warnings else {}
        if isinstance(reply, Stream):
            return await _send_stream(reply, headers, scope[RECORD], send)
        headers |= {"content-length": str(sum(map(len, reply))), "content-type": _JSON}
        await _start(send, headers)
        for chunk in reply[:-1]:
            await _send_text(send, chunk)
            await asyncio.sleep(0)
        await _send_text(send, reply[-1], is_last=True)


def _check_origin(headers: Headers, settings: ServerSettings, is_json: bool) -> None:
    """A browser names the site behind every post. Programs name none, or an app's own scheme."""
    origin = headers.get("origin", "").lower()
    scheme, _, authority = origin.partition("://")
    is_app = is_json and bool(authority) and scheme not in ("http", "https")
    is_own = bool(authority) and authority == headers.get("host", "").lower()
    is_allowed = LOCAL_ORIGINS.fullmatch(origin) or {origin, "*"} & {*settings.cors_origins}
    if origin and not (is_app or is_own or is_allowed):
        why = f"pages of {shown(origin)} may not call this server; --cors-origin lets them"
        raise ApiError(403, "invalid_origin", why)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_stream(stream: Stream, headers: dict[str, str], record: Record, send: Send) -> None:
    kind, last, size = f"{record.dialect.stream_type}; charset=utf-8", "", 0
    try:
        # Without the last header, nginx holds the events back.
        own = {"content-type": kind, "cache-control": "no-cache", "x-accel-buffering": "no"}
        await _start(send, headers | own)
        async with aclosing(stream.events) as events:
            async for text in events:
                await _send_text(send, text)
                # While events are queued and the client keeps up, nothing else here ever waits.
                if (size := size + len(text)) > CHUNK_BYTES:
                    size = 0
                    await asyncio.sleep(0)
    except Exception as error:
        told = api_error(error, record.id)
        record.fault, last = told.code, record.dialect.stream_error(told)
    finally:
        stream.cancel()
    await _send_text(send, last, is_last=True)


async def _start(send: Send, headers: dict[str, str]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})


async def _send_text(send: Send, text: str, *, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
