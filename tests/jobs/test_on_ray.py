"""A real cluster of one node, which talks to nothing but loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from dunnock import LLM
from tests.cli.commands import dunnock
from tests.contexts import tiny_folder
from tests.jobs.batches import by_id, ended, request, results, start, steady, write
from tests.server.serving import CHAT, HELLO, TEXT, error_of, serving

pytestmark = pytest.mark.heavy

PATIENCE = 600  # seconds; only a test that fails waits that long
# Blocks group the texts differently, and an f16 cache would magnify the last bit.
EXACT = ("--kv-type", "f32")

# `ray.init` and not `ray start`, which would offer Ray Client and leave its address for `auto`.
HEAD = """
import ray, sys
context = ray.init("local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
                   object_store_memory=200 << 20, _temp_dir=sys.argv[1])
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
PIPELINE = """
import json, ray, sys
from dunnock.jobs.stages import EmbedStage, RespondStage
ray.init(sys.argv[1])
def stage(data, kind, **options):
    return data.map_batches(
        kind, fn_constructor_args=[sys.argv[2]], batch_size=8, num_cpus=0.5,
        fn_constructor_kwargs={"backend": "reference", **options},
        compute=ray.data.ActorPoolStrategy(size=1))
body = json.dumps({"prompt": "Hello", "max_tokens": 3, "temperature": 0})
data = ray.data.from_items([{"title": "one", "url": "/v1/completions", "body": body}])
[row] = stage(stage(data, RespondStage), EmbedStage, column="title").take_all()
print("row", json.dumps({**row, "embedding": row["embedding"].tolist()}, default=int))
"""
# The first worker to answer row 50 is killed before it hands that block back.
MORTAL = """
import os, signal
from dunnock.jobs import ray_data
class Mortal(ray_data.RespondStage):
    def __call__(self, batch):
        results = super().__call__(batch)
        if 50 in batch["key"] and not os.path.exists({grave!r}):
            os.mkdir({grave!r})
            os.kill(os.getpid(), signal.SIGKILL)
        return results
ray_data.RespondStage = Mortal
"""


class Cluster:
    def __init__(self, head, address, env):
        self.head, self.address, self.env = head, address, env

    def start(self, command, *rest, **options):
        return start(command, *rest, "--ray", self.address, env=self.env, **options)

    def workers(self, name):
        """Ray names a worker's process after its actor."""
        found = []
        for process in psutil.Process(self.head.pid).children(recursive=True):
            with suppress(psutil.Error):
                if name in " ".join(process.cmdline()):
                    found.append(process)
        return found


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sockets in it
        # Without this file, Ray asks cloud metadata addresses where it is, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DATA_USAGE_DISABLED": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: loopback, and no probing
            "OMP_NUM_THREADS": "1",
            # Or a busy machine decides: Ray gives up on a slow start, kills workers when memory is
            # short, and passes over a replica that takes 0.1 s to say how busy it is.
            "RAY_raylet_start_wait_time_s": f"{PATIENCE}",
            "RAY_worker_register_timeout_seconds": f"{PATIENCE}",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "10",
            "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "10",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD, home], env=env, **pipes) as head:
            address = next(line for line in head.stdout if line.startswith("address")).split()[1]
            assert address.startswith("127.0.0.1:")
            yield Cluster(head, address, env)
            started = psutil.Process(head.pid).children(recursive=True)
            head.stdin.close()
            for process in psutil.wait_procs(started, timeout=15)[1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def finish(process):
    with ended(process):
        told = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, told


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def test_batch_equals_one_process_though_a_worker_is_killed(cluster, tmp_path):
    slow = {"max_tokens": 6, "ignore_eos": True, "seed": 1}
    lines = [request(f"r{key}", prompt=f"Hello {key}", **slow) for key in range(160)]
    lines += [
        "bad",
        request("r1"),
        request("refused", n=0),
        request("e", "/v1/embeddings", input="a"),
    ]
    source, out = write(tmp_path / "in.jsonl", lines), tmp_path / "ray.jsonl"
    mortal, flags = MORTAL.format(grave=str(tmp_path / "grave")), ("--replicas", 2, *EXACT)
    code, told = finish(cluster.start("batch", source, "-o", out, *flags, first=mortal))
    assert (code, (tmp_path / "grave").exists()) == (0, True), told
    dunnock("batch", source, "-o", tmp_path / "one.jsonl", *EXACT)
    assert by_id(out) == by_id(tmp_path / "one.jsonl")
    assert "already has 164 of 164" in dunnock("batch", source, "-o", out).err


def test_embed_equals_one_process(cluster, tmp_path):
    lines = [{"text": f"text {key}"} for key in range(100)]
    lines[3:6] = ["bad", {"text": "long " * 3000}, {"text": "\ud800"}]
    source = write(tmp_path / "in.jsonl", lines)
    flags = ("--dimensions", 8, *EXACT)
    process = cluster.start("embed", source, "-o", tmp_path / "ray.npy", "--replicas", 2, *flags)
    code, told = finish(process)
    assert (code, "3 of 100 rows have no vector" in told) == (1, True), told
    dunnock("embed", source, "-o", tmp_path / "one.npy", *flags)
    np.testing.assert_allclose(
        np.load(tmp_path / "ray.npy"), np.load(tmp_path / "one.npy"), atol=1e-5
    )


def test_a_table_equals_one_process_and_resumes_either_way(cluster, tmp_path):
    lines = [{"text": f"text {key}"} for key in range(60)]
    lines[3:6] = ["bad", {"text": "long " * 3000}, {"text": "\ud800"}]
    source, out = write(tmp_path / "in.jsonl", lines), tmp_path / "ray.jsonl"
    flags = ("--prompt", "{text}", "--choices", "ab", "--choices", "c", "--choices", "d", *EXACT)
    flags += ("--temperature", 2, "--seed", 1)
    dunnock("batch", source, "-o", tmp_path / "one.jsonl", *flags)
    journal = (tmp_path / "one.jsonl.resume").read_bytes().splitlines(keepends=True)
    (tmp_path / "ray.jsonl.resume").write_bytes(b"".join(journal[:3]))
    code, told = finish(cluster.start("batch", source, "-o", out, "--replicas", 2, *flags))
    assert (code, "already has 2 of 60" in told, "57 of 60 rows" in told) == (0, True, True), told
    assert steady(results(out)) == steady(results(tmp_path / "one.jsonl"))
    assert "already has 60 of 60" in dunnock("batch", source, "-o", out, *flags).err


def test_a_mistake_on_a_worker_is_one_message(cluster, tmp_path):
    source = write(tmp_path / "in.jsonl", [request("a")])
    code, told = finish(cluster.start("batch", source, "-o", tmp_path / "out", "--kv-type", "q1"))
    assert code == 1
    assert f"dunnock: error: {tiny_folder()}: kv_type" in told
    assert "Traceback" not in told


def test_the_stages_fit_a_pipeline_of_ones_own(cluster):
    line = [sys.executable, "-c", PIPELINE, cluster.address, tiny_folder()]
    done = subprocess.run(line, env=cluster.env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    row = json.loads(next(line[4:] for line in done.stdout.splitlines() if line[:4] == "row "))
    assert (row["title"], row["status_code"], row["error"]) == ("one", 200, "")
    with LLM(tiny_folder(), backend="reference") as llm:
        np.testing.assert_allclose(row["embedding"], llm.embed("one")[0], atol=1e-5)
    assert json.loads(row["response"])["usage"]["completion_tokens"] == 3


def address_of(server):
    said = []
    for line in server.stderr:
        if found := re.search(r" serving .* at (http://127\.0\.0\.1:\d+)$", line):
            return found[1]
        said.append(line)
    pytest.fail("".join(said))


def test_replicas_serve_as_one_server_does(cluster):
    flags = ("--replicas", 2, "--port", 0, "--api-key", "k", "--max-body-bytes", 5000)
    options = {"headers": {"authorization": "Bearer k"}, "timeout": PATIENCE, "trust_env": False}
    with (
        ended(cluster.start("serve", *flags)) as process,
        httpx.Client(base_url=address_of(process), **options) as http,
        serving({str(tiny_folder()): tiny_folder()}) as one,
    ):
        assert http.get("/health").json() == {"status": "ok"}
        assert steady(http.get("/v1/models").json()) == steady(one.http.get("/v1/models").json())
        chat = {"messages": HELLO, "max_tokens": 5, "seed": 1}
        for path, body in [(CHAT, chat), (TEXT, {"top_p": 7}), ("/v1/embeddings", {"input": "a"})]:
            ours, theirs = http.post(path, json=body), one.http.post(path, json=body)
            assert ours.status_code == theirs.status_code
            assert steady(ours.json()) == steady(theirs.json())
            assert ours.headers.get("dunnock-warning") == theirs.headers.get("dunnock-warning")
        turn = {"max_output_tokens": 1}
        for text in "abcdefgh":
            reply = http.post("/v1/responses", json=turn | {"input": text}).json()
            turn["previous_response_id"] = reply["id"]
        *events, done, _ = http.post(CHAT, json=chat | {"stream": True}).text.split("\n\n")
        assert done == "data: [DONE]"
        assert [steady(json.loads(e[6:])) for e in events] == steady(one.events(CHAT, **chat))

        error_of(http.post(CHAT, json=chat, headers={"authorization": "Bearer no"}), 401)
        error_of(http.post(CHAT, json=chat, headers={"host": "other.example"}), 400)
        error_of(http.post(TEXT, json={"prompt": "a" * 5000}), 413)

        for start_of_prompt in "abcdefgh":  # by chance, all would find their cache 1 time in 256
            prompt = f"{start_of_prompt} hello" * 40
            for end in "12":
                reply = http.post(TEXT, json={"prompt": prompt + end, "max_tokens": 1}).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        def shows_its_work():  # it asks any one replica
            http.post(CHAT, json=chat)
            return http.get("/engine").json()["models"][0]["seconds"]

        eventually(shows_its_work)

        replicas = cluster.workers("ServeReplica")
        assert len(replicas) == 2
        endless = {"prompt": ["a"] * 256, "max_tokens": 450, "ignore_eos": True, "stream": True}
        with http.stream("POST", TEXT, json=endless) as reply:
            lines = reply.iter_lines()
            next(lines)
            for replica in replicas:
                replica.kill()
            *_, last, done = filter(None, lines)
        assert (json.loads(last[6:])["error"]["code"], done) == ("engine_stopped", "data: [DONE]")
        # A request waits while Ray notices the deaths and starts new replicas.
        eventually(lambda: http.post(CHAT, json=chat).status_code == 200)

        process.send_signal(signal.SIGTERM)
        code, told = finish(process)
    assert code == 0, told
    eventually(lambda: not cluster.workers("ServeReplica"))
