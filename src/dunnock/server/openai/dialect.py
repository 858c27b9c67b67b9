"""OpenAI's errors, the envelope of its replies, and its server-sent events."""

import time

from dunnock.server.encoding import Json, to_json
from dunnock.server.errors import ApiError
from dunnock.server.route import ApiDialect

DONE = "data: [DONE]\n\n"

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEXT = {"type": "string"}
_FIELDS = {"message": _TEXT, "type": _TEXT, "param": {"type": ["string", "null"]}, "code": _TEXT}
_ERROR = {"type": "object", "required": [*_FIELDS], "properties": _FIELDS}


def envelope(reply_id: str, kind: str, model: str) -> Json:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


def _error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


OPENAI = ApiDialect(
    error_body=_error_body,
    error_schema={"type": "object", "required": ["error"], "properties": {"error": _ERROR}},
    stream_type="text/event-stream",
    stream_error=lambda error: event(_error_body(error)) + DONE,
)
