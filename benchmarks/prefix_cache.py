"""What the prefix cache on disk saves after a restart, and what writing it costs running streams.

python benchmarks/prefix_cache.py MODEL [--prompt 4000] [--rounds 9] [--folder FOLDER]

Each restart is a new process. Before a hit, the entries are dropped from the system's page cache,
so they come from the disk; that needs Linux. For the cost, two engines take turns on equal random
prompts, one of them with the cache. With --control neither has it, which shows the method's error.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from dunnock import LLM, SamplingParams

# Each gives its streams, and the tokens in each one's prompt and answer.
WORKLOADS = {"1 stream": (1, 256, 96), "16 streams": (16, 96, 48), "prefill": (1, 1024, 1)}


def prompts(llm: LLM, count: int, length: int, seed: int) -> list[list[int]]:
    return np.random.default_rng(seed).integers(llm.model.vocabulary, size=(count, length)).tolist()


def first_token(model: str, folder: str, length: int, seed: int) -> tuple[float, float, int]:
    """Seconds to load, seconds to the first token, and the tokens that were found."""
    started = time.perf_counter()
    with LLM(model, prefix_cache_dir=folder) as llm:
        loaded = time.perf_counter()
        [answer] = llm.generate(prompts(llm, 1, length, seed), SamplingParams(max_tokens=1))
        return loaded - started, time.perf_counter() - loaded, answer.cached_tokens


def forget_files(folder: str) -> None:
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restarts(model: str, folder: str, length: int) -> None:
    ratios = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for seed in range(3):
            _, afresh, _ = processes.apply(first_token, (model, folder, length, seed))
            forget_files(folder)
            time.sleep(2)  # the next process is starting
            load, hit, found = processes.apply(first_token, (model, folder, length, seed))
            print(f"afresh {afresh:.2f} s, hit {hit:.3f} s on {found} tokens, load {load:.2f} s")
            ratios.append(afresh / hit)
    print(f"the first token comes {statistics.median(ratios):.1f} times sooner")


def cost(model: str, folder: str | None, rounds: int) -> None:
    with LLM(model) as plain, LLM(model, prefix_cache_dir=folder) as cached:
        for name, (count, length, most) in WORKLOADS.items():
            params, ratios = SamplingParams(max_tokens=most, ignore_eos=True, seed=0), []
            for turn in range(rounds + 1):
                seconds, given = {}, prompts(plain, count, length, 1000 * most + turn)
                for llm in (plain, cached)[:: (-1) ** turn]:
                    started = time.perf_counter()
                    llm.generate(given, params)
                    seconds[llm] = time.perf_counter() - started
                    time.sleep(0.3)  # the writer must not take the other engine's time
                ratios.append(seconds[cached] / seconds[plain])
            print(f"{name}: {statistics.median(ratios[1:]) - 1:+.1%} of the time without the cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="Where the cache is made, and removed afterwards.")
    parser.add_argument("--control", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if not options.control:
            restarts(options.model, folder, options.prompt)
        cost(options.model, None if options.control else folder, options.rounds)


if __name__ == "__main__":
    main()
