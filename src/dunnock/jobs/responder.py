"""The server's routes without the server, for any number of requests."""

import asyncio
from asyncio import FIRST_COMPLETED
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

from dunnock.checks import shown
from dunnock.errors import InvalidRequest, SchedulerError
from dunnock.library.entries import ModelEntry
from dunnock.server.encoding import to_json
from dunnock.server.errors import ApiError, api_error
from dunnock.server.models import load_models
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.route import Stream, new_request_id, respond
from dunnock.server.routes import ROUTES
from dunnock.server.settings import ServerSettings
from dunnock.stopping import WAKE_SECONDS, deferring_signals

_ROUTES = {
    route.path: route for route in ROUTES if (route.dialect, route.method) == (OPENAI, "POST")
}
_SETTINGS = ServerSettings()
_LEAST_OPEN = 128  # requests, enough to fill a step with short texts to embed
_MOST_OPEN_BYTES = 256 << 20  # of their bodies, which may hold images


class RouteCall(NamedTuple):
    key: int  # chosen by the caller, to tell the replies apart
    url: str
    body: str  # JSON


class Reply(NamedTuple):
    key: int
    id: str
    status: int
    body: str  # JSON


class Responder:
    """One model, and an event loop that runs while its caller waits for a reply."""

    def __init__(self, name: str, source: str, options: Mapping[str, Any]) -> None:
        # `replies` bounds the queue, so the engine needs no limit that could refuse a request.
        self._models = load_models([ModelEntry(name, source, {**options, "max_queue_size": None})])
        self._llm = next(iter(self._models)).llm
        self._most_open = max(_LEAST_OPEN, 2 * options.get("max_concurrent", 0))
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        adapters = sorted((name, each.digest) for name, each in self._llm.adapters.items())
        self.identity = self._llm.model.identity + (repr(adapters).encode() if adapters else b"")

    def replies(self, requests: Iterable[RouteCall]) -> Generator[Reply, None, None]:
        """Replies as they finish. It reads only a little ahead, and raises if the engine dies."""
        waiting, loop = iter(requests), self._runner.get_loop()
        running: set[asyncio.Task[Reply]] = set()
        sizes: dict[int, int] = {}  # of the open requests, by key
        try:
            while True:
                fresh, room = list[RouteCall](), _MOST_OPEN_BYTES - sum(sizes.values())
                while room > 0 and len(fresh) + len(running) < self._most_open:
                    if (request := next(waiting, None)) is None:
                        break
                    fresh.append(request)
                    sizes[request.key] = len(request.body)
                    room -= len(request.body)
                if not (fresh or running):
                    return
                with deferring_signals():  # an exception inside asyncio leaves its tasks half done
                    running.update(loop.create_task(self._reply(request)) for request in fresh)
                    first = asyncio.wait(running, timeout=WAKE_SECONDS, return_when=FIRST_COMPLETED)
                    done, running = self._runner.run(first)
                for reply in sorted(task.result() for task in done):
                    sizes.pop(reply.key, None)
                    # The engine's death is not stored as a result, so a later run tries again.
                    if reply.status >= 500 and self._llm.failure:
                        raise SchedulerError(self._llm.failure)
                    yield reply
        finally:
            for task in running:
                task.cancel()

    async def _reply(self, request: RouteCall) -> Reply:
        request_id = new_request_id()
        try:
            if request.url not in _ROUTES:
                why = f"there is no route {shown(request.url)}; there are {', '.join(_ROUTES)}"
                raise ApiError(404, "route_not_found", why)
            body = request.body.encode(errors="surrogatepass")
            reply, _ = await respond(
                self._models, _SETTINGS, _ROUTES[request.url], body, request_id, is_limited=True
            )
            if isinstance(reply, Stream):
                reply.cancel()
                raise InvalidRequest("a batch cannot stream; leave stream out", param="stream")
            return Reply(request.key, request_id, 200, "".join(reply))
        except Exception as error:
            told = api_error(error, request_id)
            return Reply(request.key, request_id, told.status, to_json(OPENAI.error_body(told)))

    def close(self) -> None:
        with deferring_signals(), self._runner:
            self._runner.run(self._models.close())
