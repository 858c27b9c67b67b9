"""From an adapter's files to an `Update` for each linear layer of one network that it changes."""

import hashlib
import logging
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.adapters import AdapterFiles
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.adapters.layouts import Layout
from dunnock.models.adapters.reading import HOW_TO_MERGE, Module, finite_floats, read_modules
from dunnock.models.blocks import Embedding
from dunnock.models.loading.weights import TOWER_MODULES
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Update

Updates = dict[Linear, Update]

_TOWER = re.compile(rf"(^|\.)({TOWER_MODULES}|audio_tower|embed_audio)\.")
_LAYER = re.compile(r"^blk\.[0-9]+\.")
_SAMPLED_ROWS = 16


class _Base(NamedTuple):
    name: str  # for messages
    network: Network
    layout: Layout


def fit_adapter(adapter: AdapterFiles, network: Network, base_name: str = "the base") -> Updates:
    """In the order of the network's layers. Refuses an adapter that was made for another base."""
    base, updates = _Base(base_name, network, Layout(network)), Updates()
    try:
        for module in sorted(read_modules(adapter), key=_in_reading_order):
            for linear, update in _fit_module(adapter, module, base):
                if updates.setdefault(linear, update) is not update:
                    raise BadModel(f"{adapter.name} adapts {module.name!r} under two names")
    finally:
        adapter.close()
    family = adapter.settings.get("general.architecture") if adapter.is_gguf else network.family
    if str(family) != network.family:
        raise BadModel(
            f"{adapter.name} is for another base: its general.architecture is {family!r:.80}, "
            f"and that of {base_name} is {network.family!r}"
        )
    if not updates:
        raise BadModel(f"{adapter.name} changes nothing that {base_name} computes")
    _warn_of_missing_layers(adapter, base, updates)
    return {linear: updates[linear] for linear in network.parts(Linear) if linear in updates}


def updates_digest(updates: Updates) -> bytes:
    """It depends on what the adapter computes, and not on its name or its place."""
    digest = hashlib.sha256()
    for linear, update in updates.items():
        assert linear.origin is not None
        arrays = update.a, update.b, update.gain, update.bias
        shapes = [None if array is None else array.shape for array in arrays]
        digest.update(repr((linear.origin.stem, shapes)).encode())
        for array in arrays:
            digest.update(b"" if array is None else array.data)
    return digest.digest()


def _in_reading_order(module: Module) -> list[str]:
    """A message then names the first layer that differs, and not layer 10 before layer 2."""
    return [word.zfill(8) if word.isdigit() else word for word in module.name.split(".")]


def _fit_module(
    adapter: AdapterFiles, module: Module, base: _Base
) -> Iterator[tuple[Linear, Update]]:
    layout, stems = base.layout, base.layout.stems(module.name, adapter.is_gguf)
    places = [place for stem in stems for place in layout.places(stem)]
    if weight := module.tensors.pop("weight", None):
        _check_copy(adapter, weight, stems, base)
    if not module.tensors:
        return
    if not places:
        _check_unused(adapter, module, stems, base)
        return
    place = _fitting_place(adapter, module, places, base)
    values = {part: finite_floats(adapter, tensor) for part, tensor in module.tensors.items()}
    a = values.pop("a", np.zeros((1, layout.shape(place[0])[1]), np.float32))
    ends = pairwise([0, *accumulate(layout.shape(stem)[0] for stem in place)])
    for stem, (start, stop) in zip(place, ends, strict=True):
        own_a = a.reshape(-1, a.shape[-1])[:, layout.column_order(stem, adapter.is_gguf)]
        order = np.arange(start, stop)[layout.row_order(stem, adapter.is_gguf)]
        for linear, origin in layout.linears[stem]:
            rows = order if origin.rows is None else order[origin.rows]
            own = {
                part: (x.reshape(-1, len(own_a)) if part == "b" else x.ravel())[rows]
                for part, x in values.items()
            }
            yield linear, _update(adapter, linear, own_a, own, module.scale)


def _fitting_place(
    adapter: AdapterFiles, module: Module, places: list[list[str]], base: _Base
) -> list[str]:
    complaints = []
    for place in places:
        shapes = list(map(base.layout.shape, place))
        outputs, inputs = sum(rows for rows, _ in shapes), shapes[0][1]
        for part, tensor in sorted(module.tensors.items()):
            found = {"a": tensor.columns, "b": tensor.rows}.get(part, tensor.rows * tensor.columns)
            if found != (inputs if part == "a" else outputs):
                complaints.append(
                    f"its tensor {tensor.name!r} has shape {list(tensor.shape)}, and in "
                    f"{base.name} that layer has {inputs} inputs and {outputs} outputs"
                )
                break
        else:
            return place
    raise _other_base(adapter, complaints[0])


def _other_base(adapter: AdapterFiles, why: str) -> BadModel:
    own = f". It names its base as {adapter.base!r:.200}" if adapter.base else ""
    return BadModel(f"{adapter.name} is for another base: {why}{own}")


def _update(
    adapter: AdapterFiles, linear: Linear, a: Floats, own: dict[str, Floats], scale: float
) -> Update:
    zeros = np.zeros(linear.weight.rows, np.float32)
    old_bias = zeros if linear.bias is None else linear.bias
    with np.errstate(all="ignore"):
        b, gain, bias = own.get("b", zeros[:, None]) * np.float32(scale), None, None
        if "bias" in own or "added_bias" in own:
            bias = own.get("bias", old_bias) - old_bias + own.get("added_bias", zeros) * scale
        if "magnitude" in own:  # DoRA scales each row of the summed matrix, and not the bias
            factors = own["magnitude"] / _row_norms(adapter, linear, a, b)
            b, gain = b * factors[:, None], factors - 1
            if linear.bias is not None:
                bias = (zeros if bias is None else bias) - gain * old_bias
    if not all(x is None or np.isfinite(x).all() for x in (b, gain, bias)):
        raise BadModel(f"{adapter.name} makes weights of {linear.weight.name!r} infinite")
    return Update(np.ascontiguousarray(a), np.ascontiguousarray(b), gain, bias)


def _row_norms(adapter: AdapterFiles, linear: Linear, a: Floats, b: Floats) -> Floats:
    if linear.rotation:
        raise UnsupportedModel(f"{adapter.name} has use_dora, which a rotated base cannot run")
    weight, norms = linear.weight.unconverted(), np.empty(len(b), np.float32)
    for start, stop in weight.pieces():
        rows = quants.decode(weight.read(start, stop), weight.kind)
        rows = rows if linear.scale is None else rows * linear.scale
        # BLAS would leave threads spinning, and its sums depend on how many there are.
        rows = rows + np.einsum("ir,rj->ij", b[start:stop], a)
        norms[start:stop] = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return norms


def _check_copy(adapter: AdapterFiles, copy: Tensor, stems: list[str], base: _Base) -> None:
    """With an adapter on the output layer, PEFT saves that layer and the embeddings, unchanged."""
    tables = {"token_embd": base.network.parts(Embedding)[0].tokens}
    tables |= {"output": base.network.head.weight} if base.network.head else {}
    if (own := next((tables[stem] for stem in stems if stem in tables), None)) is not None:
        if own.shape != copy.shape:
            sizes = f"has shape {list(copy.shape)}, and that of {base.name} has {list(own.shape)}"
            raise _other_base(adapter, f"its tensor {copy.name!r} {sizes}")
        rows = np.linspace(0, own.rows - 1, _SAMPLED_ROWS, dtype=int)
        x, y = (tensor.picked(rows).floats() for tensor in (own, copy))
        # Rounding to `bits` moves a matrix by about `2 ** (1 - bits)` of its length.
        bits = min(8, *(quants.bits_per_value(tensor.kind) for tensor in (own, copy)))
        if np.linalg.norm(x - y) <= 2 ** (2.5 - bits) * np.linalg.norm(x):
            return
    raise UnsupportedModel(
        f"{adapter.name} replaces the whole tensor {copy.name!r} of {base.name}, as "
        f"modules_to_save does, which is not supported. {HOW_TO_MERGE}"
    )


def _check_unused(adapter: AdapterFiles, module: Module, stems: list[str], base: _Base) -> None:
    """Refuse a module that is none of the network's linear layers, unless it changes no answer."""
    network, name = base.network, module.first.name
    has_query = any(re.sub("attn_[kv]$", "attn_q", stem) in base.layout.linears for stem in stems)
    is_head = any(stem.startswith("cls") for stem in stems)
    if is_head and network.classifier is None and "cls.output" not in stems:
        return  # it is BERT's pooler, which embeddings do not pass through
    # Training on text leaves B at zero in a tower, and where a layer shares another's cache.
    is_zero = module.tensors.keys() == {"a", "b"} and not module.tensors["b"].floats().any()
    if is_zero and (has_query or _TOWER.search(module.name)):
        return
    if _TOWER.search(module.name):
        what = "adapts a vision or audio tower"
    elif is_head and network.classifier:
        what = "adapts the classifier"
    elif "a" not in module.tensors:
        what = "replaces a bias outside the linear layers, as bias='all' does"
    else:
        raise _other_base(adapter, f"{base.name} has no linear layer for its tensor {name!r}")
    raise UnsupportedModel(
        f"{adapter.name}: tensor {name!r} {what}, which is not supported. {HOW_TO_MERGE}"
    )


def _warn_of_missing_layers(adapter: AdapterFiles, base: _Base, updates: Updates) -> None:
    """A shallower base can have the same shapes. PEFT runs such an adapter too, with a warning."""
    targets = adapter.settings.get("target_modules")
    if not isinstance(targets, list) or re.search(r"[0-9]\.", str(targets)):
        return
    if any(adapter.settings.get(k) is not None for k in ("layers_to_transform", "exclude_modules")):
        return
    stems = {linear.origin.stem for linear in updates if linear.origin}
    layers = {found[0] for stem in stems if (found := _LAYER.match(stem))}
    kinds = {_LAYER.sub("", stem) for stem in stems}
    for stem in base.layout.linears:
        if (
            (found := _LAYER.match(stem))
            and found[0] not in layers
            and stem[found.end() :] in kinds
        ):
            why = "%s targets every layer, but has nothing for %s of %s. Is it for another base?"
            logging.getLogger("dunnock").warning(why, adapter.name, stem, base.name)
            return
