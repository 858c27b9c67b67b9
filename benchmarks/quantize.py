"""dunnock's quantizer beside llama-quantize: size, KL divergence and processor time.

python benchmarks/quantize.py MODEL.gguf CALIBRATION EVALUATION --tools LLAMA_CPP_BIN --work FOLDER

MODEL.gguf is unquantized, and the two texts must not overlap. llama-perplexity scores each file
against MODEL.gguf. Both tools calibrate on all of CALIBRATION.
Files in --work are reused, so an interrupted run continues; empty it to measure again.
"""

import argparse
import re
import resource
import subprocess
import sys
from pathlib import Path

from dunnock.export.mixes import MIXES

METHODS = ("plain", "imatrix", "calibration")


def run(*command: object) -> tuple[str, float]:
    """What the command printed, and the processor time that it took."""

    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr, spent() - before


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work
        self.threads = "--threads", options.threads

    def row(self, tool: str, kind: str, method: str) -> str:
        saved = self.work / f"{tool}-{kind}-{method}.txt"
        if not saved.exists():
            out, write = saved.with_suffix(".gguf"), self.ours if tool == "dunnock" else self.theirs
            seconds = write(out, kind, method)
            figures = f"{out.stat().st_size / 1e6:.1f} | {self.divergence(out)} | {seconds:.0f}"
            saved.write_text(f"| {kind} | {tool} | {method} | {figures} |")
        return saved.read_text()

    def ours(self, out: Path, kind: str, method: str) -> float:
        flags: tuple[object, ...] = ()
        if method != "plain":
            flags = (
                f"--{method}",
                self.imatrix() if method == "imatrix" else self.options.calibration,
            )
        if method == "calibration":  # a text has no more tokens than bytes
            flags += "--calibration-tokens", self.options.calibration.stat().st_size
        command = sys.executable, "-m", "dunnock", "quantize", self.options.model, out
        return run(*command, "--type", kind, *self.threads, *flags)[1]

    def theirs(self, out: Path, kind: str, method: str) -> float:
        flags: tuple[object, ...] = ("--imatrix", self.imatrix()) if method == "imatrix" else ()
        if method == "plain" and kind not in MIXES:
            flags = ("--pure",)  # as dunnock's own files of these types are
        tool = self.options.tools / "llama-quantize"
        return run(tool, *flags, self.options.model, out, kind, self.options.threads)[1]

    def imatrix(self) -> Path:
        if not (path := self.work / "imatrix.gguf").exists():
            draft, text = self.work / "unfinished-imatrix.gguf", self.options.calibration
            self.llama("imatrix", self.options.model, "-f", text, "-o", draft, "--no-ppl")
            draft.rename(path)
        return path

    def divergence(self, model: Path) -> str:
        if not (base := self.work / "base.logits").exists():
            draft = base.with_suffix(".unfinished")
            text = "-f", self.options.evaluation, "--chunks", self.options.chunks
            self.llama("perplexity", self.options.model, *text, "--kl-divergence-base", draft)
            draft.rename(base)
        log = self.llama("perplexity", model, "--kl-divergence", "--kl-divergence-base", base)
        mean, error = re.findall(r"Mean +KLD: +(\S+) \S+ +(\S+)", log)[0]
        return f"{float(mean):.4f} ± {float(error):.4f}"

    def llama(self, tool: str, model: Path, *flags: object) -> str:
        common = "-m", model, "-c", 512, "-b", 512, *self.threads
        return run(self.options.tools / f"llama-{tool}", *common, *flags)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "calibration", "evaluation"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tools", type=Path, required=True, help="llama.cpp's build/bin")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens to score")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(options)
    print("| Type | Tool | Method | MB | KL divergence | CPU seconds |\n" + "| --- " * 6 + "|")
    for kind in options.types:
        rows = [
            row
            for method in options.methods
            for row in (
                ("llama.cpp", method.replace("calibration", "imatrix")),
                ("dunnock", method),
            )
        ]
        for tool, method in dict.fromkeys(rows):
            print(comparison.row(tool, kind, method), flush=True)


if __name__ == "__main__":
    main()
