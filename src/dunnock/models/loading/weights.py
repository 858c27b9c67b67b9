"""A model's tensors, under one set of names for both formats, each checked as it is taken."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.formats.mxfp4 import with_mxfp4_joined
from dunnock.formats.scales import with_scales_applied
from dunnock.formats.stacks import with_experts_stacked
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.loading.rotations import Rotations
from dunnock.models.ops import Linear, Origin

_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_OLDER_ENDINGS = {"gamma": "weight", "beta": "bias"}
_OLLAMA_NAMES = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_WRAPPER = re.compile(r"(language|text)_model\.")  # in a multimodal checkpoint
TOWER_MODULES = (
    "vision_(?:tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision"
)
_OTHER_MODALITIES = rf"{TOWER_MODULES}|audio_tower|embed_audio"
# The matrices that some files store as one, and others apart.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
}


@dataclass(frozen=True)
class TensorNames:
    """Where a Hugging Face folder keeps each tensor."""

    # Maps GGUF's name to the folder's, both without .weight or .bias if they end alike. {} stands
    # for the layer's number, and | separates alternatives.
    stems: Mapping[str, str]
    prefixes: tuple[str, ...]  # start the backbone's names, unless it was saved without a head
    unused: str = "$^"  # a pattern for names, less the prefix, that are stored but never read
    transposed: str = "$^"  # a pattern for matrices that are stored as [inputs, outputs]

    def with_stems(self, stems: Mapping[str, str], **changes: Any) -> "TensorNames":
        return replace(self, stems={**self.stems, **stems}, **changes)

    def plain(self, name: str) -> str:
        """`name` without what differs between ways of saving one model."""
        name = _WRAPPER.sub("", name, 1)
        name = next((name.removeprefix(p) for p in self.prefixes if name.startswith(p)), name)
        stem, dot, ending = name.rpartition(".")
        return stem + dot + _OLDER_ENDINGS.get(ending, ending)


class ModelWeights:
    """Tensors have GGUF's names, whatever their file calls them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        names: TensorNames,
        convert: Callable[[Tensor], Tensor],
        scale_block: Sequence[int] = (),
    ) -> None:
        self.taken: dict[str, Tensor] = {}  # in their files' types, with those that a GGUF skips
        self.source = checkpoint.name
        self._from_gguf = isinstance(checkpoint, GgufCheckpoint)
        metadata = checkpoint.metadata if isinstance(checkpoint, GgufCheckpoint) else {}
        self.rotations = Rotations(self.source, metadata)
        self._skipped: set[str] = set()
        self._names = names
        self._convert, self._changes = convert, checkpoint.changes
        tensors = with_scales_applied(self.source, checkpoint.tensors, scale_block)
        self._tensors = with_experts_stacked(self.source, with_mxfp4_joined(self.source, tensors))
        self._parts: dict[str, Tensor] = {}  # what `split` has made
        self._unread = set(self._tensors)
        self.bare = False  # the folder holds a backbone that was saved without its head
        if self._from_gguf:
            self._tensors = {_usual_name(name): tensor for name, tensor in self._tensors.items()}
            # Ollama's files also hold the towers for images and sound, and the draft head.
            self.skip("v.", "mm.", "a.", "model.vision_tower.", "mtp.")
        else:
            own = (name.removeprefix("language_model.") for name in self._tensors)
            self.bare = not any(name.startswith(names.prefixes) for name in own)
            self._tensors = {names.plain(name): tensor for name, tensor in self._tensors.items()}
            unused = re.compile(rf"{names.unused}|({_OTHER_MODALITIES})\.")
            self._unread = {name for name in self._unread if not unused.match(names.plain(name))}

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def stored(self, name: str) -> Tensor:
        """The tensor as its file has it, unchecked."""
        if (tensor := self._find(name)) is None:
            raise BadModel(f"{self.source} lacks tensor {self._stored_names(name)[0]!r}")
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor in its file's type, once that type and `shape` have been checked."""
        if (tensor := self._parts.get(name)) is None:
            tensor = self._checked(name, shape)
            tensor = tensor.transposed() if self._is_transposed(tensor) else tensor
        if change := self._changes.get(name):
            tensor = change(tensor)
        self.taken[name] = tensor
        return tensor

    def matrix(self, name: str, *shape: int) -> Tensor:
        """The tensor at the precision that was asked for."""
        return self._convert(self.take(name, *shape))

    def array(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats()

    def bias(self, stem: str, size: int, wanted: bool | None) -> Floats | None:
        """With `wanted=None` there is a bias if the file has one."""
        name = f"{stem}.bias"
        return self.array(name, size) if wanted or (wanted is None and name in self) else None

    def linear(self, stem: str, outputs: int, inputs: int, bias: bool | None = False) -> Linear:
        weight = self.matrix(f"{stem}.weight", outputs, inputs)
        rotation = self.rotations.of_input(f"{stem}.weight", inputs)
        biases, origin = self.bias(stem, outputs, bias), self.origin(stem, outputs)
        return Linear(weight, biases, self._scale(stem, 1), rotation, origin)

    def origin(self, stem: str, outputs: int) -> Origin:
        return Origin(stem, outputs, stem, self._from_gguf)

    def experts(self, stem: str, count: int, outputs: int, inputs: int, bias: bool) -> Linear:
        """A stack of `count` linear layers."""
        weight = self.matrix(f"{stem}.weight", count, outputs, inputs)
        biases = self.array(f"{stem}.bias", count, outputs) if bias else None
        return Linear(weight, biases, self._scale(stem, count))

    def fused(
        self, stem: str, outputs: Sequence[int], inputs: int, bias: bool | None = False
    ) -> list[Linear]:
        """Several linear layers that are stored as one matrix, with so many `outputs` each."""
        whole = self.linear(stem, sum(outputs), inputs, bias)
        starts = [0, *accumulate(outputs)]
        linears = [picked(whole, np.arange(*rows)) for rows in pairwise(starts)]
        layer, _, kind = stem.rpartition(".")
        for index, part in enumerate(FUSED.get(kind, ())):
            origin = Origin(f"{layer}.{part}", outputs[index], stem, self._from_gguf, starts[index])
            linears[index] = replace(linears[index], origin=origin)
        return linears

    def split(self, stem: str, shape: tuple[int, ...], parts: Mapping[str, slice]) -> None:
        """If the file has the linear layer `stem`, offer these rows of it under their own stems.

        Unlike with `fused`, it is the parts that are taken, and so written to GGUF.
        """
        if f"{stem}.weight" not in self:
            return
        whole = self._checked(f"{stem}.weight", shape)
        for part, rows in parts.items():
            order = np.arange(shape[-2])[rows]
            if self._is_transposed(whole):
                self._parts[f"{part}.weight"] = whole.picked_columns(order).transposed()
            else:
                self._parts[f"{part}.weight"] = whole.picked(order)
            if f"{stem}.bias" in self:
                bias = self._checked(f"{stem}.bias", shape[:-1])
                self._parts[f"{part}.bias"] = bias.converted("F32").picked_columns(order)
            if f"{stem}.scale" in self:
                self._parts[f"{part}.scale"] = self._checked(f"{stem}.scale", shape[:-2] or (1,))

    def mark_transposed(self, pattern: str) -> None:
        """For a family whose folders store these matrices in either way."""
        self._names = replace(self._names, transposed=pattern)

    def skip(self, *starts: str) -> None:
        """Accept the tensors whose GGUF names start so, although the network does not run them."""
        if self._from_gguf:
            kept = {name: t for name, t in self._tensors.items() if name.startswith(starts)}
            self.taken |= kept
            self._skipped |= kept.keys()
            self._unread -= kept.keys()
            return
        for stem in starts:
            found = (self._find(stem + ending) for ending in ("weight", "bias"))
            self._unread -= {tensor.name for tensor in found if tensor}

    def drop_if_copy(self, name: str, original: str) -> bool:
        """Whether `name` repeats `original` byte for byte, and so need not be taken."""
        a, b = self.stored(name), self.stored(original)
        same = (a.kind, a.shape) == (b.kind, b.shape) and all(
            np.array_equal(a.read(*piece), b.read(*piece)) for piece in b.pieces()
        )
        if same:
            self._unread.discard(a.name)
        return same

    def refuse_unread(self) -> None:
        self._unread |= {part.name for name, part in self._parts.items() if name not in self.taken}
        if self._unread:
            more = f" and {len(self._unread) - 1} more" if len(self._unread) > 1 else ""
            raise UnsupportedModel(
                f"{self.source} has tensor {min(self._unread)!r}{more}, "
                "for which its family and settings have no place"
            )
        self.rotations.refuse_unused(self._skipped)

    def _scale(self, stem: str, count: int) -> Floats | None:
        return self.array(f"{stem}.scale", count) if f"{stem}.scale" in self else None

    def _is_transposed(self, tensor: Tensor) -> bool:
        return not self._from_gguf and bool(re.search(self._names.transposed, tensor.name))

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor as its file has it, which now counts as read."""
        tensor = self.stored(name)
        where = f"{self.source}: tensor {tensor.name!r}"
        if tensor.kind not in quants.DECODABLE:
            raise UnsupportedModel(f"{where} has type {tensor.kind}, which is not supported")
        needed = (*shape[:-2], *shape[:-3:-1]) if self._is_transposed(tensor) else shape
        # PyTorch gives a convolution an axis of one, and llama.cpp drops that of a single row.
        found, wanted = ([n for n in s[:-1] if n != 1] + [s[-1]] for s in (tensor.shape, needed))
        if found != wanted:
            raise BadModel(
                f"{where} has shape {list(tensor.shape)}, but the settings need {list(needed)}"
            )
        self._unread.discard(tensor.name)
        return replace(tensor, shape=needed)

    def _find(self, name: str) -> Tensor | None:
        if name in self._parts:
            return self._parts[name]
        if self._from_gguf:
            return self._tensors.get(name)
        found = (self._tensors.get(self._names.plain(n)) for n in self._stored_names(name))
        return next(filter(None, found), None)

    def _stored_names(self, name: str) -> list[str]:
        stems = {} if self._from_gguf else self._names.stems
        for stem, ending in ((name, ""), name.rsplit(".", 1)):
            if template := stems.get(_LAYER.sub("{}", stem)):
                choices = (choice.format(*_LAYER.findall(stem)) for choice in template.split("|"))
                return [f"{choice}.{ending}".rstrip(".") for choice in choices]
        return [name]


def _usual_name(name: str) -> str:
    """llama.cpp's name for a tensor of a GGUF."""
    part = name.split(".", 2)[-1]  # after the layer's number
    return name.removesuffix(part) + _OLLAMA_NAMES.get(part, part)


def picked(linear: Linear, order: np.ndarray) -> Linear:
    """The linear layer with just these outputs, in this order."""
    bias = None if linear.bias is None else linear.bias[order]
    if origin := linear.origin:
        origin = origin._replace(rows=order if origin.rows is None else origin.rows[order])
    return replace(linear, weight=linear.weight.picked(order), bias=bias, origin=origin)
