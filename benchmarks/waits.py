"""One timing of a wait that `dunnock bench` leaves out: start-up, or Python's work for a token."""

import os
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from peers import DUNNOCK

from dunnock import LLM, SamplingParams
from dunnock.machine import usable_cores

# By default llama.cpp repacks, warms up, and clears a KV cache of the model's whole length.
QUICKEST = ("--no-repack", "--no-warmup", "-fit", "off", "-c", "512")
_RUNS = 3  # after one to warm up, as in `dunnock bench`


def seconds_to_token(
    model: Path, llama_tools: Path | None = None, llama_flags: Sequence[str] = QUICKEST
) -> float:
    """The whole time of `dunnock run` for one token, or else of that folder's `llama-completion`.

    The first call for a model fills the caches, so do not count it.
    """
    command = [*DUNNOCK, "run", model, "Hi", "--max-tokens", 1]
    if llama_tools:
        command = [llama_tools / "llama-completion", "-m", model, "-p", "Hi", "-no-cnv", "-n", 1]
        command += ["-t", usable_cores(), *llama_flags]
    as_installed = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    words, started = [str(word) for word in command], time.perf_counter()
    subprocess.run(words, env=as_installed, input=b"", capture_output=True, check=True)
    return time.perf_counter() - started


def generate_rate(model: Path, tokens: int = 64, speculate: str = "off") -> float:
    """Tokens a second through `LLM.generate` with default sampling, from a prompt of one word.

    Drafts are off, since `dunnock bench` has none, and their gain depends on the text.
    """
    rates = []
    with LLM(model, speculate=speculate) as llm:
        for seed in range(1 + _RUNS):
            params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=seed)
            started = time.perf_counter()
            [answer] = llm.generate("Once", params)
            rates.append(len(answer.token_ids) / (time.perf_counter() - started))
    return statistics.median(rates[1:])
