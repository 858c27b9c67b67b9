"""The lines of a file of requests, in OpenAI's batch format."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock.checks import shown
from dunnock.jobs.lines import MAX_ROW_CHARACTERS, TOO_LONG, Row, decoded, read_lines
from dunnock.jobs.texts import open_text
from dunnock.text.chat.image_parts import image_bytes

MAX_WITH_IMAGES = 1 << 26  # characters in a line
_KEYS = ("custom_id", "method", "url", "body")
_LEADING_ID = re.compile(r'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.)+")')


@dataclass(frozen=True)
class InputLine:
    """A line's request, or the `fault` that makes it invalid."""

    custom_id: str | None = None
    url: str = ""
    body: str = ""  # JSON
    fault: tuple[str, str] | None = None  # its code and message


def request_lines(path: Path) -> Iterator[Row]:
    """The lines that are not blank, stripped of spaces and byte-order marks."""
    with open_text(path) as file:
        for line in read_lines(file, kept=4096, most=MAX_WITH_IMAGES):
            # Files that were joined end to end have a byte-order mark at each seam.
            text = line.text.strip("\ufeff \t\n")
            if text or line.error:
                yield line._replace(text=text)


def read_entry(line: Row) -> InputLine:
    if line.error:
        return InputLine(_leading_id(line.text), fault=("line_too_long", line.error))
    repeated: list[str] = []

    def noting_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                repeated.append(key)
            found[key] = value
        return found

    too_long = InputLine(_leading_id(line.text[:4096]), fault=("line_too_long", TOO_LONG))
    excess = len(line.text) - MAX_ROW_CHARACTERS
    if excess > 0 and "image" not in line.text:
        return too_long
    not_utf8 = ("invalid_json_line", "the line is not UTF-8 text") if decoded(line).error else None
    try:
        fields = json.loads(line.text, object_pairs_hook=noting_repeats)
        if excess > 0 and excess > image_bytes(fields):
            return too_long
        if not isinstance(fields, dict):
            return InputLine(fault=("invalid_json_line", "the line must be one JSON object"))
        body = json.dumps(fields.get("body"), separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or large"
        return InputLine(fault=not_utf8 or ("invalid_json_line", f"it is not valid JSON: {cause}"))
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        why = f"custom_id must be a string that is not empty, not {shown(custom_id)}"
        return InputLine(fault=("invalid_custom_id", why))
    if fault := not_utf8 or _fault(fields, repeated):
        return InputLine(custom_id, fault=fault)
    return InputLine(custom_id, fields["url"], body)


def _fault(fields: dict[str, Any], repeated: list[str]) -> tuple[str, str] | None:
    method, url = fields.get("method", "POST"), fields.get("url")
    if repeated:
        return "invalid_json_line", f"it has the key {shown(repeated[0])} twice in one object"
    if unknown := [key for key in fields if key not in _KEYS]:
        return "invalid_request", f"the key {shown(unknown[0])} is none of {', '.join(_KEYS)}"
    if not isinstance(method, str) or method.upper() != "POST":
        return "invalid_method", f"method must be POST, not {shown(method)}"
    if not isinstance(url, str) or not url.isascii():
        return "invalid_url", f"url must be a path such as /v1/embeddings, not {shown(url)}"
    if not isinstance(fields.get("body"), dict):
        return "invalid_request", f"body must be a JSON object, not {shown(fields.get('body'))}"
    return None


def _leading_id(start: str) -> str | None:
    if found := _LEADING_ID.match(start):
        with suppress(ValueError):
            return str(json.loads(found[1]))
    return None
