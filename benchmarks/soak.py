"""Put each kind of load in turn on a server of its own, and print one JSON object.

    python benchmarks/soak.py MODEL                             every kind, for five minutes
    python benchmarks/soak.py MODEL --kind crowd --seconds 15   one kind alone
    python benchmarks/soak.py MODEL -- --kv-cache-tokens 2048   with flags for `dunnock serve`

Meanwhile, one process polls /health and another reads a steady stream, and the report gives the
longest stall of each under each kind. Needs Linux.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from soak_kinds import KINDS, PATIENCE, TEXT, Load, connect, large_tokenize, many_choices_body

MOST_IDLE_CPU = 0.01  # of one core
MOST_GROWTH_MB = 32
MOST_EXIT_SECONDS = 3  # with --drain-seconds 1
MOST_BYSTANDER_SECONDS = 2
LEAST_STREAM_SHARE = 0.4  # of its own speed, beside bulk embedding
FEWEST_STEADY_ROUNDS = 4
STREAM = {"prompt": [7, 8], "max_tokens": 400, "ignore_eos": True, "stream": True, "priority": -2}


class Probe:
    """Times one client in a process of its own, so that the other clients cannot delay it."""

    def __init__(self, waits, url: str) -> None:
        self._totals = multiprocessing.Array("d", 2)  # the number of waits, and the longest
        self.process = multiprocessing.Process(target=self._run, args=(waits, url), daemon=True)
        self.process.start()

    def _run(self, waits, url: str) -> None:
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as http:
            for seconds in waits(http):
                with self._totals.get_lock():
                    self._totals[:] = self._totals[0] + 1, max(self._totals[1], seconds)

    def take(self) -> tuple[float, float]:
        """The number of waits since the last call, and the longest of them."""
        with self._totals.get_lock():
            totals, self._totals[:] = self._totals[:], (0, 0)
        return totals


def health_waits(http: httpx.Client):
    """Each check makes a new connection, as a load balancer's does. A failure is a longer wait."""
    started = time.monotonic()
    while True:
        with suppress(httpx.HTTPError):
            http.get("/health", headers={"connection": "close"}).raise_for_status()
            yield time.monotonic() - started
            started = time.monotonic() + 0.02
        time.sleep(0.02)


def token_gaps(http: httpx.Client):
    """The time that a stream spends in the queue is not a gap."""
    while True:
        with suppress(httpx.HTTPError), http.stream("POST", TEXT, json=STREAM) as reply:
            last = None
            for _ in filter(None, reply.iter_lines()):
                if last is not None:
                    yield time.monotonic() - last
                last = time.monotonic()
        time.sleep(0.05)


async def metrics(url: str) -> Counter:
    """Each metric summed over its labels, and the most KV tokens that a model has over capacity."""
    async with connect(url) as http:
        for tries_left in reversed(range(100)):  # a server that is out of descriptors drops some
            try:
                text = (await http.get("/metrics")).text
                break
            except httpx.TransportError:
                if not tries_left:
                    raise
                await asyncio.sleep(0.3)
    totals, excess = Counter(), Counter()
    signs = {"kv_used_tokens": 1, "kv_cached_tokens": 1, "kv_capacity_tokens": -1}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            name = name.removeprefix("dunnock_")
            totals[name] += int(value)
            if name == "http_requests_total" and labels["status"].startswith("5"):
                totals["replies_5xx"] += int(value)
            excess[labels.get("model")] += int(value) * signs.get(name, 0)
    totals["kv_over_capacity"] = max(0, *excess.values())
    return totals


async def settle(url: str, most_requests: int) -> Counter:
    """Wait for the engines to drop the requests whose clients have left."""
    for _ in range(100):
        await asyncio.sleep(0.2)
        if (now := await metrics(url))["requests"] <= most_requests:
            break
    return now


async def turn(kind: str, load: Load, server: psutil.Process, probes: list, seconds: float) -> dict:
    """Run one kind, and then hang up all of its clients."""
    for probe in probes:
        probe.take()
    started, peak, over = time.monotonic(), 0, 0
    clients = asyncio.create_task(KINDS[kind].run(load))
    seconds = PATIENCE if KINDS[kind].finishes else seconds
    while not clients.done() and time.monotonic() - started < seconds:
        await asyncio.wait([clients], timeout=0.5)
        peak = max(peak, server.memory_info().rss >> 20)
        over = max(over, (await metrics(load.url))["kv_over_capacity"])
    tokens, stream_stall = probes[1].take()
    speed = tokens / (time.monotonic() - started)
    clients.cancel()
    with suppress(asyncio.CancelledError):
        await clients
    now = await settle(load.url, most_requests=1)
    return {
        "health_stall": round(probes[0].take()[1], 3),
        "stream_stall": round(max(stream_stall, probes[1].take()[1]), 3),
        "stream_tokens_per_second": round(speed, 1),
        "bystander_wait": round(load.bystander_wait, 3),
        "peak_memory_mb": peak,
        "memory_mb": server.memory_info().rss >> 20,
        "kv_tokens": now["kv_used_tokens"] + now["kv_cached_tokens"],
        "kv_over_capacity": over,
        "outcomes": load.outcomes,
    }


async def soak(url: str, server: psutil.Process, log: Path, args: argparse.Namespace) -> dict:
    probes = [Probe(health_waits, url), Probe(token_gaps, url)]
    turns, memory, started = defaultdict(list), {}, time.monotonic()
    with log.open() as lines:
        for number in count():
            kind = args.kind[number % len(args.kind)]
            if number >= len(args.kind) and time.monotonic() - started >= args.seconds:
                break
            load = Load(url, args.clients, f"{args.seed} {number}")
            result = await turn(kind, load, server, probes, args.turn_seconds)
            result["tracebacks"] = lines.read().count("Traceback")
            turns[kind].append(result)
            elapsed = round(time.monotonic() - started)
            memory[elapsed] = result["memory_mb"]
            print(json.dumps({"seconds": elapsed, "kind": kind, **result}), file=sys.stderr)
    for probe in probes:
        probe.process.kill()
    await settle(url, most_requests=0)
    await asyncio.sleep(args.idle_seconds / 2)  # for abandoned work that cannot be interrupted
    before = sum(server.cpu_times()[:2])
    await asyncio.sleep(args.idle_seconds)
    idle_cpu = (sum(server.cpu_times()[:2]) - before) / args.idle_seconds
    end = await metrics(url)
    # Leave abandoned work behind, which must not delay the server's exit.
    load = Load(url, 1, "")
    await asyncio.gather(load.abandon(TEXT, many_choices_body()), load.abandon(*large_tokenize()))
    return {
        "kinds": {kind: worst_of(results) for kind, results in turns.items()},
        "replies_5xx": end["replies_5xx"],
        "generated_tokens": end["generated_tokens_total"],
        "preemptions": end["preemptions_total"],
        "unfinished_requests": end["requests"],
        "leaked_kv_tokens": end["kv_used_tokens"],
        "idle_cpu": round(idle_cpu, 4),
        "steady_growth_mb": steady_growth(list(zip(*turns.values(), strict=False))),
        "memory_mb": memory,
    }


def worst_of(turns: list[dict]) -> dict:
    highest = "health_stall stream_stall bystander_wait peak_memory_mb kv_over_capacity"
    return {name: max(each[name] for each in turns) for name in highest.split()} | {
        "stream_tokens_per_second": min(each["stream_tokens_per_second"] for each in turns),
        "tracebacks": sum(each["tracebacks"] for each in turns),
        "outcomes": sum((each["outcomes"] for each in turns), Counter()),
    }


def steady_growth(rounds: list[tuple[dict, ...]]) -> int | None:
    """How far memory rose from the first half of the rounds to the second, counting from the one
    that filled the KV cache. None if there are too few.
    """
    held = [max(each["kv_tokens"] for each in turns) for turns in rounds]
    full = next(at for at, tokens in enumerate(held) if tokens >= 0.97 * max(held))
    steady = [min(each["memory_mb"] for each in turns) for turns in rounds[full:]]
    half = len(steady) // 2
    return max(steady[half:]) - max(steady[:half]) if len(steady) >= FEWEST_STEADY_ROUNDS else None


def failures(report: dict, most_stall: float) -> list[str]:
    checks = {
        "idle_cpu": report["idle_cpu"] > MOST_IDLE_CPU,
        "steady_growth_mb": (report["steady_growth_mb"] or 0) > MOST_GROWTH_MB,
        "exit_seconds": report["exit_seconds"] > MOST_EXIT_SECONDS,
    }
    for name in ("unfinished_requests", "leaked_kv_tokens", "tracebacks", "exit_code"):
        checks[name] = report[name]
    kinds = report["kinds"]
    # Those that a client saw are judged with their kind's outcomes.
    seen = sum(worst["outcomes"]["status_500"] for worst in kinds.values())
    checks["replies_5xx"] = report["replies_5xx"] > seen
    checks["chats.answered"] = "chats" in kinds and not kinds["chats"]["outcomes"]["answered"]
    if "quiet" in kinds and "bulk_embedding" in kinds:
        alone, beside = (kinds[k]["stream_tokens_per_second"] for k in ("quiet", "bulk_embedding"))
        checks["bulk_embedding.stream_share"] = beside < LEAST_STREAM_SHARE * alone
    for kind, worst in kinds.items():
        _, expected, may_stall, _ = KINDS[kind]
        checks[f"{kind}.stream"] = not may_stall and not worst["stream_tokens_per_second"]
        checks[f"{kind}.outcomes"] = set(worst["outcomes"]) - {*expected, "hung_up"}
        checks[f"{kind}.kv_over_capacity"] = worst["kv_over_capacity"]
        checks[f"{kind}.bystander_wait"] = worst["bystander_wait"] > MOST_BYSTANDER_SECONDS
        for name in ("health_stall", "stream_stall"):
            checks[f"{kind}.{name}"] = not may_stall and worst[name] > most_stall
    return [name for name, failed in checks.items() if failed]


def wait_for_url(server: subprocess.Popen, log: Path) -> str:
    deadline = time.monotonic() + PATIENCE
    while not (found := re.search(r"serving .* at (http://127\.0\.0\.1:\d+)\n", log.read_text())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"the server did not start:\n{log.read_text()}")
        time.sleep(0.1)
    return found[1]


def read_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--kind", action="append", choices=KINDS, help="repeatable; all by default")
    parser.add_argument("--seconds", type=float, default=300, help="each kind gets a turn anyway")
    parser.add_argument("--turn-seconds", type=float, default=15)
    parser.add_argument("--idle-seconds", type=float, default=10)
    parser.add_argument("--clients", type=int, default=256, help="of the kind chats")
    parser.add_argument("--descriptors", type=int, default=1024, help="the server's ulimit -n")
    parser.add_argument("--address-space-gb", type=int, default=8, help="the server's ulimit -v")
    parser.add_argument("--most-stall", type=float, default=0.25, help="in seconds")
    parser.add_argument("--seed", type=int, default=0)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    if min(args.clients, args.seconds, args.turn_seconds, args.idle_seconds) <= 0:
        parser.error("--clients and the numbers of seconds must be above 0")
    args.kind = list(dict.fromkeys(args.kind or KINDS))
    return args, sys.argv[split + 1 :]


def main() -> None:
    args, flags = read_arguments()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def limit_server() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (args.descriptors,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (args.address_space_gb << 30,) * 2)

    command = [sys.executable, "-m", "dunnock", "serve", f"chat={args.model}"]
    command += [f"embedder={args.embedder}", *flags, "--host=127.0.0.1", "--port=0"]
    command += ["--drain-seconds=1"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        server = subprocess.Popen(command, stderr=file, preexec_fn=limit_server)
        try:
            url = wait_for_url(server, log)
            report = asyncio.run(soak(url, psutil.Process(server.pid), log, args))
            server.terminate()
            started = time.monotonic()
            report["exit_code"] = server.wait(PATIENCE)
            report["exit_seconds"] = round(time.monotonic() - started, 2)
        except (httpx.HTTPError, psutil.Error) as error:
            why = f"the server stopped answering ({error!r}); its exit code is {server.poll()}"
            raise SystemExit(f"{log.read_text()[-4000:]}\n{why}") from None
        finally:
            server.kill()
            server.wait()
        text = log.read_text()
    report["tracebacks"] = text.count("Traceback")
    if report["tracebacks"]:
        print(text[text.index("Traceback") :][:4000], file=sys.stderr)
    report["failures"] = failures(report, args.most_stall)
    print(json.dumps(report))
    sys.exit(bool(report["failures"]))


if __name__ == "__main__":
    main()
