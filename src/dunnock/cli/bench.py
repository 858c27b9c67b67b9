"""`dunnock bench`"""

import json
import statistics
from typing import Annotated, Any

from typer import Option

from dunnock.cli.options import ModelFlags, ModelSource, with_flags
from dunnock.errors import InvalidRequest


@with_flags
def bench(
    model: ModelSource,
    *,
    prompt: Annotated[int, Option(min=0, help="Tokens to prefill; 0 skips that.")] = 512,
    generate: Annotated[int, Option(min=0, help="Tokens to decode; 0 skips that.")] = 64,
    depth: Annotated[int, Option(min=0, help="Cached tokens that both start from.")] = 0,
    batch: Annotated[int, Option(min=1, help="Distinct sequences, computed together.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    flags: ModelFlags,
) -> None:
    """Time prefill and decode apart, as llama-bench does."""
    from dunnock.core.config import ModelConfig
    from dunnock.engine.benchmark import measure

    if not prompt and not generate:
        raise InvalidRequest("--prompt and --generate are both 0, so there is nothing to time")
    options = flags.given()
    kv_type = options.pop("kv_type", "auto")
    loaded = ModelConfig(**options).load(model)
    rates = measure(loaded, kv_type, prompt=prompt, generate=generate, depth=depth, batch=batch)

    if as_json:
        result: dict[str, Any] = {"model": model, "backend": loaded.config.backend}
        result |= {"prompt": prompt, "generate": generate, "depth": depth, "batch": batch}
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
