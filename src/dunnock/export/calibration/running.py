"""One pass of a model over its calibration text, which writes every matrix that it multiplies."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from dunnock.core.executor import Ints
from dunnock.errors import InvalidRequest
from dunnock.export.calibration.paired_ops import PairedOps
from dunnock.export.calibration.rounding import Rounder
from dunnock.export.calibration.text import FEWEST_TOKENS
from dunnock.export.draft import Draft
from dunnock.export.workers import Workers
from dunnock.formats.checkpoint import GgufCheckpoint
from dunnock.formats.files import File
from dunnock.formats.gguf_file import read_tensors
from dunnock.formats.gguf_header import read_header
from dunnock.formats.tensor import Tensor
from dunnock.machine import memory_with_swap
from dunnock.models.network import Network
from dunnock.models.ops import Linear
from dunnock.models.registry import read_model
from dunnock.progress import counting

_TABLE = "token_embd.weight"


def matmul_weights(tensors: Mapping[str, Tensor], network: Network) -> set[str]:
    """The names of the tensors that may be multiplied, and not only looked up in."""
    tables = {"per_layer_token_embd.weight"}
    if network.head is None or "output.weight" in tensors:
        tables.add(_TABLE)
    return tensors.keys() - tables


def check_memory(network: Network, tokens: int) -> None:
    """The peak is in the widest block: both models' activations, and a few copies of moments."""
    weights = [linear.weight for linear in network.parts(Linear) if linear is not network.head]
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    widest = max(max(matrix.shape) for matrix in matrices)
    fixed = 4 * max(3 * m.columns**2 + 5 * m.rows * m.columns for m in matrices)
    each, free = 4 * (8 * widest + 10 * network.width), memory_with_swap()
    if fixed + tokens * each > free:
        fitting = (free - fixed) // each
        way_out = f"--calibration-tokens {fitting}" if fitting >= FEWEST_TOKENS else "--imatrix"
        raise InvalidRequest(
            f"calibrating on {tokens} tokens needs about {(fixed + tokens * each) / 1e9:.1f} GB "
            f"of memory, and {free / 1e9:.1f} GB is free; use {way_out}",
            param="calibration_tokens",
        )


def calibrate(draft: Draft, sequences: Ints, workers: Workers, progress: str) -> None:
    """Both networks are read under the draft's keys, so they have GGUF's names and layout."""
    total = sum(rows * draft.tensors[name].columns for name, rows in draft.unwritten.items())
    with closing(File(draft.path)) as file, counting(progress, total) as advance:
        headers = (read_header(file),)
        sources = {name: replace(tensor, name=name) for name, tensor in draft.tensors.items()}
        network, rounded = (
            read_model(GgufCheckpoint(str(draft.path), tensors, headers))[0]
            for tensors in (sources, read_tensors(headers))
        )
        rounder = Rounder(draft, workers, advance)
        twins = dict(zip(network.tensors, rounded.tensors, strict=True))
        ops = PairedOps(network, twins, sequences, rounder, workers)
        hidden = network.body(ops)
        if head := network.head:
            hidden = ops.hadamard(hidden, head.rotation) if head.rotation else hidden
            rounder.round_head(head.weight.name, hidden, is_tied=head.weight.name == _TABLE)
