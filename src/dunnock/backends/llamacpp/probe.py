"""A first run of a model in a process of its own.

llama.cpp aborts on many kinds of unsound file, and here that ends only the child. The run also
measures what llama.cpp has no call for.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import llama_cpp as lib

from dunnock import errors
from dunnock.backends.llamacpp.native import NativeContext, Settings, Weights
from dunnock.core.sequences import Chunk


class Facts(NamedTuple):
    is_causal: bool
    width: int  # of a row that is not logits
    token_bytes: int = 0  # in an f16 cache
    state_bytes: int = 0  # of a sequence, whatever its length


def probe(paths: Sequence[Path], threads: int, has_head: bool) -> Facts:
    """`has_head` says that the file holds a classifier."""
    command = [sys.executable, "-P", "-m", __name__, *map(str, (threads, int(has_head), *paths))]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"}
    child = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=variables)
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = re.sub(r"^.*?\.c(pp)?:[0-9]+: ", "", last) or f"status {child.returncode}"
        raise errors.BadModel(f"llama.cpp crashed on {paths[0]}: {cause}")
    answer = json.loads(child.stdout.splitlines()[-1])
    if "refusal" in answer:
        raise getattr(errors, answer["refusal"])(answer["message"])
    return Facts(**answer)


def _measure(paths: Sequence[Path], threads: int, has_head: bool) -> Facts:
    weights = Weights(paths, offload=False, repack=False)
    model = weights.pointer
    if not weights.vocabulary:
        raise errors.UnsupportedModel(f"{paths[0]} has no vocabulary")
    has_both = lib.llama_model_has_encoder(model) and lib.llama_model_has_decoder(model)
    if has_both or lib.llama_model_is_diffusion(model):
        raise errors.UnsupportedModel(
            f"{paths[0]} is an encoder-decoder or diffusion model, which no backend runs"
        )

    settings = Settings(cells=8, tokens=8, sequences=1, kv_type="f16", threads=threads)
    first = NativeContext(weights, settings)
    if not (first.memory and lib.llama_get_causal_attn(first.pointer)):
        encoder = NativeContext(weights, replace(settings, whole=True, ranks=has_head))
        encoder.forward([Chunk(0, 0, [0, 0], [0], logits=False)])
        return Facts(False, encoder.width)
    sizes = []
    for position in range(2):
        first.forward([Chunk(0, position, [0], [0], logits=not position)])
        sizes.append(lib.llama_state_seq_get_size(first.pointer, 0))
    return Facts(True, first.width, sizes[1] - sizes[0], 2 * sizes[0] - sizes[1])


def _main(threads: str, has_head: str, *paths: str) -> None:
    try:
        answer = _measure([Path(path) for path in paths], int(threads), has_head == "1")._asdict()
    except errors.DunnockError as error:
        answer = {"refusal": type(error).__name__, "message": str(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
