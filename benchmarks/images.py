"""Prompt tokens a second with a new picture, through dunnock's server and through llama-server.

    python benchmarks/images.py MODEL.gguf MMPROJ.gguf --llama-server PATH

Both servers run on the same files and take turns. A time runs from sending the request to the whole
reply of one token, so it includes decoding and resizing the picture. With no peer, this measures
what a picture does to a running stream instead.
"""

import argparse
import base64
import io
import json
import statistics
import threading
import time
import urllib.request
from contextlib import ExitStack
from itertools import count, pairwise
from typing import Any

import numpy as np
from peers import DUNNOCK, serving
from PIL import Image

from dunnock.machine import usable_cores

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SEEDS = count()


def post(port: int, content: Any, **fields: Any) -> Any:
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}
    url, headers = (
        f"http://127.0.0.1:{port}/v1/chat/completions",
        {"Content-Type": "application/json"},
    )
    return _DIRECT.open(urllib.request.Request(url, json.dumps(body).encode(), headers))


def new_picture(port: int, size: tuple[int, int]) -> tuple[int, float]:
    """The prompt's tokens, and the seconds until the reply."""
    values = np.random.default_rng(next(_SEEDS)).integers(256, size=(40, 64, 3), dtype=np.uint8)
    Image.fromarray(values).resize(size).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    started = time.perf_counter()
    with post(port, parts, max_tokens=1) as reply:
        return json.load(reply)["usage"]["prompt_tokens"], time.perf_counter() - started


def compare(ports: dict[str, int], size: tuple[int, int], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in ports}
    for round in range(rounds + 1):  # the first one warms up
        for name, port in ports.items():
            tokens, seconds = new_picture(port, size)
            rates[name] += [tokens / seconds] * bool(round)
            print(f"{name}: {tokens} tokens in {seconds:.2f} s", flush=True)
    ours, *peers = rates.values()
    best = max(peers, key=statistics.median)
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):.0f} tokens a second")
    print(f"median ratio {statistics.median(a / b for a, b in zip(ours, best, strict=True)):.2f}")


def beside_a_stream(port: int, size: tuple[int, int]) -> None:
    new_picture(port, size)
    times: list[float] = []
    done = threading.Event()

    def stream() -> None:
        with post(port, "Tell a long story.", stream=True, ignore_eos=True) as reply:
            for line in reply:
                if done.is_set():
                    return
                times.extend([time.perf_counter()] * line.startswith(b"data"))

    (thread := threading.Thread(target=stream)).start()
    time.sleep(3)
    started = time.perf_counter()
    _, seconds = new_picture(port, size)
    done.set()
    thread.join()
    before, during = ([t for t in times if (t > started) == side] for side in (False, True))
    gap = max(later - earlier for earlier, later in pairwise([started, *during]))
    print(f"alone {len(before) / (started - times[0]):.0f} tokens a second", end="; ")
    print(f"beside a picture of {seconds:.1f} s, {len(during) / seconds:.0f}", end="; ")
    print(f"longest gap {gap:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("--llama-server")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 400))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    size, tower = tuple(arguments.size), ("--mmproj", arguments.mmproj)
    with ExitStack() as servers:
        own = serving(*DUNNOCK, "serve", arguments.model, *tower, "--speculate", "off")
        ports = {"dunnock": servers.enter_context(own)}
        for attention in ("on", "off") if arguments.llama_server else ():
            flags = (
                "-m",
                arguments.model,
                *tower,
                "-t",
                usable_cores(),
                "-c",
                8192,
                "-fa",
                attention,
            )
            peer = serving(arguments.llama_server, *flags)
            ports[f"llama-server -fa {attention}"] = servers.enter_context(peer)
        if arguments.llama_server:
            compare(ports, size, arguments.rounds)
        else:
            beside_a_stream(ports["dunnock"], size)
