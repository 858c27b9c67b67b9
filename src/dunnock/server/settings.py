"""The server's address, guards and limits."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from dunnock.checks import whole
from dunnock.errors import InvalidRequest

_TEXT_BODY_BYTES = 4 << 20  # tokenizing takes a hundred times a text's size in memory
_IMAGE_BODY_BYTES = 64 << 20

# Pages and desktop apps on the user's own machine, which Ollama's routes take as Ollama does.
LOCAL_ORIGINS = re.compile(
    r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?|(app|file|tauri|vscode-(webview|file))://.*"
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()  # names for the Host header, beside those of loopback
    cors_origins: Sequence[str] = ()
    max_body_bytes: int | None = None  # if given, it takes the place of both usual limits
    max_open_requests: int = 4096  # POST requests, from their first byte to the reply's last
    head_seconds: float = 30  # for all of a request's headers to come
    stall_seconds: float = 30  # the longest pause in sending a body or reading a reply
    drain_seconds: int = 30
    strict: bool = False  # refuse a request in place of warning of it
    stream_tool_calls: bool = False  # in chat, as they are written and not whole
    allow_pull: bool = False  # clients may download models, and delete them

    def __post_init__(self) -> None:
        whole("port", self.port, 0, 65535, InvalidRequest)
        if self.max_body_bytes is not None:
            whole("max_body_bytes", self.max_body_bytes, 1, None, InvalidRequest)
        whole("drain_seconds", self.drain_seconds, 0, 86400, InvalidRequest)
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InvalidRequest("the API key must be printable ASCII, not empty, with no spaces")
        object.__setattr__(self, "cors_origins", tuple(map(_origin, self.cors_origins)))
        for name in self.allowed_hosts:
            if not host_name(name) or "/" in name or "*" in name:
                raise InvalidRequest(f"an allowed host looks like llm.example.com, not {name!r}")

    def body_limit(self, *, with_images: bool) -> int:
        return self.max_body_bytes or (_IMAGE_BODY_BYTES if with_images else _TEXT_BODY_BYTES)


def host_name(authority: str) -> str:
    """The name in a Host header, in lower case and with no port. Empty if there is none."""
    try:
        return "" if "@" in authority else urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _origin(given: str) -> str:
    """The origin in the form that a browser sends."""
    origin = given.lower().removesuffix("/")
    scheme, _, authority = origin.partition("://")
    if origin != "*" and not (scheme and host_name(authority) and not {*"/*"} & {*authority}):
        raise InvalidRequest(f"a CORS origin looks like https://example.com, not {given!r}")
    return origin
