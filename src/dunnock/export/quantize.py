"""Streams a model into one GGUF file, a few megabytes at a time."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf

from dunnock.errors import InvalidRequest
from dunnock.export import imatrix
from dunnock.export.blocks import encoding
from dunnock.export.blocks.grids import GRIDS
from dunnock.export.calibration import running, text
from dunnock.export.draft import Draft, drafting
from dunnock.export.metadata import copy_metadata, translate_folder
from dunnock.export.mixes import EXPERTS, choose_kinds, choose_mix
from dunnock.export.mmproj import mmproj_header, mmproj_path, tower_to_write
from dunnock.export.recipe import FILE_TYPES, Recipe, read_recipe
from dunnock.export.workers import Workers, working
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_adapter, open_checkpoint
from dunnock.formats.tensor import Bytes, Tensor
from dunnock.models.adapters.merging import with_adapter_merged
from dunnock.models.registry import read_model
from dunnock.progress import track
from dunnock.text.tokenizer.tokenizer import read_tokenizer


def write_gguf(
    source: str | os.PathLike[str],
    out: Path,
    kind: str,
    *,
    adapter: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Path]:
    """Write the model to `out` with its matrices as `kind`, and any vision tower beside it.

    `adapter` is merged in, and `options` are those of `read_recipe`. Returns the files. Each
    appears whole or not at all.
    """
    recipe = read_recipe(kind, out, **options)
    if not out.parent.is_dir():
        raise InvalidRequest(f"cannot write {out}: there is no folder {out.parent}", param="out")
    checkpoint, beside = open_checkpoint(source, preflight=read_model), mmproj_path(out)
    lora = checkpoint.adapter if adapter is None else open_adapter(adapter)
    if lora and out.exists() and any(out.samefile(file.path) for file in lora.files):
        raise InvalidRequest(f"{out} is the adapter being read; choose another", param="out")
    checkpoint = with_adapter_merged(checkpoint, adapter)
    if tower := tower_to_write(checkpoint):
        _check_replaceable(beside, tower[1])
        _check_replaceable(out, tower[1])
    _write_model(checkpoint, out, recipe)
    if tower is None:
        return [out]
    writer, kinds = mmproj_header(tower[0], recipe.kind)
    write_tensors(writer, tower[0].tensors, kinds, beside, "Writing the vision tower")
    return [out, beside]


def write_checkpoint(checkpoint: Checkpoint, out: Path, kind: str) -> None:
    """Like `write_gguf`, for a model that is already open, and without its tower."""
    _write_model(checkpoint, out, read_recipe(kind, out))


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
    """Write the file, rounding by llama.cpp's fixed rules."""
    with drafting(writer, tensors, kinds, out) as draft:
        _write_rows(draft, tensors, None, Workers(), progress)


def _write_model(checkpoint: Checkpoint, out: Path, recipe: Recipe) -> None:
    _check_replaceable(out, checkpoint)
    (writer, tensors), kind = as_gguf(checkpoint), recipe.kind
    if kind == "MXFP4_MOE" and not any(name.endswith(EXPERTS) for name in tensors):
        logging.getLogger(__name__).warning("The model has no experts, so MXFP4_MOE means Q8_0")
    writer.add_file_type(FILE_TYPES[kind])
    if not recipe.searches:
        write_tensors(writer, tensors, choose_kinds(tensors, kind), out, f"Writing {kind}")
        return
    network = read_model(checkpoint)[0]
    kinds = choose_mix(tensors, network, kind, pure=recipe.pure, calibrated=recipe.is_calibrated)
    rounded = [name for name in tensors if tensors[name].kind != kinds[name] in GRIDS]
    importance = imatrix.fitted(recipe.importance, tensors, rounded) if recipe.importance else {}
    sequences = None
    if recipe.text is not None:
        tokenizer = read_tokenizer(checkpoint, network.vocabulary)
        sequences = text.sample(recipe.text, tokenizer, recipe.tokens, network.max_length)
        running.check_memory(network, sequences.size)
    _warn_if_rounded_before(tensors)
    encoding.compile_kernels({kinds[name] for name in rounded}, feeds_back=sequences is not None)
    with drafting(writer, tensors, kinds, out) as draft, working(recipe.threads) as workers:
        if sequences is not None:
            waiting = running.matmul_weights(tensors, network) & {*rounded}
            others = [name for name in tensors if name not in waiting]
            _write_rows(draft, others, importance, workers, "Writing tables and norms")
            running.calibrate(draft, sequences, workers, f"Calibrating {kind}")
        if rest := [name for name, rows in draft.unwritten.items() if rows]:
            _write_rows(draft, rest, importance, workers, f"Writing {kind}")


def _warn_if_rounded_before(tensors: Mapping[str, Tensor]) -> None:
    if coarse := {t.kind for t in tensors.values() if quants.bits_per_value(t.kind) < 8}:
        logging.getLogger(__name__).warning(
            "The source is already quantized, as %s. Matrices that keep their type are copied, and "
            "the others are rounded twice; the original weights give a better model",
            " and ".join(sorted(coarse)),
        )


def _write_rows(
    draft: Draft,
    names: Iterable[str],
    importance: imatrix.Importance | None,
    workers: Workers,
    progress: str,
) -> None:
    """With `importance`, even if it is empty, each block's scale is searched for."""

    def write(piece: tuple[str, int, int]) -> None:
        draft.write(*piece[:2], _convert(draft, *piece, importance))

    pieces = [(name, *piece) for name in names for piece in _pieces(draft.tensors[name])]
    for _ in track(workers.map(write, pieces), progress, len(pieces)):
        pass


def _pieces(tensor: Tensor) -> list[tuple[int, int]]:
    """Ranges of rows, none of which spans two experts."""
    if len(tensor.shape) != 3:
        return [*tensor.pieces()]
    rows = tensor.shape[1]
    within = [*replace(tensor, shape=tensor.shape[1:]).pieces()]
    return [(at + start, at + stop) for at in range(0, tensor.rows, rows) for start, stop in within]


def _convert(
    draft: Draft, name: str, start: int, stop: int, importance: imatrix.Importance | None
) -> Bytes:
    tensor, kind = draft.tensors[name], draft.kinds[name]
    if kind == tensor.kind:
        return tensor.read(start, stop)
    values = draft.floats(name, start, stop)
    if importance is None or kind not in GRIDS:
        return quants.encode(values, kind)
    own = importance[name][start // tensor.shape[-2]] if name in importance else None
    return encoding.encode(values, kind, own)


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
