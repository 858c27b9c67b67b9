"""A real server on loopback, in a thread of the test's own process."""

import json
import os
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from unittest.mock import patch

import anthropic
import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

from dunnock.library.entries import ModelEntry
from dunnock.server.models import Models, load_models
from dunnock.server.running import Server, bind
from dunnock.server.settings import ServerSettings

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello world"}]
JSON = {"content-type": "application/json"}
PATIENCE = 120  # seconds; only a test that fails waits that long


@dataclass
class Served:
    server: Server
    models: Models
    port: int
    http: httpx.Client
    client: openai.OpenAI

    @property
    def llm(self):
        return next(iter(self.models)).llm

    @cached_property
    def ollama(self):
        with patch.dict(os.environ, clear=True):
            return ollama.Client(self.server.url, timeout=PATIENCE, trust_env=False)

    @cached_property
    def anthropic(self):
        with patch.dict(os.environ, clear=True):
            return anthropic.Anthropic(
                base_url=self.server.url,
                api_key=self.client.api_key,
                max_retries=0,
                timeout=PATIENCE,
                http_client=anthropic.DefaultHttpxClient(trust_env=False),
            )

    def events(self, path, **body):
        """The chunks of a stream that ends properly."""
        reply = self.http.post(path, json={**body, "stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def send(self, path, body, receive_buffer=None):
        """Post on a bare socket, for a test that reads or hangs up as it likes."""
        data = json.dumps(body).encode()
        return self.send_bytes(path, data, f"Content-Length: {len(data)}", receive_buffer)

    def send_bytes(self, path, data, header, receive_buffer=None):
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}{header}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def serving(sources, options=None, **settings):
    """`sources` is one model's folder, or a mapping from names to folders."""
    sources = sources if isinstance(sources, dict) else {"tiny": sources}
    options = {"backend": "reference", **(options or {})}
    models = load_models([ModelEntry(name, str(at), options) for name, at in sources.items()])
    with serving_models(models, **settings) as served:
        yield served


@contextmanager
def serving_models(models, **settings):
    settings = ServerSettings(**{"port": 0, "drain_seconds": 0, **settings})
    with bind(settings) as listener:
        port = listener.getsockname()[1]
        server = Server(models, settings, listener)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            until(lambda: server.started)
            with httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as http:
                client = openai.OpenAI(
                    base_url=f"{server.url}/v1",
                    api_key=settings.api_key or "none",
                    max_retries=0,
                    http_client=openai.DefaultHttpxClient(trust_env=False),
                )
                with client:
                    yield Served(server, models, port, http, client)
        finally:
            server.stop()
            thread.join()


class Steps:
    """Holds each forward pass of a model at its start, until the test lets it go."""

    def __init__(self, llm):
        self.begun = 0
        self.fault = None
        self._allowed = threading.Semaphore(0)
        sequences = llm.engine.context.sequences
        forward = sequences.forward

        def held(chunks):
            self.begun += 1
            assert self._allowed.acquire(timeout=PATIENCE)
            if self.fault:
                raise self.fault
            return forward(chunks)

        sequences.forward = held

    def allow(self, count=100_000):
        self._allowed.release(count)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.allow()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def error_of(reply, status):
    assert reply.status_code == status, reply.text[:500]
    assert reply.headers["content-type"] == "application/json"
    assert list(reply.json()) == ["error"]
    error = reply.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    return error
