"""Anthropic's errors and its server-sent events."""

from dunnock.server.encoding import Json, to_json
from dunnock.server.errors import ApiError
from dunnock.server.route import ApiDialect

LOST_THREAD = "thread_not_found"  # on this code, Anthropic's clients send the whole conversation
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_FIELDS = {"type": {"type": "string"}, "message": {"type": "string"}}
_ERROR = {"type": "object", "required": [*_FIELDS], "properties": _FIELDS}


def event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {to_json(data)}\n\n"


def _error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code == LOST_THREAD else {}
    return {"type": "error", "error": {"type": kind, "message": error.message, **details}}


ANTHROPIC = ApiDialect(
    error_body=_error_body,
    error_schema={"type": "object", "required": ["type", "error"], "properties": {"error": _ERROR}},
    stream_type="text/event-stream",
    stream_error=lambda error: event(_error_body(error)),
)
