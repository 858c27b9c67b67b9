"""Gemma 3: SigLIP on the picture as one square, whose patches are averaged in groups."""

import math

from dunnock.formats.pictures import Size
from dunnock.formats.tensor import Tensor
from dunnock.models.loading.values import Values
from dunnock.models.ops import Linear
from dunnock.models.vision import folders
from dunnock.models.vision.reader import Keys, Tensors, TowerKind, TowerReader
from dunnock.models.vision.tower import Projector, Tower, averaged
from dunnock.text.chat.image_prompt import Markup, View

_NORM, _PROJECTION = "mm.soft_emb_norm", "mm.input_projection.weight"


def _build(reader: TowerReader) -> Tower:
    merge = reader.bounded("projector.scale_factor", 256, 4)
    square = reader.side("image_size", merge)
    side, view = square // reader.patch, View.whole(Size(square, square))
    grid = reader.position_grid(side)
    weight = Tensor.of(_PROJECTION, reader.array(_PROJECTION, reader.width, reader.output_width).T)
    return reader.tower(
        [(reader.siglip(), Projector(reader.norm(_NORM), Linear(weight)))],
        "bilinear",
        markup=Markup("<start_of_image>", "<image_soft_token>", "<start_of_image>"),
        tiling=lambda size, most: ["\n\n", view, "<end_of_image>\n\n"],
        most_tokens=(side // merge) ** 2,
        low_tokens=(side // merge) ** 2,
        merge=merge,
        positions=lambda rows, columns: grid,
        merged=averaged,
        is_block=True,
    )


def _translate(config: Values, vision: Values, processor: Values) -> Keys:
    keys = folders.sizes(vision, (768, 3072, 12, 12, 16, 224)) | folders.pixels(processor)
    processor.refuse_unread(["do_pan_and_scan"], do_pan_and_scan=False)
    patches = keys["image_size"] // (keys["patch_size"] or 1)
    return keys | scale_factor(patches, config.count("mm_tokens_per_image", 256))


def scale_factor(patches_across: int, tokens: int) -> Keys:
    return {"projector.scale_factor": patches_across // math.isqrt(tokens)}


def _rearrange(tensors: Tensors, keys: Keys) -> None:
    if (name := f"{_NORM}.weight") in tensors:
        tensors[name] = Tensor.of(name, tensors[name].floats() + 1)


_NAMES = {"mm_soft_emb_norm": _NORM, "mm_input_projection_weight": _PROJECTION}
GEMMA3 = TowerKind(
    "gemma3",
    ("gemma3",),
    ("gemma3",),
    _build,
    _translate,
    folders.SIGLIP_NAMES | _NAMES,
    _rearrange,
)
