"""What LoRA adapters cost: decoding with them, as a share of the same server's speed without.

    python benchmarks/adapters.py MODEL_FOLDER MODEL.gguf [--llama-server PATH] [--rounds N]

MODEL_FOLDER is the Hugging Face form of the GGUF, which gives the adapters their shapes. Eight
random adapters of rank 16 change every linear layer. Base and adapters take turns in each round, on
each server, and the figures are medians of the rounds.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import gguf
import numpy as np
from peers import DUNNOCK, serving
from safetensors.numpy import save_file

from dunnock.formats.checkpoint import open_checkpoint
from dunnock.machine import usable_cores
from dunnock.models.ops import Linear
from dunnock.models.registry import build_network

ADAPTERS, RANK, PROMPT_TOKENS = 8, 16, 16
ANSWER_TOKENS = {1: 128, 16: 64}  # by the number of streams
Choose = Callable[[int | None], dict[str, object]]  # the fields that ask for an adapter, or none


def write_adapters(model: Path, folder: Path) -> None:
    """Each as PEFT saves it, in float32, and as llama.cpp's converter writes it, in float16."""
    network = build_network(open_checkpoint(model))
    linears = [each for each in network.parts(Linear) if each is not network.head]
    for index in range(ADAPTERS):
        source, tensors = np.random.default_rng(index), {}
        writer = gguf.GGUFWriter(folder / f"{index}.gguf", network.family)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", RANK)
        for linear in linears:
            assert linear.origin is not None
            (outputs, inputs), name = (
                linear.weight.shape,
                linear.weight.name.removesuffix(".weight"),
            )
            a = source.normal(0, inputs**-0.5, (RANK, inputs)).astype(np.float32)
            b = source.normal(0, 0.01, (outputs, RANK)).astype(np.float32)
            for part, values in (("a", a), ("b", b)):
                tensors[f"base_model.model.{name}.lora_{part.upper()}.weight"] = values
                writer.add_tensor(f"{linear.origin.stem}.weight.lora_{part}", np.float16(values))
        (own := folder / str(index)).mkdir()
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
        (own / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, own / "adapter_model.safetensors")
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def rate(port: int, choose: Choose, streams: int, is_adapted: bool, seed: int) -> float:
    """Output tokens a second. Every prompt is new, so that no prefix cache answers."""
    source, length = random.Random(seed), ANSWER_TOKENS[streams]
    common = {"max_tokens": length, "temperature": 0, "ignore_eos": True}
    bodies = [
        {"prompt": source.choices(range(1000, 30000), k=PROMPT_TOKENS), **common}
        | choose(stream % ADAPTERS if is_adapted else None)
        for stream in range(streams)
    ]

    def complete(body: dict[str, object]) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            reply = json.loads(connection.getresponse().read())
        if reply.get("usage", {}).get("completion_tokens") != length:
            raise RuntimeError(f"the server answered {reply}")

    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as clients:
        list(clients.map(complete, bodies))
    return streams * length / (time.perf_counter() - started)


def by_model(adapter: int | None) -> dict[str, object]:
    return {"model": "base" if adapter is None else f"a{adapter}"}


def by_scales(adapter: int | None) -> dict[str, object]:
    return {"lora": [{"id": index, "scale": float(index == adapter)} for index in range(ADAPTERS)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        write_adapters(arguments.folder, folder := Path(name))
        # Drafts would make the speed depend on how much each adapter's text repeats itself.
        flags = ["--speculate=off", *(f"--adapter=a{i}={folder / str(i)}" for i in range(ADAPTERS))]
        ours = serving(*DUNNOCK, "serve", f"base={arguments.gguf}", *flags)
        servers = {"dunnock": (running.enter_context(ours), by_model)}
        if arguments.llama_server:
            loras = ",".join(str(folder / f"{index}.gguf") for index in range(ADAPTERS))
            shape = ["-t", usable_cores(), "-np", 16, "-c", 4096, "--cache-ram", 0]
            theirs = serving(arguments.llama_server, "-m", arguments.gguf, "--lora", loras, *shape)
            servers["llama-server"] = running.enter_context(theirs), by_scales
        print("| Server | Streams | Base, tokens/s | With adapters | Share |")
        print("| --- | --- | --- | --- | --- |")
        for streams in ANSWER_TOKENS:
            rounds: dict[str, list[list[float]]] = {server: [] for server in servers}
            for turn in range(arguments.rounds + 1):
                for server, (port, choose) in servers.items():
                    seeds = enumerate((2 * turn, 2 * turn + 1))
                    own = [
                        rate(port, choose, streams, bool(i), 100 * streams + s) for i, s in seeds
                    ]
                    rounds[server] += [own] if turn else []  # the first round warms up
            for server, pairs in rounds.items():
                base, adapted = map(median, zip(*pairs, strict=True))
                share = median(second / first for first, second in pairs)
                print(f"| {server} | {streams} | {base:.0f} | {adapted:.0f} | {share:.1%} |")


if __name__ == "__main__":
    main()
