"""Clients that never get as far as a request."""

import socket
import time
from contextlib import suppress

import pytest

from tests.server.serving import PATIENCE, TEXT, Steps, serving, until

START = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


def connect(served):
    return socket.create_connection(("127.0.0.1", served.port), timeout=PATIENCE)


@pytest.mark.heavy  # it waits for the limit
def test_headers_that_never_end_lose_their_connection_and_a_slow_answer_does_not(folder):
    with (
        serving(folder, head_seconds=3) as served,
        Steps(served.llm) as steps,
        served.send(TEXT, {"prompt": "a", "max_tokens": 1}) as slow,
        connect(served) as reused,
    ):
        reused.sendall(START + b"\r\n")
        assert reused.recv(12) == b"HTTP/1.1 200"
        reused.sendall(b"G")
        until(lambda: steps.begun == 1)
        with connect(served) as silent, connect(served) as dripping:
            dripping.sendall(START + b"X: ")
            with pytest.raises(ConnectionError):
                for _ in range(PATIENCE * 20):
                    dripping.sendall(b"x")
                    time.sleep(0.05)
            assert silent.recv(1) == b""
        until(lambda: reused.recv(1000) == b"")
        steps.allow()
        assert slow.recv(12) == b"HTTP/1.1 200"


def test_headers_past_their_limit_are_refused(folder):
    head = (START + b"X: ").ljust(64 * 1024 - 4, b"x")
    with serving(folder) as served:
        for end, status in ((b"\r\n\r\n", b"200"), (b"xxxxx", b"400")):
            with connect(served) as connection:
                with suppress(ConnectionError):
                    connection.sendall(head + end)
                assert connection.recv(12) == b"HTTP/1.1 " + status
