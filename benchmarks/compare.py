"""Time dunnock beside its peers, print a table of the figures, and draw a chart.

    python benchmarks/compare.py --llama-cpp BIN [--ik BIN] --models FOLDER [ROW...]

Missing model files are made in FOLDER. Rows that are not named keep their figures from the last
run with the same instruction set.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import chart
import embeddings
import rows
from peers import DUNNOCK, Peer, Work, output
from shapes import MIXES

from dunnock.backends.cpu.jit.isa import choose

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
    "minilm": "all-MiniLM-L6-v2",
}
ROWS: dict[str, tuple[str, str, Work | Callable[..., list[rows.Result]]]] = {
    "smollm2-q8": ("smollm2", "Q8_0", Work()),
    "smollm2-bf16": ("smollm2", "BF16", Work()),
    "0.6b-q4": ("qwen3-0.6b", "Q4_0", Work()),
    "0.6b-q4k": ("qwen3-0.6b", "Q4_K_M", Work()),
    "deep": ("qwen3-0.6b", "Q4_K_M", Work(prompt=0, depth=4096)),
    "long": ("qwen3-0.6b", "Q4_K_M", rows.long_prompt),
    "batch": ("qwen3-0.6b", "Q4_K_M", Work(prompt=0, generate=32, batch=16)),
    "1.7b-q4k": ("qwen3-1.7b", "Q4_K_M", Work()),
    "1.7b-q1": ("qwen3-1.7b", "Q1_0", Work(128, 16)),
    "1.7b-q2": ("qwen3-1.7b", "Q2_0", Work(128, 16)),
    "1.7b-q2-read": ("qwen3-1.7b", "Q2_0", rows.bandwidth),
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
    "chat": ("smollm2", "Q8_0", partial(rows.served, "chat")),
    "document": ("smollm2", "Q8_0", partial(rows.served, "document")),
    "generate": ("smollm2", "Q8_0", rows.generated),
    "start-smollm2": ("smollm2", "Q8_0", rows.started),
    "start-0.6b": ("qwen3-0.6b", "Q4_K_M", rows.started),
    "start-1.7b": ("qwen3-1.7b", "F16", rows.started),
    "embed": ("minilm", "", rows.embedded),
}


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


def report(results: dict[str, list[dict]], chart_path: Path) -> None:
    print("| Model | Work | dunnock | The other | Ratio | Which is |\n" + "| --- " * 6 + "|")
    speeds = {}
    for row, (name, kind, _) in ROWS.items():
        title = f"{TITLES[name]} {kind}".strip()
        for x in (rows.Result(**fields) for fields in results.get(row, [])):
            digits = 2 if x.work.endswith("seconds") else 1
            cells = f"{x.ours:.{digits}f} | {x.theirs:.{digits}f} | {x.ratio:.2f} | {x.against}"
            print(f"| {title} | {x.work} | {cells} |")
            if x.against not in (rows.BANDWIDTH, rows.OWN_BENCH) and "gap" not in x.work:
                label = f"{title}, {x.work.removesuffix(', seconds')}"
                speeds[label.replace("`", "")] = 1 / x.ratio if digits == 2 else x.ratio
    chart.draw(speeds, chart_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its tools")
    parser.add_argument("--ik", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--models", type=Path, required=True)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")

    builds = {"llama.cpp": args.llama_cpp, "ik_llama.cpp": args.ik}
    peers = [Peer(name, x, repack) for name, x in builds.items() if x for repack in (False, True)]
    args.models.mkdir(parents=True, exist_ok=True)
    saved = args.models / f"{choose().name}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for row in args.rows or ROWS:
        name, kind, work = ROWS[row]
        if name != "minilm":
            model = model_file(args.models, args.llama_cpp, name, kind)
        elif importlib.util.find_spec("openvino"):
            model = embeddings.MODEL
        else:
            print(f"{row} is left out, since it needs `pip install openvino`", file=sys.stderr)
            continue
        measure = partial(rows.engine, work) if isinstance(work, Work) else work
        results[row] = [vars(result) for result in measure(peers, model)]
        saved.write_text(json.dumps(results, indent=1))
    report(results, saved.with_suffix(".svg"))


if __name__ == "__main__":
    main()
