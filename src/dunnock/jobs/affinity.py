"""Which requests should go to the same replica."""

import hashlib
import json

_CHARACTERS = 256  # about 64 tokens; less is not worth finding in a cache


def prefix_key(body: bytes) -> str | None:
    """The same for requests that start alike, and for every turn of a conversation."""
    try:
        fields = json.loads(body)
        if not isinstance(fields, dict):
            return None
        starts = (fields.get(name) for name in ("messages", "prompt", "instructions", "input"))
        start = next(filter(None, starts), None)
        if isinstance(start, list) and not isinstance(start[0], int):
            start = start[0]
        if isinstance(start, dict):
            start = start.get("content")
        text = json.dumps(start, ensure_ascii=False)[:_CHARACTERS]
    except (ValueError, RecursionError):
        return None  # the replica says what is wrong
    return hashlib.sha256(text.encode(errors="replace")).hexdigest() if start else None
