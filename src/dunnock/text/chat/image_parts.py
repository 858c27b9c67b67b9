"""The images in a conversation, in each form that a client may give one."""

import base64
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.formats.pictures import MAX_IMAGES
from dunnock.text.chat.messages import IMAGE_PARTS, is_part

MAX_FILE_BYTES = 256 << 20
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "data", "source", "file_id")
_DETAILS = ("auto", "low", "high", "original", "medium")
_LONGEST_PATH = 4096
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")  # of JPEG, PNG, GIF and WebP
_ADDRESS = re.compile(r"\s*(https?|ftp|file|blob):", re.IGNORECASE)
_DATA_URL = re.compile(r"(\s*data:[^,]{0,200},)+", re.IGNORECASE)

Part = Mapping[str, Any]

# The most characters that a chat may have beside its images. It is set where a body may be large
# for the sake of images, since what only looks like one may turn out to be text.
most_text: ContextVar[int | None] = ContextVar("most_text", default=None)


class GivenImage(NamedTuple):
    sign: str  # stands for it in the conversation
    name: str  # for messages
    source: Any  # a file's bytes, or a PIL image
    is_low: bool  # in detail


def take_images(messages: Any, new_sign: Callable[[], str]) -> tuple[Any, list[GivenImage]]:
    """The conversation, with each image as a part whose text is its sign; and the images in order.

    No file or address is opened, since the conversation may be anyone's.
    """
    images: list[GivenImage] = []

    def take(part: Part) -> Part:
        name, (source, detail) = f"image {len(images) + 1}", _source(part)
        if len(images) == MAX_IMAGES:
            raise _invalid(name, f"is one over the limit of {MAX_IMAGES}; send fewer")
        if (detail := str(detail).lower()) not in _DETAILS:
            raise _invalid(name, f"has the detail {shown(detail)}; give low, high or auto")
        if "file_id" in part and source == part["file_id"]:
            raise _invalid(name, "is a file_id, and dunnock stores no files; send it inline")
        images.append(GivenImage(new_sign(), name, _inline(source, name), detail == "low"))
        others = {key: value for key, value in part.items() if key not in _SOURCE_KEYS}
        return others | {"type": "image", "text": images[-1].sign}

    return _map_images(messages, take), images


def with_files_read(messages: Any) -> Any:
    """The conversation with each image's path replaced by its bytes. Only for a trusted caller."""

    def read(part: Part) -> Part:
        source, detail = _source(part)
        if isinstance(source, str):
            is_data = _DATA_URL.match(source) or source.startswith(_BASE64_STARTS)
            if is_data or len(source) > _LONGEST_PATH:
                return part
        elif not isinstance(source, os.PathLike):
            return part
        return {**part, "type": "image", "image": read_image_file(source), "detail": detail}

    return _map_images(messages, read)


def image_bytes(data: object) -> int:
    """The characters in a JSON document that have the form of inline images."""
    size, waiting = 0, [data]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict) and _is_image(value):
            size += len(source) if isinstance(source := _source(value)[0], str) else 0
        elif isinstance(value, dict):
            waiting += value.values()
            if isinstance(listed := value.get("images", value.get("Images")), list):
                size += sum(len(each) for each in listed if isinstance(each, str))
    return size


def check_text_size(data: object) -> None:
    """Refuse data whose strings are longer than `most_text` in all."""
    if (most := most_text.get()) is None:
        return
    room, waiting = most, [data]
    while waiting:
        if isinstance(value := waiting.pop(), list | dict):
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, str) and (room := room - len(value)) < 0:
            raise _invalid("the conversation", f"has over {most} characters of text; shorten it")


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    where = f"the image {name:.200}"
    if name.startswith("file:"):
        from urllib.request import url2pathname  # it is slow to import

        name = url2pathname(name.removeprefix("file:").removeprefix("//"))
    elif _ADDRESS.match(name):
        raise _invalid(where, "is an address, and dunnock downloads no images; save it as a file")
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (it never raises)
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _invalid(where, f"cannot be read: {cause}") from None
    if len(data) > MAX_FILE_BYTES:
        raise _invalid(where, f"is over the limit of {MAX_FILE_BYTES} bytes")
    return data


def _map_images(messages: Any, change: Callable[[Part], Part]) -> Any:
    """Whatever is no conversation passes as it is, to be refused later."""
    if not isinstance(messages, list | tuple):
        return messages
    changed = list(messages)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            continue
        content, listed = message.get("content"), message.get("images") or []  # as in Ollama
        parts = content if isinstance(content, list | tuple) else [content] if content else []
        is_data = str(message.get("role")).lower() == "tool" and not all(map(is_part, parts))
        if listed or (not is_data and any(map(_is_image, parts))):
            if not isinstance(listed, list | tuple):
                raise _invalid("a message's images", "must be a list")
            new = [change({"type": "image", "image": each}) for each in listed]
            new += [change(part) if _is_image(part) else part for part in parts]
            changed[index] = message = {**message, "content": new}
        if "images" in message:
            changed[index] = {key: value for key, value in message.items() if key != "images"}
    return changed


def _is_image(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    is_bare = len(part) == 1 and ("image" in part or "image_url" in part)  # as Qwen's examples are
    return is_bare or part.get("type") in IMAGE_PARTS


def _source(part: Part) -> tuple[Any, object]:
    """What holds the image, and its detail."""
    levels: list[Any] = [part]
    while isinstance(level := levels[-1], Mapping) and len(levels) < 4:
        levels.append(next((level[k] for k in _SOURCE_KEYS if level.get(k) is not None), None))
    details = (level.get("detail") for level in levels if isinstance(level, Mapping))
    return levels[-1], next(filter(None, details), "auto")


def _inline(source: Any, name: str) -> Any:
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return source
    way_out = "send the file's own bytes, as in data:image/png;base64,iVBOR..."
    if isinstance(source, str):
        start = _DATA_URL.match(source)
        is_short = len(source) < 256 and not source.startswith(_BASE64_STARTS)
        if not start and (
            _ADDRESS.match(source) or (is_short and re.search(r"^[/~]|[.\\]", source))
        ):
            raise _invalid(name, f"is an address or a path, which is not opened; {way_out}")
        text = (
            (unquote(source[start.end() :]) if start else source).translate(_URL_SAFE).rstrip("=")
        )
        try:
            source = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise _invalid(name, f"is not valid base64; {way_out}") from None
    if not isinstance(source, bytes | bytearray | memoryview):
        raise _invalid(name, f"has {shown(source)} in place of an image; {way_out}")
    if not source:
        raise _invalid(name, "is empty")
    return bytes(source)


def _invalid(name: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"{name} {fault}", param="messages")
