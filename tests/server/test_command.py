"""`dunnock serve` as its own process."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from dunnock.backends.cpu.jit.isa import choose
from tests.server.serving import PATIENCE, TEXT

SERVE = [sys.executable, "-m", "dunnock", "serve"]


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
