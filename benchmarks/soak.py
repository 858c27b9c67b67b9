"""Keep a server of its own busy with clients that hang up at random, and print one JSON object.

    python benchmarks/soak.py MODEL                       256 clients for five minutes
    python benchmarks/soak.py MODEL --seconds 60 -- --kv-cache-tokens 8192

What follows `--` goes to `dunnock serve`. A third of the clients hang up. The run fails on a server
error, a wrong reply, a leaked page or CPU use while idle, and on memory that grows after the prefix
cache has stopped growing. Needs httpx.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

WORDS = "the a small brown bird sings every morning in hedge river stone light rain and of".split()  # noqa: SIM905
MOST_IDLE_CPU = 0.01  # of one core
MOST_GROWTH_MB = 32
FEWEST_STEADY_SAMPLES = 4
PATIENCE = 600  # seconds, for the server to start or to answer
EXPECTED = {"answered", "hung_up", "status_429"}


def random_request(rng: random.Random) -> tuple[str, dict]:
    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    text = f"Notebook {rng.randrange(4)}. " * rng.choice((0, 16)) + words(rng.randrange(8, 200))
    body = {"max_tokens": rng.randrange(1, 48), "ignore_eos": True, "n": rng.choice((1, 1, 1, 2))}
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    messages = [{"role": "user", "content": text}]
    return "/v1/chat/completions", body | {"messages": messages, "logprobs": rng.random() < 0.2}


async def ask(http: httpx.AsyncClient, path: str, body: dict, most_chunks: int | None) -> str:
    async with http.stream("POST", path, json=body) as reply:
        if reply.status_code != 200:
            return f"status_{reply.status_code}"
        last, chunks = {}, 0
        async for line in reply.aiter_lines():
            if line and line != "data: [DONE]":
                last, chunks = json.loads(line.removeprefix("data: ")), chunks + 1
                if chunks == most_chunks and body.get("stream") and "error" not in last:
                    return "hung_up"
    if "error" in last:
        return "error_in_stream"
    tokens = last.get("usage", {}).get("completion_tokens")
    return "answered" if tokens == body["n"] * body["max_tokens"] else "wrong_length"


async def client(url: str, seed: int, hangs_up: bool, outcomes: Counter) -> None:
    rng, typical_wait = random.Random(seed), 10.0
    async with connect(url) as http:
        while True:
            path, body = random_request(rng)
            # A timer catches requests that wait or prefill, and a count those that decode.
            seconds = rng.uniform(0, 2 * typical_wait) if hangs_up else None
            most_chunks = rng.randint(1, body["max_tokens"]) if hangs_up else None
            started = time.monotonic()
            try:
                async with asyncio.timeout(seconds):
                    outcome = await ask(http, path, body, most_chunks)
                typical_wait = time.monotonic() - started
            except TimeoutError:
                outcome, typical_wait = "hung_up", typical_wait * 1.2
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            outcomes[outcome] += 1
            if outcome not in ("answered", "hung_up"):
                await asyncio.sleep(1)


def connect(url: str) -> httpx.AsyncClient:
    # There is no TLS here, and loading certificates for each client takes seconds.
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


async def metrics(http: httpx.AsyncClient) -> Counter:
    """Each metric, summed over its labels."""
    totals: Counter = Counter()
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for name, labels, value, *_ in family.samples:
            totals[name.removeprefix("dunnock_")] += int(value)
            totals["replies_5xx"] += int(value) * labels.get("status", "").startswith("5")
    return totals


async def soak(url: str, server: psutil.Process, args: argparse.Namespace) -> dict:
    outcomes: Counter = Counter()
    samples, started = [], time.monotonic()
    async with connect(url) as http:
        async with asyncio.TaskGroup() as group:
            clients = [
                group.create_task(client(url, args.seed * args.clients + i, i % 3 == 2, outcomes))
                for i in range(args.clients)
            ]
            while (left := started + args.seconds - time.monotonic()) > 0:
                await asyncio.sleep(min(left, args.seconds / 20))
                now = await metrics(http)
                sample = {
                    "seconds": round(time.monotonic() - started),
                    "memory_mb": server.memory_info().rss >> 20,
                    "kv_used_tokens": now["kv_used_tokens"],
                    "kv_cached_tokens": now["kv_cached_tokens"],
                }
                samples.append(sample)
                print(json.dumps(sample | outcomes), file=sys.stderr)
            for task in clients:
                task.cancel()
        for _ in range(100):
            await asyncio.sleep(0.1)
            if not (await metrics(http))["requests"]:
                break
        await asyncio.sleep(0.5)
        before = sum(server.cpu_times()[:2])
        await asyncio.sleep(args.idle_seconds)
        idle_cpu = (sum(server.cpu_times()[:2]) - before) / args.idle_seconds
        end = await metrics(http)
    return {
        "outcomes": outcomes,
        "replies_5xx": end["replies_5xx"],
        "generated_tokens": end["generated_tokens_total"],
        "preemptions": end["preemptions_total"],
        "unfinished_requests": end["requests"],
        "leaked_kv_tokens": end["kv_used_tokens"],
        "idle_cpu": round(idle_cpu, 4),
        "steady_growth_mb": steady_growth(samples),
        "memory_mb": {sample["seconds"]: sample["memory_mb"] for sample in samples},
        "kv_cached_tokens": {sample["seconds"]: sample["kv_cached_tokens"] for sample in samples},
    }


def steady_growth(samples: list[dict]) -> int | None:
    """How far memory rose once the cache stopped growing. None if the run ended before that."""
    held = [sample["kv_used_tokens"] + sample["kv_cached_tokens"] for sample in samples]
    full = next(at for at, tokens in enumerate(held) if tokens >= 0.97 * max(held))
    steady = [sample["memory_mb"] for sample in samples[full:]]
    return max(steady) - steady[0] if len(steady) >= FEWEST_STEADY_SAMPLES else None


def failures(report: dict) -> list[str]:
    checks = {
        "outcomes": set(report["outcomes"]) - EXPECTED or not report["outcomes"]["answered"],
        "idle_cpu": report["idle_cpu"] > MOST_IDLE_CPU,
        "steady_growth_mb": (report["steady_growth_mb"] or 0) > MOST_GROWTH_MB,
    }
    zeros = ("replies_5xx", "unfinished_requests", "leaked_kv_tokens", "tracebacks", "exit_code")
    return [name for name, failed in (checks | {n: report[n] for n in zeros}).items() if failed]


def wait_for_url(server: subprocess.Popen, log: Path) -> str:
    deadline = time.monotonic() + PATIENCE
    while not (found := re.search(r"serving .* at (http://127\.0\.0\.1:\d+)\n", log.read_text())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"the server did not start:\n{log.read_text()}")
        time.sleep(0.1)
    return found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--idle-seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if min(args.clients, args.seconds, args.idle_seconds) <= 0:
        parser.error("--clients, --seconds and --idle-seconds must be above 0")
    command = [sys.executable, "-m", "dunnock", "serve", args.model, *flags]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        server = subprocess.Popen([*command, "--host=127.0.0.1", "--port=0"], stderr=file)
        try:
            report = asyncio.run(soak(wait_for_url(server, log), psutil.Process(server.pid), args))
            server.terminate()
            report["exit_code"] = server.wait(60)
        finally:
            server.kill()
            server.wait()
        report["tracebacks"] = log.read_text().count("Traceback")
    report["failures"] = failures(report)
    print(json.dumps(report))
    sys.exit(bool(report["failures"]))


if __name__ == "__main__":
    main()
