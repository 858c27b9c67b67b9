"""`dunnock bench`"""

import json
import statistics
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

from dunnock.cli.options import ModelFlags, ModelSource
from dunnock.cli.parameters import Option
from dunnock.errors import InvalidRequest


def bench(
    model: ModelSource,
    *,
    prompt: Annotated[int, Option(min=0, help="Tokens to prefill; 0 skips that.")] = 512,
    generate: Annotated[int, Option(min=0, help="Tokens to decode; 0 skips that.")] = 64,
    depth: Annotated[int, Option(min=0, help="Cached tokens that both start from.")] = 0,
    batch: Annotated[int, Option(min=1, help="Distinct sequences, computed together.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Time each operation, beside this machine's ceilings.")
    ] = False,
    flags: ModelFlags,
) -> None:
    """Time prefill and decode apart, as llama-bench does."""
    from dunnock.core.model import ModelConfig
    from dunnock.llm.adapting import load_adapted
    from dunnock.measuring.benchmark import measure

    if not prompt and not generate:
        raise InvalidRequest("--prompt and --generate are both 0, so there is nothing to time")
    options = flags.given()
    kv_type = options.pop("kv_type", "auto")
    adapters = options.pop("adapters", {})
    config = ModelConfig(**options)
    load = partial(load_adapted, config, model, adapters)
    work = {"prompt": prompt, "generate": generate, "depth": depth, "batch": batch}
    details: dict[str, Any] = {}
    if not profile:
        rates = measure(load(), kv_type, **work, watch=nullcontext)
    elif config.backend == "cpu":
        from dunnock.backends.cpu.profile import Profile

        profiler = Profile()
        rates = measure(load(), kv_type, **work, watch=profiler.watch)
        details = profiler.report(config.threads)
    else:
        raise InvalidRequest(f"--profile is for the cpu backend, not {config.backend}")

    if as_json:
        result: dict[str, Any] = {"model": model, "backend": config.backend, **work, **details}
        for phase, runs in rates.items():
            result[f"{phase}_tokens_per_second"] = statistics.mean(runs) if runs else None
            result[f"{phase}_runs"] = runs
        print(json.dumps(result))
        return
    for (phase, runs), tokens in zip(rates.items(), (prompt, generate), strict=True):
        if runs:
            print(
                f"{phase:<7} {batch} x {tokens:>4} tokens at depth {depth}: "
                f"{statistics.mean(runs):8.1f} +/- {statistics.stdev(runs):.1f} tokens a second"
            )
            if details:
                _print_operations(details["operations"][phase], len(runs) * batch * tokens)
    if details:
        ceilings = {name: rate / 1e9 for name, rate in details["ceilings"].items()}
        print(
            f"This machine reads {ceilings['bytes_read']:.1f} GB/s, and does "
            f"{ceilings['byte_multiply_adds']:.0f} G multiply-adds/s on bytes or "
            f"{ceilings['float_multiply_adds']:.0f} on floats."
        )


def _print_operations(operations: dict[str, dict[str, float]], tokens: int) -> None:
    keys = ("seconds", "weight_bytes", "multiply_adds")
    whole = {key: sum(operation[key] for operation in operations.values()) for key in keys}
    slowest = sorted(operations.items(), key=lambda item: -item[1]["seconds"])
    print("   share  us a token  weight GB/s  G multiply-adds/s  operation")
    for name, operation in [*slowest, ("all", whole)]:
        seconds, size, work = (operation[key] for key in keys)
        rates = f"{size / seconds / 1e9:11.1f}  {work / seconds / 1e9:17.0f}" if size else " " * 30
        print(
            f"  {seconds / whole['seconds']:6.1%}  {seconds / tokens * 1e6:10.1f}  {rates}  {name}"
        )
