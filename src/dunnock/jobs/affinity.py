"""Which requests should go to the same replica."""

import hashlib
import json
from contextlib import suppress

from dunnock.server.body import parse_json
from dunnock.server.recent import Recent

_CHARACTERS = 256  # about 64 tokens: a shorter prefix is not worth finding in a cache


def prefix_key(body: bytes, earlier: Recent) -> str | None:
    """A key shared by requests that start alike, and by every turn of a conversation.

    `earlier` has the keys of recent responses by id, since only their own replica holds them.
    """
    try:
        fields = parse_json(body)
        if not isinstance(fields, dict):
            return None
        with suppress(KeyError):
            return str(earlier.find(str(fields["previous_response_id"]))[0])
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
