"""Limits on a connection, which ASGI gives an application no way to set."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from dunnock.server.settings import Settings

MAX_HEAD_BYTES = 64 * 1024


def impatient_protocol(settings: Settings) -> type[asyncio.Protocol]:
    """Drops a client that never finishes its headers, or has stopped reading."""
    base: Any = AutoHTTPProtocol

    class Impatient(base):  # type: ignore[misc]
        _stall: asyncio.TimerHandle | None = None
        _head_deadline: asyncio.TimerHandle | None = None
        _head_bytes: int | None = None  # while httptools reads headers; h11 counts for itself

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            self._await_head()

        def connection_lost(self, error: Exception | None) -> None:
            self._forget_head()
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)  # any byte cancels uvicorn's own timer for idleness
            if self.cycle is None or self.cycle.response_complete:
                self._await_head()
            else:
                self._forget_head()
            if self._head_bytes is not None and not self.transport.is_closing():
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self.send_400_response("Invalid HTTP request received.")

        def on_message_begin(self) -> None:
            self._head_bytes = 0
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            super().on_headers_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch(None)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall is not None:
                self._stall.cancel()

        def _await_head(self) -> None:
            if self._head_deadline is None:
                seconds = settings.head_seconds
                self._head_deadline = self.loop.call_later(seconds, self.transport.close)

        def _forget_head(self) -> None:
            if self._head_deadline is not None:
                self._head_deadline.cancel()
                self._head_deadline = None

        def _watch(self, unsent_before: int | None) -> None:
            unsent = self.transport.get_write_buffer_size()
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._stall = self.loop.call_later(settings.stall_seconds, self._watch, unsent)

    return Impatient
