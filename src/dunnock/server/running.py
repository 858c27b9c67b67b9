"""The server's life: take the port, load, warm up, serve, drain."""

import asyncio
import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from dunnock.errors import InvalidRequest
from dunnock.server.app import build_app
from dunnock.server.connection import (
    MAX_HEAD_BYTES,
    Connections,
    limited_protocol,
    raise_descriptor_limit,
)
from dunnock.server.metrics import Metrics
from dunnock.server.models import Models
from dunnock.server.route import Respond, respond
from dunnock.server.settings import ServerSettings, is_loopback
from dunnock.server.workers import is_any_worker_running
from dunnock.stopping import WAKE_SECONDS

_log = logging.getLogger(__name__)
_LAST_REPLY_SECONDS = 2  # for the error to reach the requests that outlast the drain


def serve(load: Callable[[], Models], settings: ServerSettings, backends: Collection[str]) -> None:
    """Be the process's server until SIGTERM or Ctrl-C."""
    with bind(settings) as listener:  # first, so that a port in use is reported before a slow load
        if "cpu" in backends:
            from dunnock.backends.cpu.jit.isa import choose

            _log.info("using the %s instruction set", choose().name)
        models = load()
        asyncio.run(_warm_up(models))
        # The engine gives up the GIL many times a step, and waits this long each time to get it
        # back from a thread that is reading a large body.
        sys.setswitchinterval(0.0005)
        server = Server(models, settings, listener)
        gc.collect()
        gc.freeze()  # or each full collection stalls every stream to walk the vocabularies
        server.run()
    if is_any_worker_running():  # Python would wait for its native call, whose result nobody wants
        logging.shutdown()
        os._exit(0)


async def _warm_up(models: Models) -> None:
    warming = asyncio.create_task(models.warm_up())
    while not warming.done():
        await asyncio.wait([warming], timeout=WAKE_SECONDS)
    warming.result()


def bind(settings: ServerSettings) -> socket.socket:
    """A socket that holds the port, and refuses connections until the server is ready."""
    host, port = settings.host, settings.port
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if sys.platform != "win32":  # there, it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise InvalidRequest(f"cannot listen on {host} port {port}: {error}") from None
    return listener


class Server(uvicorn.Server):
    """Closes its models when it stops."""

    def __init__(
        self,
        models: Models,
        settings: ServerSettings,
        listener: socket.socket,
        forward: Respond | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`forward` and `names` are for models that run in other processes."""
        self._names = ", ".join(names) or str(models)
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self._models, self._listener = models, listener
        self._drain_seconds = settings.drain_seconds
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = asyncio.Event()
        if not is_loopback(address) and settings.api_key is None:
            _log.warning("anyone who can reach %s can use it, as there is no --api-key", self.url)
        self._connections = Connections(raise_descriptor_limit())
        # A tenth of the connections stay free for /health, and for refusing further requests.
        if (most := self._connections.limit * 9 // 10) < settings.max_open_requests:
            _log.warning("only %d requests can be open at once; raise `ulimit -n` for more", most)
            settings = replace(settings, max_open_requests=most)
        answer = forward or partial(respond, models, settings)
        config = uvicorn.Config(
            build_app(answer, Metrics(models), settings, on_loopback=is_loopback(address)),
            http=limited_protocol(settings, self._connections),
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients keep a connection, or they race to reuse one as it closes.
            timeout_keep_alive=75,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._listener.listen(self.config.backlog)
        self._listener.setblocking(False)
        protocol_class: Any = self.config.http_protocol_class
        protocol = partial(protocol_class, self.config, self.server_state, app_state={})
        self._accepting = asyncio.create_task(self._connections.accept(self._listener, protocol))
        self._models.start()
        await super().startup(sockets=[])
        _log.info("serving %s at %s", self._names, self.url)

    async def main_loop(self) -> None:
        """Wake once a second, for the Date header. uvicorn would wake ten times as often."""
        self._loop = asyncio.get_running_loop()
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)
        self._loop = None

    def stop(self) -> None:
        """Start the drain, or cut it short the second time. Any thread may call this."""
        if self.should_exit:
            self._drain_seconds = 0
        loop, self.should_exit = self._loop, True
        if loop is not None:
            loop.call_soon_threadsafe(self._stopping.set)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.stop()  # and unlike uvicorn, do not raise the signal again afterwards

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping; open requests have %d seconds to finish", self._drain_seconds)
        started = time.monotonic()
        # Timers run after socket events. Cancelled before one, asyncio's accept logs a traceback.
        asyncio.get_running_loop().call_later(0.001, self._accepting.cancel)
        await asyncio.wait([self._accepting])
        self._listener.close()
        draining = asyncio.create_task(super().shutdown())
        while not draining.done() and time.monotonic() - started < self._drain_seconds:
            await asyncio.wait([draining], timeout=0.1)
        await self._models.close()
        await asyncio.wait([draining], timeout=_LAST_REPLY_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
