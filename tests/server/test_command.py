"""`dunnock serve` as its own process."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from dunnock.backends.cpu.jit.isa import choose
from tests.contexts import random_tokens
from tests.server.serving import PATIENCE, TEXT, until
from tests.tiny import tiny_model

SERVE = [sys.executable, "-m", "dunnock", "serve"]
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
UNSENT_BODY = (
    b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: 14\r\nExpect: 100-continue\r\n\r\n"
)


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_it_serves_its_models_and_drains_on_sigterm(folder, tmp_path):
    config = tmp_path / "models.toml"
    config.write_text(f"[short]\nsource = '{folder}'\nmax_model_len = 64\nbackend = 'reference'")
    command = [*SERVE, f"tiny={folder}", "--config", config, "--port=0", "--max-model-len=500"]
    command.append(f"--drain-seconds={PATIENCE}")
    environment = os.environ | {"DUNNOCK_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert f"the {choose().name} instruction set" in process.stderr.readline()
            lines = (re.search(r"serving tiny, short at (\S+)", line) for line in process.stderr)
            url = next(filter(None, lines))[1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                assert http.get("/health").status_code == 200
                assert http.get("/v1/models").status_code == 401
                http.headers["authorization"] = "Bearer sesame"
                models = http.get("/v1/models").json()["data"]
                assert [model["max_model_len"] for model in models] == [500, 64]
                assert 'dunnock_generated_tokens_total{model="tiny"} 0' in http.get("/metrics").text

                body = {"prompt": "a", "max_tokens": 400, "n": 8, "ignore_eos": True}
                with http.stream("POST", TEXT, json=body | {"stream": True}) as reply:
                    process.send_signal(signal.SIGTERM)
                    events = [line for line in reply.iter_lines() if line]
            assert (len(events), events[-1]) == (8 * 400 + 1, "data: [DONE]")
            assert process.wait(PATIENCE) == 0
            log = process.stderr.read()
            assert f"{reply.headers['x-request-id']} {TEXT} 200" in log
            assert "Traceback" not in log and "sesame" not in log
        finally:
            process.kill()


def test_a_port_in_use_is_one_message(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run([*SERVE, folder, "--port", port], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"dunnock: error: cannot listen on 127.0.0.1 port {port}")
    assert done.stderr.count("\n") == 1


@contextmanager
def running(folder, prelude, backend="reference"):
    """A server that first runs the statements in `prelude`. Gives its process, address and log."""
    program = f"{prelude}\nfrom dunnock.cli import main\nmain()"
    flags = ["--port=0", f"--backend={backend}", "--drain-seconds=1"]
    with tempfile.TemporaryDirectory() as logs, (log := Path(logs, "log")).open("w") as file:
        command = [sys.executable, "-c", program, "serve", folder, *flags]
        with subprocess.Popen(command, stderr=file) as process:
            try:
                until(lambda: " at http" in log.read_text())
                yield process, ("127.0.0.1", int(re.search(r":(\d+)\n", log.read_text())[1])), log
            finally:
                process.kill()


def limiting(soft, hard):
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"


def status_of(connection):
    return connection.recv(1000)[9:12]


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on sockets")
@pytest.mark.parametrize("loop", ["pass", "import sys; sys.modules['uvloop'] = None"])
@pytest.mark.parametrize("held_by", ["requests", "silence", "keep-alive"])
def test_health_answers_however_the_descriptors_are_held(folder, held_by, loop):
    first = {"requests": UNSENT_BODY, "silence": b"", "keep-alive": HEALTH}[held_by]
    with (
        running(folder, f"{limiting(128, 128)}; {loop}") as (process, address, log),
        ExitStack() as stack,
    ):
        clients = []
        for request in [first] * 150 + [HEALTH]:
            clients.append(stack.enter_context(socket.create_connection(address, PATIENCE)))
            clients[-1].sendall(request)
        assert status_of(clients.pop()) == b"200"
        if held_by == "silence":
            assert status_of(clients[0]) == b"429"
        elif held_by == "keep-alive":
            assert set(map(status_of, clients)) == {b"200"}
        else:
            most = int(re.search(r"only (\d+) requests", log.read_text())[1])
            assert Counter(map(status_of, clients)) == {b"100": most, b"429": 150 - most}
        stack.close()
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in log.read_text()


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on sockets")
def test_the_soft_limit_on_descriptors_is_raised(folder):
    with running(folder, limiting(128, 256)) as (_, address, _), ExitStack() as stack:
        for _ in range(150):
            client = stack.enter_context(socket.create_connection(address, PATIENCE))
            client.sendall(UNSENT_BODY)
            assert status_of(client) == b"100"


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_work_that_cannot_be_stopped_does_not_delay_the_exit(folder):
    prelude = (
        "import sys, time; from dunnock.server.openai import tokens\n"
        "tokens.encode_prompt = lambda *_: print('held', file=sys.stderr) or time.sleep(1e6)"
    )
    with running(folder, prelude) as (process, address, log):
        with socket.create_connection(address, PATIENCE) as client:
            client.sendall(UNSENT_BODY + b'{"prompt":"a"}')
            until(lambda: "held" in log.read_text())
        process.terminate()
        assert process.wait(PATIENCE) == 0


@pytest.mark.heavy
def test_swapping_returns_the_memory(tmp_path, own_hub, monkeypatch):
    # glibc keeps up to 64 MB at the top of each thread's arena. That would look like a leak.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    for name in "de":
        tiny_model(tmp_path / name, hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    with (
        running(f"--models-dir={tmp_path}", "", "cpu") as (process, (host, port), log),
        httpx.Client(base_url=f"http://{host}:{port}", timeout=PATIENCE, trust_env=False) as http,
    ):

        def memory_after(swaps):
            for name in "de" * swaps:
                body = {"model": name, "prompt": random_tokens(100), "max_tokens": 4}
                http.post(TEXT, json=body).raise_for_status()
                http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()
            until(lambda: (text := log.read_text()).count(" unloaded ") == text.count(" loaded "))
            return psutil.Process(process.pid).memory_info().rss

        before = memory_after(2)
        assert memory_after(10) - before < (tmp_path / "d" / "model.safetensors").stat().st_size / 2
