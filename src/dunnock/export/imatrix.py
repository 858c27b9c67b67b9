"""llama-imatrix's importance matrices: the mean square of each input to each matrix."""

import logging
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from dunnock.errors import InvalidRequest, ModelLoaderError
from dunnock.formats.files import File
from dunnock.formats.gguf_file import read_tensors
from dunnock.formats.gguf_header import read_header
from dunnock.formats.tensor import Floats, Tensor

Importance = Mapping[str, Floats]  # by tensor name

# llama-imatrix measures no table of embeddings, and by default not the output matrix.
_UNMEASURED = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")


def read_imatrix(path: Path) -> Importance:
    """Each entry's values, flat, from a GGUF file or from the older .dat form."""
    try:
        with closing(File(path)) as file:
            entries = _from_gguf(file) if file.read(0, 4).tobytes() == b"GGUF" else _from_dat(file)
    except ModelLoaderError as error:
        raise _not_an_imatrix(path, str(error)) from None
    if not entries:
        raise _not_an_imatrix(path, "it has no statistics")
    for name, values in entries.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise _not_an_imatrix(path, f"{name!r} has values that are negative or not finite")
    return entries


def fitted(
    importance: Importance, tensors: Mapping[str, Tensor], wanted: Collection[str]
) -> Importance:
    """The entries for the `wanted` tensors, each as [experts or 1, columns]."""
    shaped = {}
    for name in filter(importance.__contains__, wanted):
        shape = tensors[name].rows // tensors[name].shape[-2], tensors[name].columns
        if importance[name].size != shape[0] * shape[1]:
            raise _for_another_model(
                f"it has {importance[name].size} values for {name!r}, not {shape[0] * shape[1]}"
            )
        shaped[name] = importance[name].reshape(shape)
    if not importance.keys() & tensors.keys():
        raise _for_another_model("it names none of this one's tensors")
    if extra := [name for name in importance if name not in (*tensors, *_UNMEASURED)]:
        _warn("has %d entries that fit no tensor, such as %r; is it for this model?", extra)
    if missing := [name for name in wanted if name not in (*shaped, *_UNMEASURED)]:
        _warn("lacks %d matrices, such as %r, which are rounded without it", missing)
    return shaped


def _from_gguf(file: File) -> dict[str, Floats]:
    tensors, entries = read_tensors([read_header(file)]), dict[str, np.ndarray]()
    for stored, sums in tensors.items():
        if (name := stored.removesuffix(".in_sum2")) == stored:
            continue
        counts = tensors.get(f"{name}.counts")
        if (
            not counts
            or {sums.kind, counts.kind} != {"F32"}
            or counts.rows * counts.columns != sums.rows
        ):
            raise ModelLoaderError(f"the sums and counts of {name!r} do not match")
        # An expert that no token chose has sums of 0, and is rounded as without a matrix.
        divisors = np.maximum(counts.floats().reshape(-1, 1), 1)
        entries[name] = (sums.floats().reshape(sums.rows, -1) / divisors).ravel()
    return entries


def _from_dat(file: File) -> dict[str, Floats]:
    """After a count, each entry has its name, a number of calls, and values times that number."""
    position, entries = 0, dict[str, Floats]()

    def take(size: int) -> np.ndarray:
        nonlocal position
        if not 0 < size <= file.size - position:
            raise ModelLoaderError("it is cut off, or is another kind of file")
        position += size
        return file.read(position - size, size)

    def number() -> int:
        return int(take(4).view("<i4")[0])

    for _ in range(number()):
        name, calls = take(number()).tobytes().decode(errors="replace"), number()
        entries[name] = take(4 * number()).view("<f4") / np.float32(max(calls, 1))
    return entries


def _not_an_imatrix(path: Path, cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"cannot use {path} as an importance matrix: {cause}. "
        "Give a file from llama-imatrix, or give a text to --calibration",
        param="imatrix",
    )


def _for_another_model(cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"the importance matrix is for another model: {cause}. "
        "Give this model's, or give a text to --calibration",
        param="imatrix",
    )


def _warn(message: str, names: list[str]) -> None:
    logging.getLogger(__name__).warning(f"The importance matrix {message}", len(names), names[0])
