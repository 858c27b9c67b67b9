"""Image files, from their bytes to upright RGB pixels. Pillow is imported on first use."""

import hashlib
import io
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from dunnock.errors import InvalidRequest
from dunnock.stopping import heed_stop

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 100  # in one request
MAX_PIXELS = 80_000_000  # in one image
MAX_TOTAL_PIXELS = 1_000_000_000  # in one request
MAX_SIDE = 65_535
MAX_SCANS = 100  # of a progressive JPEG, which usually has ten; each is a pass over all of it
# Pillow knows more, but some of its other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_ORIENTATION = 0x0112  # the EXIF tag
_TRANSPOSITIONS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from its values to Pillow's
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_LARGE_PIXELS = 16_000_000  # larger images are decoded one at a time
_MOST_REMEMBERED = 4096

_large = threading.Lock()
_sound: dict[bytes, "Size"] = {}  # by digest, the upright size of each file that has been decoded


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that is known to decode. It keeps its file's bytes, which are far smaller."""

    source: "bytes | Image" = field(repr=False)
    digest: bytes
    size: Size

    def rgb(self) -> "Image":
        if not isinstance(self.source, bytes):
            return self.source
        with _opened(self.source, "an image") as image, _decoding(image):
            return _upright_rgb(image)


def read_pictures(sources: Sequence[tuple[str, "bytes | Image"]]) -> list[Picture]:
    """Each source comes with its name for messages. All headers are checked before any pixel."""
    pixels = 0
    for where, source in sources:
        with _opened(source, where) as image:
            width, height = image.size
        if not (0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE):
            raise _too_large(where, f"is {width} by {height} pixels")
        is_jpeg = isinstance(source, bytes) and image.format in ("JPEG", "MPO")
        if is_jpeg and next(islice(_SCAN.finditer(cast(bytes, source)), MAX_SCANS, None), None):
            why = f"{where} is a JPEG of over {MAX_SCANS} scans; save it again"
            raise InvalidRequest(why, param="messages")
        pixels += width * height
    if pixels > MAX_TOTAL_PIXELS:
        why = f"the images have {pixels:,} pixels in all, and the limit is {MAX_TOTAL_PIXELS:,}"
        raise InvalidRequest(f"{why}; scale them down", param="messages")
    return [_decoded(where, source) for where, source in sources]


def _decoded(where: str, source: "bytes | Image") -> Picture:
    heed_stop()
    if not isinstance(source, bytes):
        with _opened(source, where):
            copy = _upright_rgb(source)
        digest = hashlib.sha256(f"{copy.size}".encode() + copy.tobytes()).digest()
        return Picture(copy, digest, Size(*copy.size))
    digest = hashlib.sha256(source).digest()
    if (size := _sound.get(digest)) is None:
        with _opened(source, where) as image, _decoding(image):
            whole = image.size
            is_reduced = image.draft(None, (1, 1))  # a JPEG is checked faster at a smaller size
            image.load()
            width, height = whole if is_reduced else image.size
            is_turned = _orientation(image) in (5, 6, 7, 8)
        if len(_sound) >= _MOST_REMEMBERED:
            _sound.clear()
        size = _sound[digest] = Size(height, width) if is_turned else Size(width, height)
    return Picture(source, digest, size)


@contextmanager
def _opened(source: "bytes | Image", where: str) -> Iterator["Image"]:
    """The image with only its header read. A fault in it, found here or in the block, is a 400."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield (
            Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        )
    except Image.DecompressionBombError:
        raise _too_large(where, "is too large") from None
    except UnidentifiedImageError:
        kinds = f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
        why = f"{where} is not a {kinds} file; convert a HEIC, SVG or PDF to JPEG or PNG first"
        raise InvalidRequest(why, param="messages") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's readers fails in its own way
        raise InvalidRequest(f"{where} is damaged: {error!s:.200}", param="messages") from None


@contextmanager
def _decoding(image: "Image") -> Iterator[None]:
    with _large if image.width * image.height > _LARGE_PIXELS else nullcontext():
        yield


def _upright_rgb(image: "Image") -> "Image":
    """A copy of the first frame as a viewer shows it, on white where it is transparent."""
    from PIL import Image

    image.load()
    turn = _TRANSPOSITIONS.get(_orientation(image))
    # Pillow would clip 16-bit greys at 255.
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(Image.Transpose(turn))


def _orientation(image: "Image") -> int:
    with suppress(Exception):  # a viewer shows the picture even if its EXIF is damaged
        return int(image.getexif().get(_ORIENTATION, 1))
    return 1


def _too_large(where: str, fault: str) -> InvalidRequest:
    limits = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
    return InvalidRequest(f"{where} {fault}, and {limits}; scale it down", param="messages")
