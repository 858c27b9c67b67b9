"""Time dunnock beside its peers, print the table of docs/performance.md, and draw its chart.

    python benchmarks/compare.py --llama-cpp BIN --ik BIN --models FOLDER [--load load.py] [ROW...]

Missing model files are made in FOLDER. Rows that are not named keep their figures from the last
run. The serving rows need the load generator that docs/performance.md describes.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import chart
from peers import DUNNOCK, Figures, Peer, Work, bench, output, serving
from shapes import MIXES

from dunnock.machine import usable_cores

HERE = Path(__file__).parent
PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TITLES = {
    "smollm2": "SmolLM2-135M",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-1.7b": "Qwen3-1.7B",
    "qwen35": "Qwen3.5-0.8B",
    "gemma3": "Gemma 3 1B",
    "lfm2": "LFM2-1.2B",
    "granite": "Granite 1B-A400M",
    "qwen35-35b": "Qwen3.5-35B-A3B",
    "gpt-oss-20b": "gpt-oss-20b",
}
ROWS: dict[str, tuple[str, str, Work | str]] = {
    "smollm2-q8": ("smollm2", "Q8_0", Work()),
    "smollm2-bf16": ("smollm2", "BF16", Work()),
    "0.6b-q4": ("qwen3-0.6b", "Q4_0", Work()),
    "0.6b-q4k": ("qwen3-0.6b", "Q4_K_M", Work()),
    "deep": ("qwen3-0.6b", "Q4_K_M", Work(prompt=0, depth=4096)),
    "batch": ("qwen3-0.6b", "Q4_K_M", Work(prompt=0, generate=32, batch=16)),
    "1.7b-q4k": ("qwen3-1.7b", "Q4_K_M", Work()),
    "1.7b-q1": ("qwen3-1.7b", "Q1_0", Work(128, 16)),
    "1.7b-q2": ("qwen3-1.7b", "Q2_0", Work(128, 16)),
    "qwen35": ("qwen35", "Q4_K_M", Work()),
    "gemma3": ("gemma3", "Q4_K_M", Work()),
    "lfm2": ("lfm2", "Q4_K_M", Work()),
    "0.6b-iq3": ("qwen3-0.6b", "IQ3_S", Work()),
    "granite-q4k": ("granite", "Q4_K_M", Work()),
    "granite-q4k-batch": ("granite", "Q4_K_M", Work(prompt=0, generate=32, batch=16)),
    "granite-fp4": ("granite", "MXFP4_MOE", Work()),
    "granite-fp4-batch": ("granite", "MXFP4_MOE", Work(prompt=0, generate=32, batch=16)),
    "35b": ("qwen35-35b", "IQ3_XXS", Work(generate=32)),
    "gpt-oss": ("gpt-oss-20b", "MXFP4_MOE", Work(generate=32)),
    "chat": ("smollm2", "Q8_0", "chat"),
    "document": ("smollm2", "Q8_0", "document"),
}
ROUNDS = 3


def model_file(folder: Path, tools: Path, name: str, kind: str) -> Path:
    path = folder / f"{name}-{kind}.gguf"
    whole = "BF16" if name in PUBLISHED else "F16"
    if path.exists():
        return path
    if name not in PUBLISHED and (kind == whole or kind in MIXES):
        output(sys.executable, HERE / "shapes.py", name, path, "--type", kind)
    elif kind != whole:
        pure = ["--pure"] * (kind in ("Q1_0", "Q2_0"))
        output(tools / "llama-quantize", *pure, model_file(folder, tools, name, whole), path, kind)
    else:
        output(*DUNNOCK, "quantize", PUBLISHED[name], path, "--type", kind)
    return path


def best_peers(peers: list[Peer], model: Path, work: Work) -> dict[str, Peer]:
    """For each phase, the peer and setting that is fastest on a shorter run of the same kind.

    One run is too noisy to choose by, so each gets two, unless the model takes long to load.
    """
    short = replace(work, generate=16, depth=min(work.depth, 1024))
    trials = []
    for peer in peers * (1 if model.stat().st_size > 4e9 else 2):
        try:
            trials.append((peer, peer.bench(model, short)))
        except CalledProcessError:  # ik_llama.cpp does not load every type
            print(f"{peer} does not run {model.name}", file=sys.stderr)
    return {phase: max(trials, key=lambda trial: trial[1][phase])[0] for phase in trials[0][1]}


def alternate(ours: Callable[[], Figures], theirs: Callable[[], Figures]) -> dict[str, Figures]:
    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    return {
        name: {
            "dunnock": statistics.median(a[name] for a, _ in rounds),
            "peer": statistics.median(b[name] for _, b in rounds),
            "ratio": statistics.median(a[name] / b[name] for a, b in rounds),
        }
        for name in rounds[0][0]
    }


def engine_row(peers: list[Peer], model: Path, work: Work) -> dict[str, dict]:
    best = best_peers(peers, model, work)

    def theirs() -> Figures:
        alone = {"prefill": replace(work, generate=0), "decode": replace(work, prompt=0)}
        return {phase: peer.bench(model, alone[phase])[phase] for phase, peer in best.items()}

    suffix = f" at depth {work.depth:,}" * bool(work.depth) + f" of {work.batch}" * (work.batch > 1)
    results = alternate(partial(bench, model, work), theirs)
    return {phase + suffix: results[phase] | {"best": str(best[phase])} for phase in best}


def serving_row(peers: list[Peer], model: Path, workload: str, load: Path) -> dict[str, dict]:
    peer = best_peers([peer for peer in peers if not peer.is_ik], model, Work())["prefill"]
    flags = ["-t", usable_cores(), "-np", 16, "-c", 40960, *["--no-repack"] * (not peer.repack)]

    def drive(*command: object) -> Figures:
        with serving(*command) as port:
            result = json.loads(output(sys.executable, load, workload, "--port", port))
        gap = 1000 * result["gap_longest_s"]
        return {f"serving {workload}": result["per_second"], "longest gap, ms": gap}

    results = alternate(
        partial(drive, *DUNNOCK, "serve", model),
        partial(drive, peer.tools / "llama-server", "-m", model, *flags),
    )
    return {name: figures | {"best": "llama-server"} for name, figures in results.items()}


def report(results: dict[str, dict[str, dict]]) -> None:
    print("| Model | Work | dunnock | Best peer | Ratio | Which peer |\n" + "| --- " * 6 + "|")
    ratios = {}
    for row, (name, kind, _) in ROWS.items():
        for work, x in results.get(row, {}).items():
            cells = f"{x['dunnock']:.1f} | {x['peer']:.1f} | {x['ratio']:.2f} | {x['best']}"
            print(f"| {TITLES[name]} {kind} | {work} | {cells} |")
            if "gap" not in work:
                ratios[f"{TITLES[name]} {kind}, {work}"] = x["ratio"]
    chart.draw(ratios, HERE.parent / "docs" / "speed.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its tools")
    parser.add_argument("--ik", type=Path, required=True, help="the same for ik_llama.cpp")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--load", type=Path, help="the load generator")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")

    builds = {"llama.cpp": args.llama_cpp, "ik_llama.cpp": args.ik}
    peers = [
        Peer(name, tools, repack) for name, tools in builds.items() for repack in (False, True)
    ]
    args.models.mkdir(parents=True, exist_ok=True)
    saved = args.models / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for row in args.rows or ROWS:
        name, kind, work = ROWS[row]
        model = model_file(args.models, args.llama_cpp, name, kind)
        if isinstance(work, Work):
            results[row] = engine_row(peers, model, work)
        elif args.load:
            results[row] = serving_row(peers, model, work, args.load)
        else:
            print(f"{row} needs --load", file=sys.stderr)
        saved.write_text(json.dumps(results, indent=1))
    report(results)


if __name__ == "__main__":
    main()
