"""Run the GPU tests, then time decoding against transformers in bfloat16 on the same card.

    python benchmarks/gpu.py

It needs no network and no model file: the weights are random, in a published shape.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))  # so that it runs from a bare copy of the repository
os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from dunnock import ModelConfig, SamplingParams, Scheduler  # noqa: E402
from dunnock.backends.torch.device import choose  # noqa: E402
from dunnock.backends.torch.executor import TorchProgram  # noqa: E402
from dunnock.backends.torch.model import TorchModel  # noqa: E402
from dunnock.core.sequences import Chunk  # noqa: E402
from dunnock.formats.checkpoint import FolderCheckpoint  # noqa: E402
from dunnock.formats.tensor import Tensor  # noqa: E402
from dunnock.models.registry import build_network  # noqa: E402
from dunnock.pooling.recipe import Recipe  # noqa: E402
from dunnock.text.chat.template import ChatTemplate  # noqa: E402
from dunnock.text.tokenizer import specs  # noqa: E402
from dunnock.text.tokenizer.splitters import SPLITTERS  # noqa: E402
from dunnock.text.tokenizer.tokenizer import Tokenizer  # noqa: E402
from dunnock.text.tokenizer.vocabulary import Vocabulary  # noqa: E402

_QWEN3 = {
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "qwen3-0.6b": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16), strict=True)),
    "qwen3-4b": _QWEN3 | dict(zip(_SIZES, (2560, 9728, 36, 32), strict=True)),
    "toy": _QWEN3 | dict(zip(_SIZES, (64, 96, 2, 8), strict=True)) | {"vocab_size": 512},
}
TARGETS = {1: 5, 64: 3}  # by streams: how many times the baseline's rate, on an H100
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}
RUNS = 3  # after one to warm up


@dataclass(frozen=True, eq=False)
class InMemory(FolderCheckpoint):
    config: dict

    def text(self, name):
        return json.dumps(self.config) if name == "config.json" else None


def baseline_model(shape, device):
    config = transformers.Qwen3Config(**SHAPES[shape], architectures=["Qwen3ForCausalLM"])
    torch.manual_seed(0)
    with device.place:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def our_model(baseline, config, device):
    """A model with the baseline's own weights."""

    def tensor(name, values):
        rows = values.detach().reshape(-1, values.shape[-1]).view(torch.uint8)
        return Tensor(name, "BF16", tuple(values.shape), lambda i, j: rows[i:j].cpu().numpy())

    tensors = {name: tensor(name, values) for name, values in baseline.named_parameters()}
    checkpoint = InMemory("random weights", tensors, ROOT, baseline.config.to_dict())
    network = build_network(checkpoint, precision=config.precision)
    # Each token has a text, so that streaming costs what it does with a real vocabulary.
    pieces = [f"Ġ{token}" for token in range(network.vocabulary)]
    spec = specs.byte_level({p: token for token, p in enumerate(pieces)}, [], SPLITTERS["qwen2"])
    spec |= {"added_tokens": [], "post_processor": None}
    tokenizer = Tokenizer(Vocabulary(spec, pieces, {}, frozenset(), {}))
    return TorchModel(
        name=checkpoint.name,
        config=config,
        tokenizer=tokenizer,
        chat_template=ChatTemplate(tokenizer, checkpoint.name),
        sampling_defaults=SamplingParams(),
        recipe=Recipe(width=network.width, causal=True, generates=True),
        vocabulary=network.vocabulary,
        max_model_len=network.max_length,
        identity=bytes(32),
        network=network,
        program=TorchProgram(network, device),
        device=device,
    )


def decode_seconds(generate, count, device):
    """The time of `count` steps: that of an answer `count` tokens longer than one token."""

    def timed(tokens):
        started = time.perf_counter()
        generate(tokens)
        device.download(device.empty(1))  # waits for the device
        return time.perf_counter() - started

    return statistics.median([timed(count + 1) - timed(1) for _ in range(1 + RUNS)][1:])


def rates(baseline, model, streams, prompt, count):
    """Sampled tokens a second over all streams: the baseline's, and ours through the scheduler."""
    random, device = np.random.default_rng(0), model.device
    builder = model.context().with_n_ctx(streams * (prompt + count + 64)).with_n_seq_max(streams)
    context = builder.with_n_batch(max(512, streams * prompt)).build()
    scheduler = Scheduler(context, max_concurrent=streams)

    def prompts():  # new ones each time, so that no prefix is cached
        return random.integers(0, model.vocabulary, (streams, prompt))

    def theirs(tokens):
        ids = device.upload(prompts())
        answers = baseline.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=True,
            **SAMPLING,
        )  # fmt: skip
        assert answers.shape == (streams, prompt + tokens)

    def ours(tokens):
        params = SamplingParams(max_tokens=tokens, **SAMPLING)
        requests = [scheduler.submit(ids, params) for ids in prompts().tolist()]
        scheduler.run_to_completion()
        assert all(len(each.generated_tokens) == tokens for each in requests), requests[0].error

    return [streams * count / decode_seconds(each, count, device) for each in (theirs, ours)]


def disagreement(baseline, model):
    """The mean KL divergence from the baseline, over a prompt and four decode steps."""
    tokens = np.random.default_rng(1).integers(0, model.vocabulary, 40)
    sequences = model.context().with_n_ctx(64).build().sequences
    chunks = [Chunk(0, 0, tokens[:36].tolist(), range(36))]
    chunks += [Chunk(0, at, [int(tokens[at])], [0]) for at in range(36, 40)]
    ours = np.concatenate([sequences.forward([chunk])[0].values.copy() for chunk in chunks])
    with torch.no_grad():
        expected = baseline(model.device.upload(tokens[None])).logits[0].float().cpu()
    p, q = expected.log_softmax(-1), torch.from_numpy(ours).log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def ceiling(device):
    """Bytes a second that a large copy moves, counting those read and those written."""
    source = device.empty(1 << (28 if device.place.type == "cuda" else 22)).zero_()
    target = torch.empty_like(source)

    def copy(times):
        for _ in range(times):
            target.copy_(source)

    return 2 * 50 * source.nbytes / decode_seconds(copy, 50, device)


def report(shape, options, device, most):
    baseline = baseline_model(shape, device)
    for precision in options.precision:
        model = our_model(baseline, ModelConfig(backend="torch", precision=precision), device)
        print(f"\n{shape} at {precision}: KL from the baseline {disagreement(baseline, model):.5f}")
        print("streams  baseline tok/s  dunnock tok/s  ratio  target   GB/s  of ceiling")
        matrices = {fused.matrix for fused, _ in model.program.weights.linears.values()}
        weights = sum(p.nbytes for matrix in matrices for p in matrix.planes if p is not None)
        cache = (options.prompt + options.generate / 2) * model.kv_bytes_per_token("f16")
        for streams in options.streams:
            theirs, ours = rates(baseline, model, streams, options.prompt, options.generate)
            moved = ours / streams * (weights + streams * cache)
            print(
                f"{streams:7}  {theirs:14.0f}  {ours:13.0f}  {ours / theirs:5.1f}  "
                f"{TARGETS.get(streams, '-'):>6}  {moved / 1e9:5.0f}  {moved / most:10.0%}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-4b"])
    parser.add_argument(
        "--precision", nargs="+", choices=["auto", "q8_0", "q4_0"], default=["auto"]
    )
    parser.add_argument("--streams", nargs="+", type=int, default=list(TARGETS))
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each stream's prompt")
    parser.add_argument("--generate", type=int, default=128, help="decode steps to time")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    try:
        device = choose(ModelConfig(device=options.device))
    except ValueError as error:
        sys.exit(str(error))
    if not options.skip_tests:
        tests = [f"tests/backends/torch/test_{name}.py" for name in ("ops", "executor")]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "pytest", "-q", *tests]
        if status := subprocess.call(command, cwd=ROOT, env=variables):
            sys.exit(status)
    name = torch.cuda.get_device_name(device.place) if device.place.type == "cuda" else device.place
    most = ceiling(device)
    print(f"{name}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"ceiling: a copy moves {most / 1e9:.0f} GB/s")
    for shape in options.shape:
        report(shape, options, device, most)


if __name__ == "__main__":
    main()
