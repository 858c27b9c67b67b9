"""Sentences a second on all-MiniLM-L6-v2: dunnock, in process and over HTTP, beside OpenVINO.

    python benchmarks/embeddings.py FOLDER

FOLDER holds load.py and embed_peers.py, which docs/performance.md describes.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

from peers import DUNNOCK, output, serving

from dunnock import LLM

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    sys.path.append(str(folder))
    theirs = importlib.import_module("embed_peers")
    texts = theirs.sentences(2048)
    truth = theirs.SentenceTransformer(theirs.MODEL, device="cpu").encode(texts)
    engines = {
        "OpenVINO": theirs.vino("onnx/model.onnx"),
        **{f"dunnock {p}": LLM(theirs.MODEL, precision=p).embed for p in ("auto", "q8_0")},
    }
    rates: dict[str, list[float]] = {name: [] for name in (*engines, "dunnock over HTTP")}
    cosines = {}
    with serving(*DUNNOCK, "serve", theirs.MODEL) as port:
        for embed in engines.values():
            embed(texts[:256])
        for _ in range(ROUNDS):
            for name, embed in engines.items():
                started = time.perf_counter()
                vectors = embed(texts)
                rates[name].append(len(texts) / (time.perf_counter() - started))
                cosines[name] = f", worst cosine {(vectors * truth).sum(axis=1).min():.6f}"
            reply = output(sys.executable, folder / "load.py", "embed", "--port", port)
            rates["dunnock over HTTP"].append(json.loads(reply)["per_second"])
    for name, runs in rates.items():
        ratio = statistics.median(a / b for a, b in zip(runs, rates["OpenVINO"], strict=True))
        print(f"{name}: {statistics.median(runs):.0f}, ratio {ratio:.2f}{cosines.get(name, '')}")


if __name__ == "__main__":
    main()
