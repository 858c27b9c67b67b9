"""What a route is, whatever carries its requests."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from dunnock.server.body import Fields, read_body
from dunnock.server.encoding import Json, encode
from dunnock.server.errors import ApiError
from dunnock.server.models import Models
from dunnock.server.workers import SMALL_BODY_BYTES

T = TypeVar("T")


@dataclass(frozen=True)
class ApiDialect:
    """All that the transport needs to know of one vendor's API."""

    error_body: Callable[[ApiError], Json]
    error_schema: Json  # for the OpenAPI document
    stream_type: str  # the media type of a streamed reply
    stream_error: Callable[[ApiError], str]  # what ends a stream that fails after it has begun


@dataclass(frozen=True)
class Stream:
    """A streamed reply. Its reader calls `cancel` at the end, however that comes."""

    events: AsyncGenerator[str, None]  # each is framed as the route's dialect requires
    cancel: Callable[[], None]


@dataclass(frozen=True)
class Exchange:
    """What a handler has beside the body's fields."""

    models: Models
    id: str
    body_size: int
    has_grammar: bool

    async def compute(self, work: Callable[..., T], *arguments: object) -> T:
        """Run work that grows with the request off the event loop, which all streams share."""
        call = partial(work, *arguments)
        return await self.models.workers.run(call, self.body_size, self.has_grammar)


@dataclass(frozen=True)
class Route:
    """`handle` takes an instance of `schema`. Its docstring goes on the OpenAPI page."""

    dialect: ApiDialect
    method: str
    path: str
    schema: type[Fields]
    handle: Callable[[Any, Exchange], Awaitable[Json | Stream]]


Respond = Callable[[Route, bytes, str], Awaitable[list[str] | Stream]]


async def respond(models: Models, route: Route, data: bytes, request_id: str) -> list[str] | Stream:
    """The reply to a JSON body, as chunks of JSON or as a stream. Cancelling this cancels the work.

    Whatever refuses a request is raised here, before any stream starts.
    """
    read = partial(read_body, route.schema, data)
    body = read() if len(data) <= SMALL_BODY_BYTES else await models.workers.run(read, len(data))
    has_grammar = any(getattr(body, name) for name in body.grammar_fields)
    reply = await route.handle(body, Exchange(models, request_id, len(data), has_grammar))
    return reply if isinstance(reply, Stream) else await encode(reply)


def new_request_id() -> str:
    return secrets.token_hex(12)
