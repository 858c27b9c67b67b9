"""The images in a conversation, in each form that a client may give one."""

import base64
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.formats.pictures import MAX_IMAGES

IMAGE_PARTS = ("image", "image_url", "input_image")
MAX_FILE_BYTES = 256 << 20
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "data", "source")
_DETAILS = ("auto", "low", "high", "original", "medium")
_LONGEST_PATH = 4096
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")  # of JPEG, PNG, GIF and WebP

Part = Mapping[str, Any]


class GivenImage(NamedTuple):
    where: str  # for messages
    source: Any  # a file's bytes, or a PIL image
    is_low: bool  # in detail


def take_images(messages: Any, sign: str) -> tuple[Any, list[GivenImage]]:
    """The conversation, with each image as a part whose text is `sign`; and the images in order.

    No file or address is opened, since the conversation may be anyone's.
    """
    images: list[GivenImage] = []

    def take(part: Part, where: str) -> Part:
        if len(images) == MAX_IMAGES:
            raise _invalid(where, f"is one image over the limit of {MAX_IMAGES}; send fewer")
        source, detail = _source(part)
        if str(detail).lower() not in _DETAILS:
            raise _invalid(where, f"has the detail {shown(detail)}; give low, high or auto")
        images.append(GivenImage(where, _inline(source, where), str(detail).lower() == "low"))
        others = {key: value for key, value in part.items() if key not in _SOURCE_KEYS}
        return others | {"type": "image", "text": sign}

    return _map_images(messages, take), images


def with_files_read(messages: Any) -> Any:
    """The conversation with each image's path replaced by its bytes. Only for a trusted caller."""

    def read(part: Part, where: str) -> Part:
        source, detail = _source(part)
        if isinstance(source, str):
            is_data = source.lower().startswith(("data:", "http:", "https:"))
            if is_data or len(source) > _LONGEST_PATH or source.startswith(_BASE64_STARTS):
                return part
        elif not isinstance(source, os.PathLike):
            return part
        return {**part, "image": read_image_file(source), "detail": detail}

    return _map_images(messages, read)


def image_bytes(data: object) -> int:
    """About how much of a JSON document is inline images. Some writers escape each slash."""
    size, waiting = 0, [data]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict):
            listed = [_source(value)[0]] if _is_image(value) else value.get("images")
            for source in listed if isinstance(listed, list) else ():
                size += len(source) + source.count("/") if isinstance(source, str) else 0
            waiting += value.values()
    return size


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    if (name := os.fspath(path)).startswith("file:"):
        from urllib.request import url2pathname  # it is slow to import

        name = url2pathname(name.removeprefix("file:").removeprefix("//"))
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (it never raises)
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _invalid(f"the image {name:.200}", f"cannot be read: {cause}") from None
    if len(data) > MAX_FILE_BYTES:
        raise _invalid(f"the image {name:.200}", f"is over the limit of {MAX_FILE_BYTES} bytes")
    return data


def _map_images(messages: Any, change: Callable[[Part, str], Part]) -> Any:
    """Whatever is no conversation passes as it is, to be refused later."""
    if not isinstance(messages, list | tuple):
        return messages
    changed = list(messages)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            continue
        content, listed = message.get("content"), message.get("images") or []  # as in Ollama
        parts = content if isinstance(content, list | tuple) else [content] if content else []
        if listed or any(map(_is_image, parts)):
            where = f"messages[{index}]"
            if not isinstance(listed, list | tuple):
                raise _invalid(f"{where}.images", "must be a list")
            new = [
                change({"type": "image", "image": each}, f"{where}.images[{at}]")
                for at, each in enumerate(listed)
            ]
            for at, part in enumerate(parts):
                new.append(change(part, f"{where}.content[{at}]") if _is_image(part) else part)
            changed[index] = message = {**message, "content": new}
        if "images" in message:
            changed[index] = {key: value for key, value in message.items() if key != "images"}
    return changed


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _source(part: Part) -> tuple[Any, object]:
    """What holds the image, and its detail."""
    levels: list[Any] = [part]
    while isinstance(level := levels[-1], Mapping) and len(levels) < 3:
        levels.append(next((level[k] for k in _SOURCE_KEYS if level.get(k) is not None), None))
    details = (level.get("detail") for level in levels if isinstance(level, Mapping))
    return levels[-1], next(filter(None, details), "auto")


def _inline(source: Any, where: str) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return source
    if isinstance(source, str):
        if is_url := source[:5].lower() == "data:":
            source = unquote(source.partition(",")[2])
        # A path can be valid base64 too, but few images are as short as one.
        if is_url or len(source) > _LONGEST_PATH or not any(mark in source for mark in ".:\\"):
            try:
                return base64.b64decode(source.translate(_URL_SAFE).rstrip("=") + "==")
            except ValueError:
                raise _invalid(where, "is not valid base64") from None
    way_out = "send the file's own bytes, as in data:image/png;base64,iVBOR..."
    if isinstance(source, str):
        raise _invalid(where, f"is an address or a path, which is not opened; {way_out}")
    raise _invalid(where, f"has {shown(source)} in place of an image; {way_out}")


def _invalid(where: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {fault}", param="messages")
