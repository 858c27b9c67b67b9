"""What a route is, whatever carries its requests."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dunnock.server.body import Fields, read_body
from dunnock.server.encoding import Json, JsonReply, encode
from dunnock.server.errors import ApiError
from dunnock.server.models import Models, ServedModel
from dunnock.server.recent import MAX_ENTRY_BYTES
from dunnock.server.settings import ServerSettings
from dunnock.server.workers import SMALL_BODY_BYTES
from dunnock.text.chat.image_parts import most_text
from dunnock.warning import collecting_warnings

T = TypeVar("T")


@dataclass(frozen=True)
class ApiDialect:
    """All that the transport needs to know of one vendor's API."""

    error_body: Callable[[ApiError], Json]
    error_schema: Json  # for the OpenAPI document
    stream_type: str  # the media type of a streamed reply
    stream_error: Callable[[ApiError], str]  # what ends a stream that fails after it has begun
    needs_json_type: bool = True  # if not, a body may have any type, and its Origin is checked


@dataclass(frozen=True)
class Stream:
    """A streamed reply. Its reader calls `cancel` at the end, however that comes."""

    events: AsyncGenerator[str, None]  # each is framed as the route's dialect requires
    cancel: Callable[[], None]


@dataclass(frozen=True)
class Exchange:
    """What a handler has beside the body's fields."""

    models: Models
    settings: ServerSettings
    id: str
    body_size: int
    has_grammar: bool
    held: ExitStack  # is closed once the reply has ended, however that comes

    async def model(
        self,
        name: str | None,
        task: str | None = None,
        *,
        pooling: bool = False,
        keep_alive: float | None = None,
    ) -> ServedModel:
        """The model that the request means, loaded if need be."""
        entry = await self.models.find(name, task, pooling=pooling)
        return await self.models.use(entry, task, self.held, keep_alive)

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
    handle: Callable[[Any, Exchange], Awaitable[JsonReply | Stream]]


class RouteReply(NamedTuple):
    content: list[str] | Stream  # a list holds chunks of JSON
    warnings: list[str]


Respond = Callable[[Route, bytes, str], Awaitable[RouteReply]]


async def respond(
    models: Models,
    settings: ServerSettings,
    route: Route,
    data: bytes,
    request_id: str,
    *,
    is_limited: bool = False,
) -> RouteReply:
    """The reply to a JSON body. Cancelling this cancels the work.

    Whatever refuses a request, or warns of it, does so before any stream starts. With `is_limited`,
    the caller has its own limit on the body.
    """
    text_limit = settings.body_limit(with_images=False)
    read, size = (
        partial(read_body, route.schema, data, None if is_limited else text_limit),
        len(data),
    )
    # A small body may refer to earlier responses.
    most_text.set(text_limit + (MAX_ENTRY_BYTES if size <= text_limit else 0))
    with ExitStack() as held:
        with collecting_warnings(is_strict=settings.strict) as warnings:
            body = read() if size <= SMALL_BODY_BYTES else await models.workers.run(read, size)
            has_grammar = any(getattr(body, name) for name in body.grammar_fields)
            exchange = Exchange(models, settings, request_id, size, has_grammar, held)
            reply = await route.handle(body, exchange)
        if not isinstance(reply, Stream):
            return RouteReply(await encode(reply), list(warnings.values()))
        held.callback(reply.cancel)
        return RouteReply(Stream(reply.events, held.pop_all().close), list(warnings.values()))


def new_request_id() -> str:
    return secrets.token_hex(12)
