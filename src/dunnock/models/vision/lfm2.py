"""LFM2-VL: SigLIP2 at the picture's own size, or for a large one on tiles and a thumbnail."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from dunnock.formats.pictures import Size
from dunnock.formats.tensor import Floats
from dunnock.models.loading.values import Values
from dunnock.models.vision import folders
from dunnock.models.vision.qwen3vl import fitted
from dunnock.models.vision.reader import Keys, Tensors, TowerKind, TowerReader, resized_grid
from dunnock.models.vision.tower import MAX_PATCHES, Projector, Tower
from dunnock.text.chat.image_prompt import Markup, View

_START, _END = "<|image_start|>", "<|image_end|>"
_MOST_TILES = 100


@dataclass(frozen=True)
class _Tiling:
    patch: int
    step: int  # pixels on a side of a token
    tile: int
    tiles: range
    least_tokens: int  # these two are for the whole picture, or for its thumbnail
    most_tokens: int
    tolerance: float  # a picture may be shrunk by this much before it is tiled
    has_thumbnail: bool

    def __call__(self, size: Size, most: int) -> list[str | View]:
        step, tile = self.step, self.tile
        pixels = min(self.most_tokens, most) * step**2
        whole = fitted(size, step, min(self.least_tokens * step**2, pixels), pixels, shortest=step)
        if math.prod(whole) > most * step**2:
            whole = fitted(whole, step, 0, most * step**2)
        area = math.prod(max(round(side / step) * step, self.patch) for side in size)
        room = (most * step**2 - math.prod(whole) * self.has_thumbnail) // tile**2
        columns, rows = self._grid(size, range(self.tiles.start, min(self.tiles.stop, room + 1)))
        if area <= self.most_tokens * step**2 * self.tolerance or columns * rows == 1:
            return [_START, View.whole(whole), _END]
        pieces: list[str | View] = [_START]
        for row, column in np.ndindex(rows, columns):
            sizes = (Size(columns * tile, rows * tile),)
            pieces.append(f"<|img_row_{row + 1}_col_{column + 1}|>")
            pieces.append(View(sizes, Size(tile, tile), column * tile, row * tile))
        if self.has_thumbnail:
            pieces += ["<|img_thumbnail|>", View.whole(whole)]
        return [*pieces, _END]

    def _grid(self, size: Size, counts: range) -> Size:
        """The nearest proportions. Of two equals, the larger if the picture fills half of it."""
        best, least = Size(1, 1), math.inf
        for count in counts:
            for columns in (n for n in range(1, count + 1) if count % n == 0):
                gap = abs(size.width / size.height - columns / (count // columns))
                if gap < least or (gap == least and math.prod(size) > self.tile**2 * count / 2):
                    best, least = Size(columns, count // columns), gap
        return best


def _positions(grid: Floats, rows: int, columns: int) -> Floats:
    """Bilinear, with antialiasing."""

    def weights(count: int) -> np.ndarray:
        scale = len(grid) / count
        places = (np.arange(count)[:, None] + 0.5) * scale - 0.5
        shares = np.maximum(1 - np.abs(places - np.arange(len(grid))) / max(scale, 1), 0)
        return np.asarray(shares / shares.sum(axis=1, keepdims=True))

    return resized_grid(grid, weights(rows), weights(columns))


def _build(reader: TowerReader) -> Tower:
    settings, merge = reader.settings, reader.bounded("projector.scale_factor", 16, 2)
    merged, step = reader.width * merge**2, reader.patch * merge
    has_norm = "mm.input_norm.weight" in reader.tensors
    norm = reader.norm("mm.input_norm", merged, 1e-5) if has_norm else None
    activation = reader.activation("projector.activation", "gelu")
    mlp = reader.mlp("mm.1", "mm.2", merged, reader.output_width, activation)
    most_tiles = reader.bounded("preproc_max_tiles", _MOST_TILES, 10)
    tiling = _Tiling(
        reader.patch,
        step,
        reader.side("preproc_tile_size", merge, 512),
        range(settings.count("preproc_min_tiles", 2), most_tiles + 1),
        settings.count("image_min_tokens", 64),
        reader.bounded("image_max_tokens", MAX_PATCHES // merge**2 // 4, 256),
        settings.number("preproc_max_pixels_tolerance", 2.0),
        settings.flag("preproc_thumbnail", True),
    )
    encoder = reader.siglip()
    reader.skip("v.blk.")  # the first models did not run their last layer
    return reader.tower(
        [(encoder, Projector(norm, mlp))],
        "bilinear",
        markup=Markup("<image>", "<image>", "<image>"),
        tiling=tiling,
        most_tokens=MAX_PATCHES // merge**2,
        low_tokens=tiling.most_tokens,
        merge=merge,
        positions=partial(_positions, reader.position_grid()),
    )


def _translate(config: Values, vision: Values, processor: Values) -> Keys:
    keys = folders.sizes(vision, (768, 3072, 12, 12, 16, 256)) | folders.pixels(processor)
    splits = processor.flag("do_image_splitting", True)
    return keys | {
        "projector.scale_factor": config.count("downsample_factor", 2),
        "projector.activation": config.get("projector_hidden_act", "gelu"),
        "preproc_min_tiles": processor.count("min_tiles", 2) if splits else 1,
        "preproc_max_tiles": processor.count("max_tiles", 10) if splits else 1,
        "preproc_tile_size": processor.count("tile_size", 512),
        "preproc_max_pixels_tolerance": processor.number("max_pixels_tolerance", 2.0),
        "preproc_thumbnail": processor.flag("use_thumbnail", True),
        "image_min_tokens": processor.count("min_image_tokens", 64),
        "image_max_tokens": processor.count("max_image_tokens", 256),
    }


def _rearrange(tensors: Tensors, keys: Keys) -> None:
    folders.channels_first(tensors, "v.patch_embd.weight", keys["patch_size"])


_NAMES = folders.SIGLIP_NAMES | {"layer_norm": "mm.input_norm", "linear_([12])": r"mm.\1"}
LFM2 = TowerKind("lfm2", ("lfm2_vl",), ("lfm2", "lfm2moe"), _build, _translate, _NAMES, _rearrange)
