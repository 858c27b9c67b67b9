"""`dunnock serve` on Ray Serve.

This process keeps the port and every guard. It forwards each request's body to a
replica, so Ray's own HTTP proxy is not needed.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, RayServeException

from dunnock.errors import InferenceError, SchedulerError
from dunnock.jobs.affinity import prefix_key
from dunnock.jobs.cluster import Placement, portable, portable_options
from dunnock.jobs.ray_data import run_once
from dunnock.library.entries import ModelEntry
from dunnock.server.errors import SHUTTING_DOWN, ApiError, api_error
from dunnock.server.models import DEFAULT_QUEUE_SIZE, Models, load_models
from dunnock.server.route import Route, RouteReply, Stream, respond
from dunnock.server.routes import ROUTES
from dunnock.server.running import Server
from dunnock.server.settings import ServerSettings

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ROUTES = {(route.method, route.path): route for route in ROUTES}
_USUAL_CONCURRENT = 16


class Replica:
    def __init__(
        self, entries: Sequence[ModelEntry], settings: ServerSettings, placement: Placement
    ) -> None:
        self._models, self._settings = _load(entries, placement), settings

    async def reconfigure(self, config: object) -> None:
        """Ray awaits this before it sends any request."""
        await self._models.warm_up()
        for model in self._models:
            model.llm.engine.batcher.on_step = model.activity.observe

    async def check_health(self) -> None:
        for model in self._models:
            if model.llm.failure:
                raise SchedulerError(model.llm.failure)

    async def respond(
        self, route: tuple[str, str], body: bytes, request_id: str
    ) -> AsyncGenerator[tuple[str, Any], None]:
        """A whole reply, or the start of a stream and then its events. An error ends either."""
        try:
            reply, warnings = await respond(
                self._models, self._settings, _ROUTES[route], body, request_id
            )
            if not isinstance(reply, Stream):
                yield "reply", (reply, warnings)
                return
            try:
                yield "stream", (None, warnings)
                async with aclosing(reply.events) as events:
                    async for text in events:
                        yield "event", text
            finally:
                reply.cancel()
        except Exception as error:
            told = api_error(error, request_id)
            yield "error", (told.status, told.code, told.message, told.param)


def _load(entries: Sequence[ModelEntry], placement: Placement) -> Models:
    return load_models([replace(each, options=placement.options(each.options)) for each in entries])


class _Replicas(Models):
    """Stands for the models, none of which is in this process."""

    def __init__(self, application: str, handle: Any) -> None:
        super().__init__([])
        self._application = application
        self._handle = handle.options(method_name="respond", stream=True)
        self._open: set[Any] = set()

    async def forward(self, route: Route, body: bytes, request_id: str) -> RouteReply:
        if route.path == "/health":
            await self._check_health()
            return await respond(self, ServerSettings(), route, body, request_id)
        key = await asyncio.to_thread(prefix_key, body, self.recent) or request_id
        if route.path.endswith("/responses"):
            self.recent.keep(f"resp_{request_id}", f'"{key}"')
        handle = self._handle.options(session_id=key)
        messages = handle.remote((route.method, route.path), body, request_id)
        self._open.add(messages)

        def cancel() -> None:
            self._open.discard(messages)
            messages.cancel()

        async def events() -> AsyncGenerator[str, None]:
            while (text := await _next(messages)) is not None:
                yield text

        try:
            reply, warnings = await _next(messages)
        except BaseException:
            cancel()
            raise
        if reply is None:
            return RouteReply(Stream(events(), cancel), warnings)
        self._open.discard(messages)
        return RouteReply(reply, warnings)

    async def _check_health(self) -> None:
        """Asks Ray, since a replica may be too busy to answer."""
        found = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        deployments = found.deployments.values() if found else ()
        if not any(each.replica_states.get("RUNNING") for each in deployments):
            raise SchedulerError("no replica is running")

    async def close(self) -> None:
        for messages in [*self._open]:
            messages.cancel()


async def _next(messages: Any) -> Any:
    """A replica's next reply or event. None marks the end of a stream."""
    try:
        kind, value = await anext(messages)
    except StopAsyncIteration:
        return None
    except BackPressureError:
        raise ApiError(429, "queue_full", "every replica is busy, and the queue is full") from None
    except (RayError, RayServeException):
        raise SchedulerError("the replica stopped before it had answered") from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise SchedulerError(SHUTTING_DOWN) from None
    if kind == "error":
        raise ApiError(*value)
    return value


def serve_replicas(
    entries: Sequence[ModelEntry],
    settings: ServerSettings,
    listener: socket.socket,
    placement: Placement,
) -> None:
    """Be the process's server until SIGTERM or Ctrl-C, and then remove the replicas."""
    entries = [
        replace(each, source=portable(each.source), options=portable_options(each.options))
        for each in entries
    ]
    run_once(placement, lambda: _load(entries, placement) and None)
    deployment = serve.deployment(
        Replica,
        num_replicas=placement.replicas,
        ray_actor_options=placement.resources(),
        # A replica takes only what it can run, so that a popular prefix overflows to the others.
        max_ongoing_requests=sum(
            each.options.get("max_concurrent", _USUAL_CONCURRENT) for each in entries
        ),
        max_queued_requests=sum(
            each.options.get("max_queue_size", DEFAULT_QUEUE_SIZE) for each in entries
        ),
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER,
            request_router_kwargs={"num_fallback_replicas": placement.replicas - 1},
        ),
        user_config={"warm_up": True},
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    )
    # After a kill, the same command replaces the replicas that were left behind.
    name = f"dunnock-{socket.gethostname()}-{listener.getsockname()[1]}"
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")
    try:
        try:
            bound = deployment.bind(entries, replace(settings, api_key=None), placement)
            handle = serve.run(bound, name=name, route_prefix=None)
        except RuntimeError as error:
            raise InferenceError(f"the replicas did not start: {error}") from None
        replicas, names = _Replicas(name, handle), [entry.name for entry in entries]
        Server(replicas, settings, listener, replicas.forward, names).run()
    finally:
        with suppress(RayError):
            serve.delete(name)
            status = serve.status()
            if not (status.applications or status.proxies):  # or it would stay without a proxy
                serve.shutdown()
