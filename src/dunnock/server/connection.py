"""Accepting connections and limiting them, which ASGI gives an application no way to do."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

from dunnock.server.settings import ServerSettings

MAX_HEAD_BYTES = 64 * 1024
_WANTED_DESCRIPTORS = 10_240  # the most that every macOS allows
_RESERVED_DESCRIPTORS = 32  # for the event loop, and for files that are opened later
_LEAST_IDLE_SECONDS = 0.25  # before a connection may be evicted, so that its request can arrive
_ACCEPTS_AT_ONCE = 16
_CROWDED = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\n"
_CROWDED += b"Connection: close\r\n\r\n"


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files, and return how many connections fit under it."""
    if sys.platform == "win32":  # it has no such limit on sockets
        return sys.maxsize
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (wanted := min(hard, _WANTED_DESCRIPTORS)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
            soft = wanted
    return max(2, soft - psutil.Process().num_fds() - _RESERVED_DESCRIPTORS)


class Connections:
    """Keeps at most `limit` connections open. When it is full, the longest idle one is evicted.

    The event loop's own server would accept until descriptors ran out, and then log each failure.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.open: set[Any] = set()
        self.idle: dict[Any, float] = {}  # those with no request under way, and since when

    async def accept(self, listener: socket.socket, protocol: Callable[[], Any]) -> None:
        loop = asyncio.get_running_loop()
        opening: set[asyncio.Task[None]] = set()

        async def start(client: socket.socket) -> None:
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.connect_accepted_socket(protocol, client)
            except OSError:  # the client has already left
                client.close()

        while True:
            if len(opening) >= _ACCEPTS_AT_ONCE:
                await asyncio.sleep(0)
            elif len(self.open) + len(opening) >= self.limit:
                await asyncio.sleep(0 if opening or self._evict(loop.time()) else 0.01)
            elif client := await _next_client(listener):
                opening.add(task := loop.create_task(start(client)))
                task.add_done_callback(opening.remove)

    def _evict(self, now: float) -> bool:
        connection, since = next(iter(self.idle.items()), (None, now))
        if connection is None or now - since < _LEAST_IDLE_SECONDS:
            return False
        del self.idle[connection]
        if connection.cycle is None and not connection.transport.is_closing():
            connection.transport.write(_CROWDED)  # its client will ask, and must be told to retry
        connection.transport.close()
        return True


async def _next_client(listener: socket.socket) -> socket.socket | None:
    try:
        with suppress(BlockingIOError):  # some event loops would take a whole turn for each client
            return listener.accept()[0]
        return (await asyncio.get_running_loop().sock_accept(listener))[0]
    except OSError:  # the client has already left, or the whole system is out of descriptors
        await asyncio.sleep(0.01)
        return None


def limited_protocol(settings: ServerSettings, connections: Connections) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which also drops a client that never ends its headers or never reads.

    It uses h11, since httptools loses the body of a request that offers an upgrade, as Java's do.
    """
    base: Any = H11Protocol

    class LimitedProtocol(base):  # type: ignore[misc]
        _stall: asyncio.TimerHandle | None = None
        _head_deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            connections.open.add(self)
            self._await_head()

        def connection_lost(self, error: Exception | None) -> None:
            connections.open.discard(self)
            self._end_idleness()
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)  # any byte cancels uvicorn's own timer for idleness
            if self.cycle is None or self.cycle.response_complete:
                self._await_head()
            else:
                self._end_idleness()

        def _unsupported_upgrade_warning(self) -> None:
            """An upgrade is only an offer, so uvicorn's advice to install WebSockets is wrong."""

        def on_response_complete(self) -> None:
            super().on_response_complete()  # this starts the next request, if one was pipelined
            if self.cycle.response_complete and self in connections.open:
                connections.idle[self] = self.loop.time()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch_reader(None)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall is not None:
                self._stall.cancel()

        def _await_head(self) -> None:
            connections.idle.setdefault(self, self.loop.time())
            if self._head_deadline is None:
                seconds = settings.head_seconds
                self._head_deadline = self.loop.call_later(seconds, self.transport.close)

        def _end_idleness(self) -> None:
            connections.idle.pop(self, None)
            if self._head_deadline is not None:
                self._head_deadline.cancel()
                self._head_deadline = None

        def _watch_reader(self, unsent_before: int | None) -> None:
            unsent, seconds = self.transport.get_write_buffer_size(), settings.stall_seconds
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._stall = self.loop.call_later(seconds, self._watch_reader, unsent)

    return LimitedProtocol
