"""A GGUF file that is being written: its header first, and then its tensors in any order."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import gguf
import numpy as np

from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Floats, Tensor
from dunnock.writing import replacing


class Draft:
    def __init__(
        self, path: Path, file: BinaryIO, tensors: Mapping[str, Tensor], kinds: Mapping[str, str]
    ) -> None:
        self.path, self.tensors, self.kinds = path, tensors, kinds
        self.unwritten = {name: tensor.rows for name, tensor in tensors.items()}  # counts of rows
        self._file, self._lock, self._offsets = file, threading.Lock(), {}
        end = _aligned(file.tell())
        for name, tensor in tensors.items():
            self._offsets[name] = end
            end = _aligned(end + tensor.converted(kinds[name]).nbytes)
        file.truncate(end)

    def write(self, name: str, start: int, rows: Bytes) -> None:
        """Store these rows of a tensor from row `start` on. Any thread may call it."""
        with self._lock:
            self._file.seek(self._offsets[name] + start * rows.shape[1])
            self._file.write(np.ascontiguousarray(rows).data)
            self._file.flush()
            self.unwritten[name] -= len(rows)

    def floats(self, name: str, start: int, stop: int) -> Floats:
        """These rows of a tensor's source, once it is known that its new type can hold them."""
        tensor, kind = self.tensors[name], self.kinds[name]
        values = quants.decode(tensor.read(start, stop), tensor.kind)
        peak = max(values.max(), -values.min())
        if not np.isfinite(peak):
            raise BadModel(f"tensor {tensor.name!r} holds values that are not finite")
        if kind not in ("F32", "BF16") and peak > np.finfo(np.float16).max:  # scales are F16
            raise InvalidRequest(
                f"tensor {tensor.name!r} reaches {peak:g}, too much for {kind}; use BF16",
                param="type",
            )
        return values


@contextmanager
def drafting(
    writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor], kinds: Mapping[str, str], out: Path
) -> Iterator[Draft]:
    """A draft with `writer`'s keys. It becomes `out` once the block has written every tensor."""
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        size = tensor.converted(kinds[name]).nbytes
        type_id = cast(gguf.GGMLQuantizationType, quants.type_id(kinds[name]))  # which lacks Q2_0
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, type_id)
    with replacing(out) as path, closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        draft = Draft(path, writer.fout[0], tensors, kinds)
        yield draft
        assert not any(draft.unwritten.values())
        os.fsync(writer.fout[0].fileno())


def _aligned(offset: int) -> int:
    return gguf.GGUFWriter.ggml_pad(offset, gguf.GGUF_DEFAULT_ALIGNMENT)
