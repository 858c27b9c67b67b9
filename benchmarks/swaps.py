"""A server's memory over many swaps of models, and what a load does to a running stream.

python benchmarks/swaps.py MODEL MODEL... --max-memory-gb 1 [--swaps 200] [-- FLAGS OF SERVE]

The models are names from `dunnock list`. They are asked in turn, under a budget that should hold
only one. Then, with no budget, the first streams while each other is loaded and unloaded.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice, pairwise

import httpx
import psutil

LONG_PROMPT = "The dunnock is a small brown bird that creeps through hedges. " * 40


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process, list[str]]]:
    command = [sys.executable, "-m", "dunnock", "serve", "--port=0", *flags]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            url = next(filter(None, (re.search(r" at (http\S+)", line) for line in server.stderr)))
            log: list[str] = []
            reader.submit(log.extend, server.stderr)
            with httpx.Client(base_url=url[1], timeout=600, trust_env=False) as http:
                http.get("/api/tags").raise_for_status()
                yield http, psutil.Process(server.pid), log
        finally:
            server.terminate()


def ask(http: httpx.Client, model: str, **fields: object) -> dict:
    body = {"model": model, "stream": False, "options": {"num_predict": 4}, **fields}
    return http.post("/api/generate", json=body).raise_for_status().json()


def megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def swap(models: list[str], swaps: int, flags: list[str]) -> None:
    with serving(flags) as (http, server, log):
        print(f"before any load: {megabytes(server):.0f} MB")
        peak, loads, every = 0.0, [], max(1, swaps // 10)
        for count, model in enumerate(islice(cycle(models), swaps), 1):
            loads.append(ask(http, model, prompt=LONG_PROMPT)["load_duration"] / 1e9)
            peak = max(peak, megabytes(server))
            if count % every == 0:
                ask(http, model, keep_alive=0)
                held = f"{server.num_threads()} threads, {server.num_fds()} descriptors"
                print(f"after {count} swaps, with none loaded: {megabytes(server):.0f} MB, {held}")
        unloads = sum("unloaded" in line for line in log)
        print(f"{unloads} unloads; at most {peak:.0f} MB with one loaded")
        print(f"a swap takes {statistics.median(loads):.2f} s")


def stalls(streaming: str, others: list[str], flags: list[str]) -> None:
    with serving(flags) as (http, _, _), ThreadPoolExecutor(1) as apart:
        for other in [None, *others]:
            body = {"model": streaming, "prompt": "Once", "max_tokens": None, "ignore_eos": True}
            times, work = [], None
            with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
                for line in filter(None, reply.iter_lines()):
                    assert "choices" in json.loads(line.removeprefix("data: "))
                    times.append(time.perf_counter())
                    work = work or apart.submit(load_and_unload, http, other)
                    if work.done():
                        break
            work.result()
            longest = max(after - before for before, after in pairwise(times))
            rate = len(times) / (times[-1] - times[0])
            print(f"beside {other or 'nothing'}: {rate:.0f} tokens/s, longest gap {longest:.3f} s")


def load_and_unload(http: httpx.Client, model: str | None) -> None:
    if model is None:
        time.sleep(2)
    else:
        ask(http, model)
        ask(http, model, keep_alive=0)


def main() -> None:
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--max-memory-gb", required=True)
    parser.add_argument("--swaps", type=int, default=200)
    options = parser.parse_args(own)
    if options.swaps:
        swap(options.models, options.swaps, [*flags, f"--max-memory-gb={options.max_memory_gb}"])
    stalls(options.models[0], options.models[1:], flags)


if __name__ == "__main__":
    main()
