"""Streams a model into one GGUF file, a few megabytes at a time."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import cast

import gguf
import numpy as np

from dunnock.errors import BadModel, InvalidRequest
from dunnock.export.metadata import copy_metadata, translate_folder
from dunnock.export.mmproj import mmproj_header, mmproj_path, tower_to_write
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_checkpoint
from dunnock.formats.tensor import Bytes, Tensor
from dunnock.models.registry import read_model
from dunnock.progress import track
from dunnock.writing import replacing

# Each type that can be written, with llama.cpp's number for a file that is mostly of it.
FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q8_0": 7,
    "Q5_1": 9,
    "Q5_0": 8,
    "Q4_1": 3,
    "Q4_0": 2,
    "Q2_0": 41,
    "Q1_0": 40,
    "MXFP4_MOE": 38,  # MXFP4 for experts, and Q8_0 for other matrices
}
_EXPERTS = "_exps.weight"
# These are too small or too delicate to quantize, so they stay float32, as all vectors do.
_UNQUANTIZED = re.compile(
    r"(position_embd|token_types|cls|dense_[23]|blk\.\d+\.(ssm_conv1d|shortconv\.conv))\."
    r"|blk\.\d+\.(ffn_gate_inp|ssm_[ad]$|\w+\.bias)"
)


def write_gguf(source: str | os.PathLike[str], out: Path, kind: str) -> list[Path]:
    """Write the model to `out` with its matrices as `kind`, and any vision tower beside it.

    Returns the files. Each appears whole or not at all.
    """
    if kind.upper() not in FILE_TYPES:
        raise InvalidRequest(
            f"cannot write the type {kind!r}; choose from {', '.join(FILE_TYPES)}", param="type"
        )
    kind = kind.upper()
    if not out.parent.is_dir():
        raise InvalidRequest(f"cannot write {out}: there is no folder {out.parent}", param="out")
    checkpoint, beside = open_checkpoint(source, preflight=read_model), mmproj_path(out)
    if tower := tower_to_write(checkpoint):
        _check_replaceable(beside, tower[1])
        _check_replaceable(out, tower[1])
    write_checkpoint(checkpoint, out, kind)
    if tower is None:
        return [out]
    writer, kinds = mmproj_header(tower[0], kind)
    write_tensors(writer, tower[0].tensors, kinds, beside, "Writing the vision tower")
    return [out, beside]


def write_checkpoint(checkpoint: Checkpoint, out: Path, kind: str) -> None:
    """Like `write_gguf`, for a `kind` in `FILE_TYPES`."""
    _check_replaceable(out, checkpoint)
    writer, tensors = as_gguf(checkpoint)
    if kind == "MXFP4_MOE" and not any(name.endswith(_EXPERTS) for name in tensors):
        logging.getLogger(__name__).warning("The model has no experts, so MXFP4_MOE means Q8_0")
    writer.add_file_type(FILE_TYPES[kind])
    kinds = choose_kinds(tensors, kind)
    write_tensors(writer, tensors, kinds, out, f"Writing {kind}")


def as_gguf(checkpoint: Checkpoint) -> tuple[gguf.GGUFWriter, dict[str, Tensor]]:
    """A writer that holds the model's metadata, and the tensors under GGUF's names."""
    network, reader = read_model(checkpoint)
    writer = gguf.GGUFWriter(None, network.family)
    if isinstance(checkpoint, GgufCheckpoint):
        copy_metadata(writer, checkpoint)
        return writer, reader.weights.taken
    return writer, translate_folder(writer, checkpoint, network, reader)


def write_tensors(
    writer: gguf.GGUFWriter,
    tensors: Mapping[str, Tensor],
    kinds: Mapping[str, str],
    out: Path,
    progress: str,
) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        size = tensor.converted(kinds[name]).nbytes
        type_id = cast(gguf.GGMLQuantizationType, quants.type_id(kinds[name]))  # which lacks Q2_0
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, type_id)
    pieces = [(name, piece) for name, tensor in tensors.items() for piece in tensor.pieces()]
    with replacing(out) as draft, closing(writer):
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        file = writer.fout[0]
        for name, (start, stop) in track(pieces, progress):
            if start == 0:
                writer.write_padding(file, file.tell())
            file.write(_convert(tensors[name], start, stop, kinds[name]).tobytes())
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())


def _check_replaceable(out: Path, checkpoint: Checkpoint) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise InvalidRequest(f"cannot write {out}: it exists and is not a file", param="out")
    if isinstance(checkpoint, GgufCheckpoint):
        inputs = [header.file.path for header in checkpoint.headers]
    else:
        inputs = [path for path in checkpoint.folder.rglob("*") if path.suffix.lower() != ".gguf"]
    if any(path.exists() and out.samefile(path) for path in inputs):
        raise InvalidRequest(f"{out} is part of the model being read; choose another", param="out")


def choose_kinds(tensors: Mapping[str, Tensor], wanted: str) -> dict[str, str]:
    """Each tensor's type. One whose rows are not whole blocks gets the next best."""
    kinds, odd = {}, []
    for name, tensor in tensors.items():
        is_exact = _UNQUANTIZED.match(name) or len(tensor.shape) == 1
        choices = ["F32"] if is_exact else [_kind_of(name, wanted), "Q4_0", tensor.kind]
        if tensor.kind not in quants.DECODABLE:  # the network does not run it
            choices = [tensor.kind]
        kinds[name] = next(k for k in choices if tensor.columns % quants.block_size(k)[0] == 0)
        if kinds[name] != choices[0]:
            odd.append(kinds[name])
    if odd:
        logging.getLogger(__name__).warning(
            "%d matrices have rows that are no multiple of %d, and are written as %s instead of %s",
            len(odd),
            quants.block_size(_kind_of("", wanted))[0],
            " or ".join(sorted(set(odd))),
            wanted,
        )
    return kinds


def _kind_of(name: str, wanted: str) -> str:
    if wanted != "MXFP4_MOE":
        return wanted
    return "MXFP4" if name.endswith(_EXPERTS) else "Q8_0"


def _convert(tensor: Tensor, start: int, stop: int, kind: str) -> Bytes:
    rows = tensor.read(start, stop)
    if kind == tensor.kind:
        return rows
    values = quants.decode(rows, tensor.kind)
    peak = max(values.max(), -values.min())
    if not np.isfinite(peak):
        raise BadModel(f"tensor {tensor.name!r} holds values that are not finite")
    if kind not in ("F32", "BF16") and peak > np.finfo(np.float16).max:  # scales are F16
        raise InvalidRequest(
            f"tensor {tensor.name!r} reaches {peak:g}, too much for {kind}; use BF16", param="type"
        )
    return quants.encode(values, kind)
