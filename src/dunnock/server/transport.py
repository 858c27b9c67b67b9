"""Carries a route over HTTP. Plain ASGI throughout, so that no layer hides a disconnect."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dunnock.errors import InvalidRequest
from dunnock.server.errors import ApiError, api_error
from dunnock.server.models import Models
from dunnock.server.route import DONE, Route, Stream, encoded, event, new_request_id, to_json
from dunnock.server.settings import Settings

RECORD = "dunnock.record"  # the key in a request's scope
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


@dataclass
class Record:
    """What the log says of a request. It holds nothing that the client wrote."""

    id: str = field(default_factory=new_request_id)
    status: int = 499  # nginx's number for a client that left first
    fault: str = ""


def record_of(scope: Scope) -> Record:
    record: Record = scope[RECORD]
    return record


def error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> Response:
    record_of(scope).fault = error.code
    retry = {"Retry-After": "1"} if error.status == 429 else {}
    body = to_json(error.body())
    return Response(body, error.status, {**retry, **(headers or {})}, "application/json")


class RouteResponse(Response):
    """Reads the body, runs the route and sends its reply, all only while the client is there."""

    def __init__(self, route: Route, models: Models, settings: Settings) -> None:
        super().__init__()
        self._route = route
        self._models = models
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        try:
            body = await self._read(Request(scope, receive))
        except ClientDisconnect:
            record.fault = "disconnected"
            return
        except (ApiError, InvalidRequest) as error:
            await error_response(scope, api_error(error, record.id))(scope, receive, send)
            return
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._answer(body, scope, receive, send))
            hang_up = tasks.create_task(_hang_up(receive))
            work.add_done_callback(lambda _: hang_up.cancel())
            hang_up.add_done_callback(lambda _: work.cancel())
        if work.cancelled():
            record.fault = "disconnected"

    async def _read(self, request: Request) -> bytes:
        if self._route.method == "GET":
            return to_json(request.path_params).encode()
        limit = self._settings.max_body_bytes
        too_large = ApiError(413, "body_too_large", f"the body is over the limit of {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        # A page on another site can post any other type without asking the browser's leave.
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise InvalidRequest("send the body with the header Content-Type: application/json")
        body, patience = bytearray(), self._settings.stall_seconds
        try:
            async with asyncio.timeout(patience) as timeout:
                async for piece in request.stream():
                    if len(body) + len(piece) > limit:
                        raise too_large
                    body += piece
                    timeout.reschedule(asyncio.get_running_loop().time() + patience)
        except TimeoutError:
            why = f"no more of the body came for {patience} seconds"
            raise ApiError(408, "body_timeout", why) from None
        return bytes(body)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        try:
            reply = await self._route.respond(self._models, body, record.id)
            if not isinstance(reply, Stream):
                response = Response(await encoded(reply), media_type="application/json")
        except Exception as error:
            reply, response = {}, error_response(scope, api_error(error, record.id))
        if isinstance(reply, Stream):
            await _stream(reply, record, send)
        else:
            await response(scope, receive, send)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stream(stream: Stream, record: Record, send: Send) -> None:
    last = ""
    try:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        async with aclosing(stream.events) as events:
            async for text in events:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
    except Exception as error:
        told = api_error(error, record.id)
        record.fault, last = told.code, event(told.body()) + DONE
    finally:
        stream.cancel()
    await send({"type": "http.response.body", "body": last.encode()})
