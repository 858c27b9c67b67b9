"""Every error that dunnock raises on purpose."""

__all__ = [
    "BadModel",
    "BatchError",
    "ContextBuilderError",
    "ContextLengthExceeded",
    "DecodeError",
    "DunnockError",
    "EmptyBuffer",
    "FfiError",
    "GgufLoaderError",
    "InferenceError",
    "InsufficientSpace",
    "InvalidLstrip",
    "InvalidPath",
    "InvalidRequest",
    "ModelLoaderError",
    "NTokensZero",
    "NoKvCacheSlot",
    "NseqTooLarge",
    "NtokTooLarge",
    "QueueFull",
    "RequestNotFound",
    "SamplingError",
    "SchedulerError",
    "StringToTokenError",
    "TokenToStringError",
    "UnknownTokenType",
    "UnsupportedModel",
]


class DunnockError(Exception):
    """The base of all of dunnock's errors."""


class InferenceError(DunnockError):
    """A general failure in inference."""


class BatchError(InferenceError):
    """A batch cannot be made or filled as asked."""


class InsufficientSpace(BatchError):
    """The batch already holds `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.capacity = capacity

    def __str__(self) -> str:
        return f"the batch is full: it has room for {self.capacity} tokens"


class EmptyBuffer(BatchError):
    """A batch was asked for with room for nothing."""


class _TooLarge(BatchError):
    _unit: str

    def __init__(self, count: int, limit: int | None = None) -> None:
        super().__init__(count, limit)
        self.count = count
        self._limit = limit

    def __str__(self) -> str:
        limit = "" if self._limit is None else f" ({self._limit})"
        return f"{self.count} {self._unit} are more than the context takes in a batch{limit}"


class NtokTooLarge(_TooLarge):
    """`count` tokens are more than the context takes in one batch."""

    _unit = "tokens"


class NseqTooLarge(_TooLarge):
    """`count` sequences are more than the context takes."""

    _unit = "sequences"


class DecodeError(InferenceError):
    """A batch was not decoded. `code` is llama.cpp's number for the cause, where it has one."""

    code: int | None = None

    @staticmethod
    def from_code(code: int) -> "DecodeError":
        """The error for a return code of a native decode call."""
        if code == NoKvCacheSlot.code:
            return NoKvCacheSlot("the KV cache is full")
        if code == NTokensZero.code:
            return NTokensZero("the batch is empty")
        error = DecodeError(f"decoding failed with code {code}")
        error.code = code
        return error


class NoKvCacheSlot(DecodeError):
    """The KV cache is full."""

    code = 1


class NTokensZero(DecodeError):
    """The batch is empty."""

    code = -1


class SamplingError(InferenceError):
    """The logits were not requested, or are not finite."""


class TokenToStringError(InferenceError):
    """A token cannot be turned into bytes."""


class UnknownTokenType(TokenToStringError):
    """The id is outside the vocabulary."""


class InvalidLstrip(TokenToStringError):
    """`lstrip` is negative."""


class StringToTokenError(InferenceError):
    """The text is not valid Unicode."""


class FfiError(InferenceError):
    """A native library returned null, or cannot take a string or number."""


class ModelLoaderError(DunnockError):
    """A model cannot be loaded."""


GgufLoaderError = ModelLoaderError


class InvalidPath(ModelLoaderError):
    """There is no such file, folder or repository."""


class BadModel(ModelLoaderError):
    """A file is damaged or inconsistent."""


class UnsupportedModel(ModelLoaderError):
    """A sound file holds something that dunnock does not run."""


class ContextBuilderError(DunnockError):
    """No context can be built from these settings."""


class InvalidRequest(DunnockError, ValueError):
    """A parameter is bad. `param` names it, where one alone is at fault."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthExceeded(InvalidRequest):
    """The input is over the limit."""


class SchedulerError(DunnockError):
    """The scheduler cannot do what was asked."""


class QueueFull(SchedulerError):
    """No more requests may wait."""


class RequestNotFound(SchedulerError):
    """The scheduler holds no request with this id."""
