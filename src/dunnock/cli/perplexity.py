"""`dunnock perplexity`"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from dunnock.cli.options import ModelFlags, ModelSource
from dunnock.cli.parameters import Argument, Option
from dunnock.errors import InvalidRequest

_MOST_CHARACTERS = 1 << 24  # it is tokenized whole, which takes many times its size


def perplexity(
    model: ModelSource,
    file: Annotated[Path, Argument(metavar="FILE", help="UTF-8 text.")],
    *,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure the KL divergence from this model.")
    ] = None,
    chunk_size: Annotated[int, Option(min=8, help="Tokens in each chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="Stop after this many chunks.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    flags: ModelFlags,
) -> None:
    """Measure perplexity on a text, as llama-perplexity does."""
    from dunnock.core.model import ModelConfig
    from dunnock.llm.adapting import load_adapted
    from dunnock.measuring.perplexity import measure

    text, options = _read(file), flags.given()
    kv_type = options.pop("kv_type", "auto")
    adapters = options.pop("adapters", {})
    config = ModelConfig(**options)
    unrounded = config if config.precision == "f32" else replace(config, precision="auto")
    models = load_adapted(config, model, adapters), None if base is None else unrounded.load(base)
    result = measure(*models, text, size=chunk_size, most=chunks, kv_type=kv_type)

    if as_json:
        print(json.dumps({"model": model, "base": base, **asdict(result)}))
        return
    print(f"scored           {result.scored_tokens} tokens, in {result.chunks} x {chunk_size}")
    print(f"perplexity       {result.perplexity:.4f} +/- {result.perplexity_error:.4f}")
    if base is not None:
        print(f"base perplexity  {result.base_perplexity:.4f}")
        print(f"KL divergence    {result.kl_divergence:.6f} +/- {result.kl_divergence_error:.6f}")
        print(f"same top token   {result.same_top_token:.2%}")


def _read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InvalidRequest(f"{file} is not UTF-8 text") from None
    if len(text) > _MOST_CHARACTERS:
        raise InvalidRequest(
            f"{file} has more than {_MOST_CHARACTERS} characters: use a part of it"
        )
    return text.removesuffix("\n")
