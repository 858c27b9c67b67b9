"""Fixed workloads for an OpenAI-compatible server on loopback.

Prompts are seeded token ids, so every server does the same work. Each run needs a fresh server,
or its prefix cache would answer.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise
from typing import NamedTuple

_SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "seed": 0, "ignore_eos": True}


class Workload(NamedTuple):
    clients: int
    shared_tokens: int  # at the start of every prompt
    own_tokens: list[int]  # that follow, for each request
    answer_tokens: int


WORKLOADS = {
    "chat": Workload(16, 0, [64, 192, 320, 448] * 8, 128),
    "document": Workload(8, 2048, [24] * 16, 32),
}


def run(workload: Workload, port: int) -> tuple[float, float]:
    """Output tokens a second, and the longest gap within a stream in seconds."""
    source, ids = random.Random(0), range(1000, 30000)
    shared = source.choices(ids, k=workload.shared_tokens)
    prompts = [shared + source.choices(ids, k=count) for count in workload.own_tokens]
    started = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        streams = list(clients.map(lambda x: _stream(port, x, workload.answer_tokens), prompts))
    rate = len(prompts) * workload.answer_tokens / (time.perf_counter() - started)
    return rate, max(after - before for times in streams for before, after in pairwise(times))


def _stream(port: int, prompt: list[int], length: int) -> list[float]:
    """When each event of one completion came."""
    body = {"prompt": prompt, "max_tokens": length, "stream": True, **_SAMPLING}
    body["stream_options"] = {"include_usage": True}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"the server answered {reply.status}: {reply.read().decode()}")
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    written = json.loads(events[-1][1].removeprefix(b"data: "))["usage"]["completion_tokens"]
    if written != length:
        raise RuntimeError(f"the server wrote {written} tokens of {length}")
    return [moment for moment, _ in events]
