"""Which requests should go to the same replica."""

import hashlib
import json

from dunnock.server.body import parse_json

_CHARACTERS = 256  # about 64 tokens: a shorter prefix is not worth finding in a cache


def prefix_key(body: bytes) -> str | None:
    """A key shared by requests that start alike, and by every turn of a conversation."""
    try:
        fields = parse_json(body)
        if not isinstance(fields, dict):
            return None
        starts = (fields.get(name) for name in ("messages", "prompt", "instructions", "input"))
        start = next(filter(None, starts), None)
        if isinstance(start, list) and not isinstance(start[0], int):
            start = start[0]
        if isinstance(start, dict):
            start = start.get("content")
        start = start[:_CHARACTERS] if isinstance(start, list | str) else start
        text = json.dumps(start, ensure_ascii=False)[:_CHARACTERS]
    except (ValueError, RecursionError):
        return None  # the replica will report the error
    return hashlib.sha256(text.encode(errors="replace")).hexdigest() if start else None
