"""Which matrices of a GGUF are stored rotated, as in Bonsai 2: PrismML's `prism.hadamard` keys.

Such a matrix has had a Hadamard transform applied to each row, so its input needs the same one.
Rotated embeddings need the inverse after they are looked up.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dunnock.errors import UnsupportedModel
from dunnock.formats.tensor import Floats
from dunnock.models.loading.values import Values
from dunnock.models.ops import Hadamard

_EMBEDDINGS = "token_embd.weight"
_PREFIX = "prism.hadamard."
_LEAST_BLOCK, _LARGEST_BLOCK = 32, 8192


class Rotations:
    """With no such keys, nothing is rotated."""

    def __init__(self, source: str, metadata: Mapping[str, Any]) -> None:
        own = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
        self._values = values = Values(source, own, _PREFIX)
        self._made: dict[tuple[int, bool], Hadamard] = {}
        self._forward = _names(values, "weight_names")
        self._inverse = _names(values, "inverse_weight_names")
        self._unused = self._forward | self._inverse
        self._is_tied = values.flag("tied_output")
        # A rotated output matrix of DeltaNet has its heads in transformers' order, not in GGUF's.
        self.grouped_heads = values.flag("gdn_v_grouped")
        if not own:
            return
        if (version := values.count("version")) > 2:
            raise values.unsupported("version", " (only 1, 2)")
        values.choice("transform", ["normalized-sylvester-walsh-hadamard"])
        values.choice("axis", ["input-last-dimension"])
        self._block = values.count("block_size")
        if self._block.bit_count() != 1 or not _LEAST_BLOCK <= self._block <= _LARGEST_BLOCK:
            advice = f" (only powers of two from {_LEAST_BLOCK} to {_LARGEST_BLOCK})"
            raise values.unsupported("block_size", advice)
        is_signed = values.choice("sign_mode", ["identity", "explicit"]) == "explicit"
        self._signs = _signs(values, own.get("sign_values")) if is_signed else None
        if not self._forward:
            raise values.bad("weight_names", "a list of tensors")
        if self._is_tied != (version == 2):
            raise values.bad("tied_output", "true in version 2, and only there")
        if self._is_tied and (_EMBEDDINGS not in self._inverse or "output.weight" in self._forward):
            raise values.bad("tied_output", "false, unless rotated embeddings are the output too")
        values.refuse_unread(None, sign_widths=..., sign_values=...)

    def of_input(self, name: str, width: int) -> Hadamard | None:
        """What the input of the matrix `name` needs."""
        return self._rotation(name, width, inverse=False) if name in self._forward else None

    def of_embeddings(self, width: int) -> Hadamard | None:
        is_rotated = _EMBEDDINGS in self._inverse
        return self._rotation(_EMBEDDINGS, width, inverse=True) if is_rotated else None

    def of_tied_head(self, width: int) -> Hadamard | None:
        if _EMBEDDINGS in self._inverse and not self._is_tied:
            raise self._values.bad("tied_output", "true, since the file has no output.weight")
        return self._rotation(_EMBEDDINGS, width, inverse=False) if self._is_tied else None

    def refuse_unused(self, skipped: Collection[str]) -> None:
        """Refuse a listed tensor that would run without its rotation, or that does not exist."""
        misplaced = (self._forward & {_EMBEDDINGS}) | (self._inverse - {_EMBEDDINGS})
        if unused := (self._unused | misplaced).difference(skipped):
            raise UnsupportedModel(
                f"{self._values.where}: {_PREFIX}* lists tensor {min(unused)!r:.200}, but only the "
                "token embeddings and the file's linear layers outside experts can be rotated"
            )

    def _rotation(self, name: str, width: int, inverse: bool) -> Hadamard:
        if width % self._block:
            raise self._values.bad("block_size", f"a divisor of the {width} columns of {name!r}")
        if self._signs is not None and width not in self._signs:
            raise self._values.bad("sign_widths", f"a list with the {width} columns of {name!r}")
        self._unused.discard(name)
        signs = np.ones(width, np.float32) if self._signs is None else self._signs[width]
        return self._made.setdefault((width, inverse), Hadamard(self._block, signs, inverse))


def _names(values: Values, key: str) -> set[str]:
    names = values.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise values.bad(key, "a list of tensors")
    return set(names)


def _signs(values: Values, signs: Any) -> dict[int, Floats]:
    """The file has the signs for each width, one after another in one array."""
    widths = values.get("sign_widths")
    is_list = isinstance(widths, list) and all(type(n) is int and n > 0 for n in widths)
    if not is_list or len(set(widths)) < len(widths):
        raise values.bad("sign_widths", "a list of different widths")
    if not isinstance(signs, np.ndarray) or len(signs) != sum(widths) or (abs(signs) != 1).any():
        raise values.bad("sign_values", f"a list of {sum(widths)} numbers that are 1 or -1")
    return dict(zip(widths, np.split(signs.astype(np.float32), np.cumsum(widths)), strict=False))
