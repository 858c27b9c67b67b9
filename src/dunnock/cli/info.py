"""`dunnock info`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from dunnock.cli.parameters import Argument, Option

if TYPE_CHECKING:
    from dunnock.models.summary import Summary


def info(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Without one, describe only the CPU.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a model, check that it loads, and name the kernels that this CPU gets."""
    from dunnock.backends.cpu.jit.isa import choose
    from dunnock.formats.checkpoint import open_checkpoint
    from dunnock.machine import default_threads
    from dunnock.models.adapters.fitting import fit_adapter
    from dunnock.models.registry import read_model
    from dunnock.models.summary import summarize

    summary, adapter = None, {}
    if model is not None:
        summary = summarize(checkpoint := open_checkpoint(model, preflight=read_model))
        if files := checkpoint.adapter:
            updates = fit_adapter(files, read_model(checkpoint)[0], checkpoint.name).values()
            rank = max(len(update.a) for update in updates)
            adapter = {"Adapter": f"{files.name}, on {len(updates)} matrices, of rank up to {rank}"}
    isa, threads = choose().name, default_threads()
    if as_json:
        cpu = {"instruction_set": isa, "threads": threads}
        own = {"adapter": model} if adapter else {}
        print(json.dumps((asdict(summary) if summary else {}) | own | cpu))
        return
    rows = (_rows(summary) if summary else {}) | adapter
    rows["CPU"] = f"{isa} kernels, {threads} threads"
    for label, text in rows.items():
        print(f"{label:<12}{text}")


def _rows(summary: "Summary") -> dict[str, str]:
    from rich.filesize import decimal

    types = (f"{kind} {decimal(size)}" for kind, size in summary.tensor_types.items())
    bits = 8 * summary.weight_bytes / summary.parameters
    window = f", sliding window {summary.sliding_window:,}" if summary.sliding_window else ""
    active = f", of which {summary.active_parameters:,} active" if summary.experts else ""
    experts = {"Experts": f"{summary.experts} a layer, of which {summary.active_experts} active"}
    return {
        "Model": summary.source,
        "Format": summary.format,
        "Family": summary.family,
        "Parameters": f"{summary.parameters:,}{active}",
        "Weights": f"{decimal(summary.weight_bytes)}, {bits:.2f} bits each",
        "Types": ", ".join(types),
        "Layers": f"{summary.layers}, of width {summary.hidden_size:,}",
        **(experts if summary.experts else {}),
        "Heads": f"{summary.heads} query and {summary.kv_heads} KV, of size {summary.head_size}",
        "Vocabulary": f"{summary.vocabulary:,}" + (", tied" if summary.tied_embeddings else ""),
        "Context": f"{summary.max_model_len:,} tokens{window}",
        "KV cache": f"{decimal(summary.kv_bytes_per_token)} a token at 16 bits",
    }
