"""Qwen3-VL and Qwen3.5: the whole picture at about its own size, with RoPE on two axes."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dunnock.formats.pictures import Size
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.loading.values import Values
from dunnock.models.vision import folders
from dunnock.models.vision.reader import Keys, Tensors, TowerKind, TowerReader, resized_grid
from dunnock.models.vision.tower import MAX_PATCHES, Encoder, Patches, Projector, Tower
from dunnock.text.chat.image_prompt import Markup, View

_LEAST_PIXELS, _MOST_PIXELS = 256**2, 4096**2  # of the published models, whose mmproj omits them
_TAPS = "is_deepstack_layers"
_PATCHES = "v.patch_embd.weight"
_PAD = "<|image_pad|>"


def fitted(size: Size, step: int, least: int, most: int, *, shortest: int = 0) -> Size:
    """The nearest size in whole steps that has from `least` to `most` pixels."""
    sides = [max(round(side / step) * step, shortest) for side in size]
    if math.prod(sides) > most:
        shrink = math.sqrt(math.prod(size) / most)
        sides = [max(math.floor(side / shrink / step), 1) * step for side in size]
    elif math.prod(sides) < least:
        grow = math.sqrt(least / math.prod(size))
        sides = [math.ceil(side * grow / step) * step for side in size]
    longest = max(most // step**2, 1) * step  # a thin strip cannot keep its proportions
    return Size(*(min(side, longest) for side in sides))


def _tiling(step: int, least: int, own: int, size: Size, most: int) -> list[str | View]:
    pixels = min(own, most * step**2)
    found = fitted(size, step, min(least, pixels), pixels)
    if math.prod(found) > most * step**2:  # rounding up has passed the cap
        found = fitted(found, step, 0, most * step**2)
    return [View.whole(found)]


def _positions(grid: Floats, rows: int, columns: int) -> Floats:
    """Bilinear, with the corners aligned."""

    def weights(count: int) -> np.ndarray:
        places = np.linspace(0, len(grid) - 1, count)[:, None]
        return np.asarray(np.maximum(1 - np.abs(places - np.arange(len(grid))), 0))

    return resized_grid(grid, weights(rows), weights(columns))


def _patches(reader: TowerReader) -> Patches:
    """The kernel spans two frames of a video, and a picture is the same in both."""
    linear = reader.patches().linear
    both = linear.weight.floats() + reader.array(f"{_PATCHES}.1", *linear.weight.shape)
    return Patches(replace(linear, weight=Tensor.of(_PATCHES, both)))


def _build(reader: TowerReader) -> Tower:
    settings, merge = reader.settings, reader.bounded("spatial_merge_size", 16, 2)
    heads, merged = reader.heads(), reader.width * merge**2
    layers = reader.layers(replace(heads, rope=reader.axial_rope(heads.size, 1e4, (1, 2))))
    taps = [i for i, is_tap in enumerate(settings.flags(_TAPS, [False] * len(layers))) if is_tap]
    stages = []
    for number, (first, stop) in enumerate(pairwise([0, *(tap + 1 for tap in taps), len(layers)])):
        encoder = Encoder(reader.width if number else _patches(reader), tuple(layers[first:stop]))
        if number < len(taps):
            name = f"v.deepstack.{stop - 1}."
            norm, names = reader.norm(f"{name}norm", merged, 1e-6), (f"{name}fc1", f"{name}fc2")
        else:
            encoder = replace(encoder, norm=reader.norm("v.post_ln"))
            norm, names = None, ("mm.0", "mm.2")
        mlp = reader.mlp(*names, merged, reader.output_width, "gelu")
        stages.append((encoder, Projector(norm, mlp)))
    step, least = reader.patch * merge, settings.count("image_min_pixels", _LEAST_PIXELS)
    most = min(settings.count("image_max_pixels", _MOST_PIXELS), MAX_PATCHES * reader.patch**2)
    return reader.tower(
        stages,
        "bicubic",
        markup=Markup(_PAD, _PAD, f"<|vision_start|>{_PAD}<|vision_end|>"),
        tiling=partial(_tiling, step, least, most),
        most_tokens=MAX_PATCHES // merge**2,
        low_tokens=256,
        merge=merge,
        positions=partial(_positions, reader.position_grid()),
    )


def _translate(config: Values, vision: Values, processor: Values) -> Keys:
    names = {"block_count": "depth", "attention.head_count": "num_heads"}
    keys = folders.sizes(vision, (1152, 4304, 27, 16, 16, 0), names) | folders.pixels(processor)
    keys["image_size"] = math.isqrt(vision.count("num_position_embeddings", 2304))
    keys["image_size"] *= keys["patch_size"]
    size = folders.table(processor, "size")
    for key, side, usual in (("min", "shortest", _LEAST_PIXELS), ("max", "longest", _MOST_PIXELS)):
        usual = min(size.number(f"{side}_edge", usual), 1 << 24)  # type: ignore[assignment]
        keys[f"image_{key}_pixels"] = int(min(processor.number(f"{key}_pixels", usual), 1 << 24))
    if str(config.get("model_type")).startswith("qwen3_vl"):
        keys |= tap_flags(vision, [8, 16, 24], keys["block_count"])
    else:
        keys[_TAPS] = [False] * min(keys["block_count"], 1024)
    merge = vision.count("spatial_merge_size", 2)
    return keys | folders.theta(vision, 1e4) | {"spatial_merge_size": merge}


def tap_flags(vision: Values, usual: list[int], depth: int) -> Keys:
    if not isinstance(taps := vision.get("deepstack_visual_indexes", usual), list):
        raise vision.bad("deepstack_visual_indexes", "a list of layers")
    return {_TAPS: [index in taps for index in range(min(depth, 1024))]}


def _rearrange(tensors: Tensors, keys: Keys) -> None:
    """GGUF has a kernel for each frame, and numbers a tap by its layer."""
    if _PATCHES in tensors and tensors[_PATCHES].shape[2:-2] == (2,):
        kernels = tensors[_PATCHES].floats()
        for frame, name in enumerate((_PATCHES, f"{_PATCHES}.1")):
            tensors[name] = Tensor.of(name, kernels[:, :, frame])
    for number, layer in enumerate(np.flatnonzero(keys[_TAPS])):
        for name in [name for name in tensors if name.startswith(f"tap.{number}.")]:
            part = name.split(".", 2)[2].removeprefix("linear_")
            tensors[f"v.deepstack.{layer}.{part}"] = tensors.pop(name)


_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "deepstack_merger_list": "tap",
    **folders.in_blocks(
        "blocks",
        attn_qkv="attn.qkv",
        attn_out="attn.proj",
        ln1="norm1",
        ln2="norm2",
        ffn_up="mlp.linear_fc1",
        ffn_down="mlp.linear_fc2",
    ),
}
QWEN3_VL = TowerKind(
    "qwen3vl_merger",
    ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
    ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"),
    _build,
    _translate,
    _NAMES,
    _rearrange,
)
