"""One timing of dunnock or of a peer. Each function returns figures by name."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dunnock.machine import usable_cores

DUNNOCK = [sys.executable, "-m", "dunnock"]
Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    prompt: int = 512
    generate: int = 64
    depth: int = 0
    batch: int = 1


@dataclass(frozen=True)
class Peer:
    name: str
    tools: Path
    repack: bool
    kv_type: str = "f16"

    @property
    def is_ik(self) -> bool:
        return self.name == "ik_llama.cpp"

    def __str__(self) -> str:
        cache = f", {self.kv_type} cache" * (self.kv_type != "f16")
        return f"{self.name}, {'' if self.repack else 'not '}repacked{cache}"

    def bench(self, model: Path, work: Work) -> Figures:
        common = ["-m", model, "-t", usable_cores()]
        if work.batch > 1:
            flags = ["-rtr"] * self.repack if self.is_ik else ["--no-repack"] * (not self.repack)
            shape = ["-c", 4096, "-npp", 1, "-ntg", work.generate, "-npl", work.batch]
            tool = self.tools / "llama-batched-bench"
            table = output(tool, *common, *flags, *shape, logs=self.is_ik)  # which logs its table
            last_row = [line for line in table.splitlines() if line.startswith("|")][-1]
            return {"decode": float(last_row.split("|")[8])}
        flags = ["-rtr" if self.is_ik else "--repack", int(self.repack), "-r", 1, "-o", "json"]
        flags += ["-ctk", self.kv_type, "-ctv", self.kv_type]
        if work.prompt > 1024:  # a warm-up would be the whole prompt again
            flags += ["-w", 0] if self.is_ik else ["--no-warmup"]
        shape = ["-p", work.prompt, "-n", work.generate]
        if work.depth and self.is_ik:
            shape = ["-p", 0, "-n", 0, "-gp", f"{work.depth},{work.generate}"]
        elif work.depth:
            shape += ["-d", work.depth]
        text = output(self.tools / "llama-bench", *common, *flags, *shape)
        runs = json.loads(text[text.index("[\n") :])
        return {"decode" if run["n_gen"] else "prefill": run["avg_ts"] for run in runs}


def output(*command: object, logs: bool = False) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, check=True, capture_output=True, text=True, errors="replace")
    return done.stderr if logs else done.stdout


def bench(model: Path, work: Work) -> Figures:
    flags = [f"--{name}={value}" for name, value in vars(work).items()]
    result = json.loads(output(*DUNNOCK, "bench", model, *flags, "--json"))
    rates = {phase: result[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")}
    return {phase: rate for phase, rate in rates.items() if rate}


@contextmanager
def serving(*command: object) -> Iterator[int]:
    """Run a server on a free loopback port, and yield the port once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        Path(os.devnull).open("w") as quiet,
        subprocess.Popen(words, stdout=quiet, stderr=quiet) as server,
    ):
        try:
            for _ in range(600):
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()
