"""The kinds of row in the table. Each alternates dunnock with what it is compared to."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import embeddings
import load
import waits
from peers import DUNNOCK, Figures, Peer, Work, bench, serving

from dunnock import LLM, SamplingParams
from dunnock.backends.cpu.profile import ceilings
from dunnock.machine import usable_cores

ROUNDS = 3
BANDWIDTH, OWN_BENCH = "memory bandwidth", "`dunnock bench`"
_LONG_PROMPT = 8192


@dataclass(frozen=True)
class Result:
    """Medians over the rounds."""

    work: str
    ours: float
    theirs: float
    ratio: float
    against: str


def alternate(
    ours: Callable[[], Figures], theirs: Callable[[], Figures], against: Callable[[str], object]
) -> list[Result]:
    """Both sides name their figures alike. `against` describes the other side of each."""
    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    return [
        Result(
            name,
            statistics.median(a[name] for a, _ in rounds),
            statistics.median(b[name] for _, b in rounds),
            statistics.median(a[name] / b[name] for a, b in rounds),
            str(against(name)),
        )
        for name in rounds[0][0]
    ]


def best_peers(peers: list[Peer], model: Path, work: Work) -> dict[str, Peer]:
    """For each phase, the peer and setting that is fastest on a shorter run of the same kind.

    One run is too noisy to choose by, so each gets two, unless a run takes long.
    """
    short = replace(work, generate=min(work.generate, 16), depth=min(work.depth, 1024))
    trials = []
    for peer in peers * (1 if model.stat().st_size > 4e9 or work.prompt > 1024 else 2):
        try:
            trials.append((peer, peer.bench(model, short)))
        except CalledProcessError:  # ik_llama.cpp does not load every type
            print(f"{peer} does not run {model.name}", file=sys.stderr)
    return {phase: max(trials, key=lambda trial: trial[1][phase])[0] for phase in trials[0][1]}


def engine(work: Work, peers: list[Peer], model: Path) -> list[Result]:
    best = best_peers(peers, model, work)

    def theirs() -> Figures:
        alone = {"prefill": replace(work, generate=0), "decode": replace(work, prompt=0)}
        return {phase: peer.bench(model, alone[phase])[phase] for phase, peer in best.items()}

    suffix = f" at depth {work.depth:,}" * bool(work.depth) + f" of {work.batch}" * (work.batch > 1)
    results = alternate(partial(bench, model, work), theirs, best.get)
    return [replace(result, work=result.work + suffix) for result in results]


def bandwidth(peers: list[Peer], model: Path) -> list[Result]:
    """The model must have tied embeddings, so that a token reads all of its file."""

    def ours() -> Figures:
        return {"decode, GB/s": bench(model, Work(prompt=0))["decode"] * model.stat().st_size / 1e9}

    return alternate(ours, lambda: {"decode, GB/s": _readable()}, lambda _: BANDWIDTH)


def long_prompt(peers: list[Peer], model: Path) -> list[Result]:
    """Through `LLM.stream`, with each KV type. The peer uses whichever is faster for it."""
    settings = [replace(peer, kv_type=x) for peer in peers for x in ("f16", "q8_0")]
    peer = best_peers(settings, model, Work(2048, 0))["prefill"]
    kv_types, readable = ("f16", "q8_0", "q4_0"), {}
    prefill, decode = f"prefill of {_LONG_PROMPT:,}, `{{}}` cache", "decode after it, `{}`, GB/s"

    def ours() -> Figures:
        figures = {}
        for kv_type in kv_types:
            figures[prefill.format(kv_type)], figures[decode.format(kv_type)] = _long(
                model, kv_type
            )
            readable[decode.format(kv_type)] = _readable()
        return figures

    def theirs() -> Figures:
        rate = peer.bench(model, Work(_LONG_PROMPT, 0))["prefill"]
        return dict.fromkeys(map(prefill.format, kv_types), rate) | readable

    return alternate(ours, theirs, lambda name: BANDWIDTH if name in readable else peer)


def _long(model: Path, kv_type: str) -> tuple[float, float]:
    """Prompt tokens a second, and the gigabytes a second that the answer reads."""
    params = SamplingParams(max_tokens=65, temperature=0, ignore_eos=True)
    prompt = random.Random(0).choices(range(1000, 30000), k=_LONG_PROMPT)
    with LLM(model, kv_type=kv_type, speculate="off", max_model_len=_LONG_PROMPT + 128) as llm:
        llm.generate([prompt[-32:]], replace(params, max_tokens=2))
        started = time.perf_counter()
        first, *_, last = (time.perf_counter() for _ in llm.stream(prompt, params))
        read = model.stat().st_size + _LONG_PROMPT * llm.model.kv_bytes_per_token(kv_type)
    return _LONG_PROMPT / (first - started), 64 * read / (last - first) / 1e9


def _readable() -> float:
    return ceilings(None)["bytes_read"] / 1e9


def served(workload: str, peers: list[Peer], model: Path) -> list[Result]:
    peer = best_peers([peer for peer in peers if not peer.is_ik], model, Work())["prefill"]
    flags = ["-t", usable_cores(), "-np", 16, "-c", 40960, *["--no-repack"] * (not peer.repack)]

    def drive(*command: object) -> Figures:
        with serving(*command) as port:
            rate, gap = load.run(load.WORKLOADS[workload], port)
        return {f"serving `{workload}`": rate, "its longest gap, seconds": gap}

    return alternate(
        partial(drive, *DUNNOCK, "serve", model),
        partial(drive, peer.tools / "llama-server", "-m", model, *flags),
        lambda _: "llama-server",
    )


def generated(peers: list[Peer], model: Path) -> list[Result]:
    work = "decode through `LLM.generate`"
    return alternate(
        lambda: {work: waits.generate_rate(model)},
        lambda: {work: bench(model, Work(prompt=0))["decode"]},
        lambda _: OWN_BENCH,
    )


def started(peers: list[Peer], model: Path) -> list[Result]:
    tools = next(peer.tools for peer in peers if not peer.is_ik)
    settings = {"quickest": waits.QUICKEST, "usual": ("-c", "4096")}
    against = {f"start-up beside the {x}, seconds": flags for x, flags in settings.items()}
    for each in (None, tools):  # to fill the caches
        waits.seconds_to_token(model, each)
    return alternate(
        lambda: dict.fromkeys(against, waits.seconds_to_token(model)),
        lambda: {name: waits.seconds_to_token(model, tools, x) for name, x in against.items()},
        lambda _: "llama.cpp",
    )


def embedded(peers: list[Peer], model: str) -> list[Result]:
    texts, theirs = embeddings.sentences(2048), embeddings.openvino_embedder()
    truth = LLM(model, precision="f32").embed(texts)
    ours = {f"sentences, `{x}`": LLM(model, precision=x).embed for x in ("auto", "q8_0")}
    for name, embed in {**ours, "OpenVINO": theirs}.items():
        print(f"{name}: worst cosine {(embed(texts) * truth).sum(1).min():.6f}", file=sys.stderr)

    def rate(embed: Callable[[list[str]], object]) -> float:
        started = time.perf_counter()
        embed(texts)
        return len(texts) / (time.perf_counter() - started)

    return alternate(
        lambda: {name: rate(embed) for name, embed in ours.items()},
        lambda: dict.fromkeys(ours, rate(theirs)),
        lambda _: "OpenVINO",
    )
