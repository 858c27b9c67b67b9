"""Clients that leave, stall or crowd in, and engines that fail."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from dunnock.errors import InferenceError
from dunnock.server.route import respond
from dunnock.server.routes import ROUTES
from dunnock.server.settings import ServerSettings
from tests.server.serving import CHAT, HELLO, PATIENCE, TEXT, Steps, error_of, serving, until
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

LONG = {"prompt": [5, 6], "max_tokens": 400, "ignore_eos": True}
SHORT = LONG | {"max_tokens": 3}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["waiting", "prefilling", "decoding"])
def test_hanging_up_stops_the_work_within_a_step(roomy, state, stream):
    with serving(roomy, {"max_concurrent": 1}) as served, Steps(served.llm) as steps:
        body = LONG | {"stream": stream, "prompt": [7] * (1500 if state == "prefilling" else 2)}
        if state == "waiting":
            ahead = served.send(TEXT, LONG | {"max_tokens": 1})
            until(lambda: steps.begun == 1)
        with served.send(TEXT, body):
            if state == "decoding":
                steps.allow(2)
            under_way = 3 if state == "decoding" else 1
            until(lambda: steps.begun == under_way)
            until(lambda: served.metric("dunnock_requests", state=state) == 1)
        until(lambda: served.metric("dunnock_http_requests_total", route=TEXT) == 1)
        steps.allow()
        until(lambda: served.metric("dunnock_requests_finished_total", state="cancelled") == 1)
        until(lambda: served.metric("dunnock_kv_used_tokens") == 0)
        assert steps.begun == under_way
        if state == "waiting":
            with ahead:
                assert ahead.recv(12) == b"HTTP/1.1 200"


def test_a_full_queue_is_a_429_until_there_is_room(folder):
    options = {"max_concurrent": 1, "max_queue_size": 1}
    with serving(folder, options) as served, Steps(served.llm) as steps:
        first = served.send(TEXT, SHORT)
        until(lambda: steps.begun == 1)
        with first, served.send(TEXT, SHORT) as second:
            until(lambda: served.llm.stats().queue_depth == 1)
            reply = served.http.post(TEXT, json=SHORT | {"stream": True})
            assert error_of(reply, 429)["code"] == "queue_full"
            assert reply.headers["retry-after"] == "1"
            steps.allow()
            assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        assert served.http.post(TEXT, json=SHORT | {"n": 4}).status_code == 200


def test_an_unsent_body_counts_as_open_until_its_client_leaves(folder):
    with serving(folder, max_open_requests=1) as served:
        with served.send_bytes(TEXT, b"", "Content-Length: 9\r\nExpect: 100-continue") as stalled:
            assert stalled.recv(1000).startswith(b"HTTP/1.1 100")
            assert error_of(served.http.post(TEXT, json=SHORT), 429)["code"] == "too_many_requests"
        until(lambda: served.metric("dunnock_http_requests_total", status="499") == 1)
        assert served.http.post(TEXT, json=SHORT).status_code == 200


def test_a_body_that_stops_coming_is_a_408(folder):
    with (
        serving(folder, stall_seconds=0.05) as served,
        served.send_bytes(TEXT, b"{", "Content-Length: 9") as stalled,
    ):
        assert stalled.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_stops_reading_delays_nobody_and_is_dropped(folder):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with (
        serving(folder, {"max_concurrent": 32}, stall_seconds=0.2) as served,
        served.send(CHAT, body | {"stream": True, "priority": 1}, receive_buffer=1024),
    ):
        until(lambda: served.metric("dunnock_generated_tokens_total") > 0)
        with served.send(TEXT, SHORT) as other:  # in one piece, so that its body cannot be late
            assert other.recv(12) == b"HTTP/1.1 200"
        until(lambda: served.metric("dunnock_http_requests_total", route=CHAT) == 1)
        until(lambda: served.metric("dunnock_requests") == 0)
        assert served.llm.stats().total_completed < body["n"]


def test_streams_and_small_requests_pass_a_large_body(served, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slowly(tokenizer, text):
        entered.set()
        assert release.wait(PATIENCE)
        return [5]

    monkeypatch.setattr("dunnock.server.openai.tokens.encode_prompt", slowly)
    with ExitStack() as stack:
        body = {"prompt": "a" * 100_000}
        large = [stack.enter_context(served.send("/tokenize", body)) for _ in range(40)]
        assert entered.wait(PATIENCE)
        assert len(served.events(TEXT, **SHORT)) == 3
        release.set()
        assert {connection.recv(12) for connection in large} == {b"HTTP/1.1 200"}


def test_requests_that_overfill_the_cache_all_finish_as_they_would_alone(folder):
    bodies = [LONG | {"prompt": [i] * 100, "max_tokens": 50, "temperature": 0} for i in (5, 6, 7)]
    with serving(folder, {"kv_cache_tokens": 256, "precision": "f32"}) as served:

        def answer(body):
            return served.http.post(TEXT, json=body).json()["choices"]

        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(answer, bodies))
        assert together == [answer(body) for body in bodies]


def test_a_fault_in_mid_stream_reaches_the_client_as_an_error(folder):
    with serving(folder) as served, Steps(served.llm) as steps:
        create = served.client.completions.create
        stream = create(model="tiny", prompt="Hello", stream=True, extra_body={"ignore_eos": True})
        steps.allow(1)
        next(stream)
        steps.fault = InferenceError("the logits caught fire")
        steps.allow()
        with pytest.raises(openai.APIError, match="caught fire"):
            next(stream)
        assert error_of(served.http.post(TEXT, json=SHORT), 500)["code"] == "inference_failed"
        steps.fault = None
        assert served.http.post(TEXT, json=SHORT).status_code == 200


def test_when_the_engine_dies_every_request_fails_and_health_says_so(folder):
    with (
        serving(folder, {"max_concurrent": 1}) as served,
        Steps(served.llm) as steps,
        ThreadPoolExecutor(2) as pool,
    ):
        whole = pool.submit(served.http.post, TEXT, json=LONG)
        streamed = pool.submit(served.events, TEXT, **LONG)
        until(lambda: served.metric("dunnock_requests") == 2)
        steps.fault = SystemExit()
        steps.allow()
        assert error_of(whole.result(), 503)["code"] == "engine_stopped"
        assert streamed.result()[-1]["error"]["code"] == "engine_stopped"
        error_of(served.http.post(TEXT, json=LONG | {"stream": True}), 503)
        error_of(served.http.get("/health"), 503)
        assert served.metric("dunnock_engine_up") == 0


def test_requests_that_outlast_the_drain_are_told(folder):
    with serving(folder) as served, Steps(served.llm) as steps, ThreadPoolExecutor(2) as pool:
        whole = pool.submit(served.http.post, TEXT, json=LONG)
        streamed = pool.submit(served.events, TEXT, **LONG)
        until(lambda: served.metric("dunnock_requests") == 2)
        served.server.stop()
        until(lambda: served.llm.engine._is_stopping)
        until(lambda: served.server._listener.fileno() == -1)
        steps.allow()
        assert "shutting down" in error_of(whole.result(), 503)["message"]
        assert "shutting down" in streamed.result()[-1]["error"]["message"]


def test_metrics_count_what_was_served(folder):
    with serving(folder) as served:
        for _ in range(2):
            reply = served.http.post(TEXT, json=SHORT | {"prompt": [5] * 100}).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        for name, value in {
            "prompt_tokens_total": 200,
            "generated_tokens_total": 6,
            "requests_finished_total": 2,
            "time_to_first_token_seconds_count": 2,
            "token_gap_seconds_count": 4,
            "request_latency_seconds_count": 2,
            "prefix_cache_hits_total": 1,
            "prefix_cache_hit_tokens_total": cached,
            "kv_cached_tokens": cached,
            "kv_capacity_tokens": 16 * 512,
            "engine_up": 1,
        }.items():
            assert served.metric(f"dunnock_{name}", model="tiny") == value, name
        assert "dunnock_preemptions_total{" in served.http.get("/metrics").text


def test_a_route_needs_no_http(served):
    [route] = [route for route in ROUTES if route.path == TEXT]
    body = SHORT | {"temperature": 0}
    responding = respond(served.models, ServerSettings(), route, json.dumps(body).encode(), "")
    reply = json.loads("".join(asyncio.run(responding).content))
    assert reply["choices"] == served.http.post(TEXT, json=body).json()["choices"]
