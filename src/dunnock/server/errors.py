"""The one place where an error gets its status and code. A dialect gives it its shape."""

import logging
import traceback
from dataclasses import dataclass, field

from dunnock import errors

_log = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"

# The first that matches wins.
_KINDS: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.ContextLengthExceeded, 400, "context_length_exceeded"),
    (errors.InvalidRequest, 400, "invalid_request"),
    (errors.StringToTokenError, 400, "invalid_request"),
    (errors.TokenToStringError, 400, "invalid_request"),
    (errors.ModelLoaderError, 400, "unsupported_by_model"),  # as for a broken chat template
    (errors.QueueFull, 429, "queue_full"),
    (errors.SchedulerError, 503, "engine_stopped"),
    (errors.DunnockError, 500, "inference_failed"),
)


@dataclass(eq=False)
class ApiError(errors.DunnockError):
    """An error in the form that is reported to a client."""

    status: int
    code: str
    message: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.message


def api_error(error: Exception, request_id: str) -> ApiError:
    """What to tell the client about `error`. An unexpected error is also logged."""
    if isinstance(error, ApiError):
        return error
    for kind, status, code in _KINDS:
        if isinstance(error, kind):
            return ApiError(status, code, str(error), getattr(error, "param", None))
    # Its message stays out of the log, because it may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s failed with %s\n%s", request_id, type(error).__name__, frames.rstrip())
    return ApiError(500, "internal_error", f"the server failed; its log has more at {request_id}")
