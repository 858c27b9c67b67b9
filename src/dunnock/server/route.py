"""What a route is, whatever carries its requests."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from dunnock.server.body import Fields, read_request
from dunnock.server.models import Models

Json = dict[str, Any]
T = TypeVar("T")

_LARGE_BODY = 64 * 1024
# Tokenizing takes many times a text's size in memory, so large bodies take turns.
_large_bodies = ThreadPoolExecutor(1, "dunnock-large-body")

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class Stream:
    """A reply of server-sent events. Its reader calls `cancel` at the end, however that comes."""

    events: AsyncGenerator[str, None]  # each is whole, with its closing blank line
    cancel: Callable[[], None]


@dataclass(frozen=True)
class Exchange:
    """What a handler has beside the request's fields."""

    models: Models
    id: str
    body_size: int

    async def compute(self, work: Callable[..., T], *arguments: object) -> T:
        """Run work that grows with the request off the event loop, which all streams share."""
        executor = _large_bodies if self.body_size > _LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


@dataclass(frozen=True)
class Route:
    """`handle` takes an instance of `schema`. Its docstring goes on the OpenAPI page."""

    method: str
    path: str
    schema: type[Fields]
    handle: Callable[[Any, Exchange], Awaitable[Json | Stream]]

    async def respond(self, models: Models, body: bytes, request_id: str) -> Json | Stream:
        """The reply to a JSON body. Cancelling this cancels the work.

        Whatever refuses a request is raised here, before any stream starts, for `api_error`.
        """
        exchange = Exchange(models, request_id, len(body))
        if len(body) > _LARGE_BODY:
            request = await exchange.compute(read_request, self.schema, body)
        else:
            request = read_request(self.schema, body)
        return await self.handle(request, exchange)


async def encoded(reply: Json) -> str:
    """`to_json`, giving way to other requests between the entries of a long `data` list."""
    if not isinstance(reply.get("data"), list):
        return to_json(reply)
    entries, size = [], 0
    for entry in reply["data"]:
        entries.append(to_json(entry))
        if (size := size + len(entries[-1])) > _LARGE_BODY:
            size = 0
            await asyncio.sleep(0)
    rest = {name: value for name, value in reply.items() if name != "data"}
    return f"{to_json(rest | {'data': []})[:-2]}{','.join(entries)}]}}"


def new_request_id() -> str:
    return secrets.token_hex(12)


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


DONE = "data: [DONE]\n\n"
