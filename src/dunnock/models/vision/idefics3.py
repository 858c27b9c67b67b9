"""SmolVLM and granite-docling: SigLIP on square tiles, and on the whole picture as one more."""

from functools import partial

from dunnock.checks import ceil_div
from dunnock.formats.pictures import Size
from dunnock.models.loading.values import Values
from dunnock.models.vision import folders
from dunnock.models.vision.reader import Keys, TowerKind, TowerReader
from dunnock.models.vision.tower import Projector, Tower
from dunnock.text.chat.image_prompt import Markup, View

_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


def _sizes(size: Size, edge: int, tile: int) -> tuple[Size, Size]:
    """The picture with `edge` as its longer side, and then stretched to whole tiles."""
    width, height = size
    short = int(edge / (width / height)) if width >= height else int(edge * (width / height))
    short = max(short + short % 2, 1)
    width, height = first = Size(edge, short) if width >= height else Size(short, edge)
    long = ceil_div(max(first), tile) * tile
    short = int(long / (width / height)) if width >= height else int(long * (width / height))
    short = max(ceil_div(short, tile), 1) * tile
    return first, Size(long, short) if width >= height else Size(short, long)


def _tiling(
    longest: int, tile: int, tile_tokens: int, most_tiles: int, size: Size, most: int
) -> list[str | View]:
    square = Size(tile, tile)
    for edge in (longest, *range((longest - 1) // tile * tile, 0, -tile)):
        sizes = _sizes(size, edge, tile)
        columns, rows = (side // tile for side in sizes[-1])
        if most_tiles == 1 or rows * columns == 1:
            return [f"{_AROUND}<global-img>", View.whole(sizes[0], square), _AROUND]
        if (rows * columns + 1) * tile_tokens <= most:
            break
    pieces: list[str | View] = []
    for row in range(rows):
        for column in range(columns):
            pieces.append(f"{_AROUND}<row_{row + 1}_col_{column + 1}>")
            pieces.append(View(sizes, square, column * tile, row * tile))
        pieces.append("\n")
    return [*pieces, f"\n{_AROUND}<global-img>", View.whole(*sizes, square), _AROUND]


def _build(reader: TowerReader) -> Tower:
    merge = reader.bounded("projector.scale_factor", 16, 2)
    tile = reader.side("image_size", merge)
    side = tile // reader.patch
    grid = reader.position_grid(side)
    longest = min(reader.settings.count("preproc_image_size", 4 * tile), _LONGEST_EDGE)
    tiles = reader.settings.count("preproc_max_tiles", ceil_div(longest, tile) ** 2)
    tokens = (side // merge) ** 2
    linear = reader.linear("mm.model.fc", reader.output_width, reader.width * merge**2)
    return reader.tower(
        [(reader.siglip(), Projector(None, linear))],
        "lanczos",
        markup=Markup("<image>", "<image>", "<image>"),
        tiling=partial(_tiling, longest, tile, tokens, tiles),
        most_tokens=(tiles + 1) * tokens,
        low_tokens=tokens,
        merge=merge,
        positions=lambda rows, columns: grid,
    )


def _translate(config: Values, vision: Values, processor: Values) -> Keys:
    keys = folders.sizes(vision, (1152, 3072, 12, 16, 32, 224)) | folders.pixels(processor)
    tile = keys["image_size"]
    if folders.table(processor, "max_image_size").count("longest_edge", tile) != tile:
        raise processor.unsupported("max_image_size", f" beside an image_size of {tile}")
    usual = folders.table(vision, "size").count("longest_edge", 4 * tile)
    keys["preproc_image_size"] = folders.table(processor, "size").count("longest_edge", usual)
    if not processor.flag("do_image_splitting", True):
        keys["preproc_max_tiles"] = 1
    return keys | {"projector.scale_factor": config.count("scale_factor", 2)}


_NAMES = folders.SIGLIP_NAMES | {"modality_projection.proj": "mm.model.fc"}
IDEFICS3 = TowerKind("idefics3", ("idefics3", "smolvlm"), ("llama",), _build, _translate, _NAMES)
