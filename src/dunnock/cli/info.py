"""`dunnock info`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from dunnock.cli.options import ModelSource


def info(
    model: ModelSource,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a model, and check that it loads."""
    from dunnock.formats.checkpoint import open_checkpoint
    from dunnock.models.summary import summarize

    summary = summarize(open_checkpoint(model))
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    types = (f"{kind} {_size(size)}" for kind, size in summary.tensor_types.items())
    bits = 8 * summary.weight_bytes / summary.parameters
    window = f", sliding window {summary.sliding_window:,}" if summary.sliding_window else ""
    rows = {
        "Model": summary.source,
        "Format": summary.format,
        "Family": summary.family,
        "Parameters": f"{summary.parameters:,}",
        "Weights": f"{_size(summary.weight_bytes)}, {bits:.2f} bits each",
        "Types": ", ".join(types),
        "Layers": f"{summary.layers}, of width {summary.hidden_size:,}",
        "Heads": f"{summary.heads} query and {summary.kv_heads} KV, of size {summary.head_size}",
        "Vocabulary": f"{summary.vocabulary:,}" + (", tied" if summary.tied_embeddings else ""),
        "Context": f"{summary.max_model_len:,} tokens{window}",
        "KV cache": f"{_size(summary.kv_bytes_per_token)} a token at 16 bits",
    }
    for label, text in rows.items():
        print(f"{label:<12}{text}")


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
