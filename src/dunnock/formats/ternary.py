"""Three projects gave GGUF's type 42 three layouts. Only a file's contents tell them apart."""

import math

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.gguf_header import Header, TensorInfo
from dunnock.formats.tensor import Bytes

TYPE_ID = 42
_SAMPLED_BLOCKS = 256  # of each tensor
# Where the scale and the codes are, in the two layouts with 128 weights a block.
_FIELDS = {"Q2_0_G128": (slice(0, 2), slice(2, 34)), "TQ2_0_G128": (slice(32, 34), slice(0, 32))}


def kind_in(header: Header) -> str:
    """What type 42 means in a file that uses it."""
    ends = [entry.offset for entry in header.entries[1:]] + [header.file.size]
    extents = [
        (entry, end - entry.offset)
        for entry, end in zip(header.entries, ends, strict=True)
        if entry.type_id == TYPE_ID
    ]
    kinds = ["Q2_0", "Q2_0_G128"]
    for entry, extent in extents:
        if len(kinds) > 1:  # with one layout left, later checks name a tensor that disagrees
            kinds = [kind for kind in kinds if _fills(entry, kind, extent, header.alignment)]
    if not kinds:
        raise BadModel(
            f"{header.file.path} is cut off or damaged: its tensors of type 42 "
            "fit neither 64 nor 128 weights a block"
        )
    if kinds == ["Q2_0_G128"]:
        blocks = np.concatenate([_sample(header, entry) for entry, _ in extents])
        kinds = [k for k, (d, codes) in _FIELDS.items() if _ternary(blocks[:, d], blocks[:, codes])]
    if len(kinds) != 1:
        raise UnsupportedModel(
            f"{header.file.path} has tensors of type 42 whose layout is ambiguous: "
            "nothing in it tells Q2_0, Q2_0_G128 and TQ2_0_G128 apart"
        )
    return kinds[0]


def _fills(entry: TensorInfo, kind: str, extent: int, alignment: int) -> bool:
    size = quants.row_bytes(kind, math.prod(entry.shape))
    return entry.shape[-1] % quants.block_size(kind)[0] == 0 and size <= extent < size + alignment


def _sample(header: Header, entry: TensorInfo) -> Bytes:
    values, size = quants.block_size("Q2_0_G128")
    count = min(math.prod(entry.shape) // values, _SAMPLED_BLOCKS)
    return header.file.read(entry.offset, count * size).reshape(count, size)


def _ternary(scales: Bytes, codes: Bytes) -> bool:
    """Ternary weights never use code 3, and their scales are finite and not negative."""
    values = np.ascontiguousarray(scales).view(np.float16)
    return bool(np.all(np.isfinite(values) & (values >= 0)) and not np.any(codes & codes >> 1 & 85))
