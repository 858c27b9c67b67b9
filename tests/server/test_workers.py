"""Work off the event loop belongs to its request, and delays no request of another kind."""

import json
import threading
import time
from contextlib import ExitStack

import pytest

from dunnock.server.openai import completions, tokens
from dunnock.stopping import Stopped, heed_stop
from tests.server.serving import JSON, PATIENCE, TEXT, serving, until

HUGE = {"prompt": "a" * 2_000_000}


class Held:
    """Makes one function of a route's work wait, as a long native call does."""

    def __init__(self, monkeypatch, module, name, holds):
        self.entered, self.released = [], threading.Event()
        function = getattr(module, name)

        def held(*arguments):
            if holds(*arguments):
                self.entered.append(arguments)
                assert self.released.wait(PATIENCE)
                heed_stop()
            return function(*arguments)

        monkeypatch.setattr(module, name, held)


@pytest.fixture
def tokenizing(monkeypatch):
    held = Held(monkeypatch, tokens, "encode_prompt", lambda _, text: len(text) > 1_000_000)
    yield held
    held.released.set()


def test_abandoned_large_bodies_run_one_at_most_and_delay_no_smaller_one(folder, tokenizing):
    with serving(folder) as served:
        with ExitStack() as stack:
            stack.enter_context(served.send("/tokenize", HUGE))
            until(lambda: tokenizing.entered)
            for _ in range(3):
                stack.enter_context(served.send("/tokenize", HUGE))
        until(lambda: served.metric("dunnock_http_requests_total", status="499") == 4)
        assert served.http.post("/tokenize", json={"prompt": "a" * 70_000}).json()["count"]
        tokenizing.released.set()
        # This body is as large, so it is answered only after all that was still queued.
        padded = json.dumps({"prompt": "a"}).ljust(2_000_000)
        assert served.http.post("/tokenize", content=padded, headers=JSON).status_code == 200
        assert len(tokenizing.entered) == 1


def test_running_work_is_stopped_when_its_client_leaves(served, monkeypatch):
    entered, stopped = threading.Event(), threading.Event()

    def endless(tokenizer, text):
        entered.set()
        try:
            for _ in range(PATIENCE * 1000):
                heed_stop()
                time.sleep(0.001)
        except Stopped:
            stopped.set()
            raise

    monkeypatch.setattr(tokens, "encode_prompt", endless)
    with served.send("/tokenize", {"prompt": "a"}):
        assert entered.wait(PATIENCE)
        assert not stopped.is_set()
    assert stopped.wait(PATIENCE)


def test_slow_grammars_leave_threads_for_other_requests(served, monkeypatch):
    held = Held(monkeypatch, completions, "prompt_requests", lambda *given: given[2].regex)
    plain = {"prompt": "a", "max_tokens": 1}
    with ExitStack() as stack:
        stack.callback(held.released.set)
        slow = [stack.enter_context(served.send(TEXT, plain | {"regex": "a"})) for _ in range(40)]
        until(lambda: len(held.entered) >= 4)
        assert served.http.post(TEXT, json=plain).status_code == 200
        held.released.set()
        assert {connection.recv(12) for connection in slow} == {b"HTTP/1.1 200"}


def test_a_request_whose_work_outlasts_the_drain_is_told(folder, tokenizing):
    with serving(folder) as served, served.send("/tokenize", HUGE) as connection:
        until(lambda: tokenizing.entered)
        served.server.stop()
        assert connection.recv(12) == b"HTTP/1.1 503"
