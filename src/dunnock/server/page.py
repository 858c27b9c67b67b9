"""Serves the web page: the files in `web/`, as they are."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI
from starlette.responses import Response

# Only the page's own files run, and a browser refuses any attempt to set markup from a string.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}
# Not from `mimetypes`, which on Windows repeats whatever the registry says.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def add_page(api: FastAPI) -> None:
    def endpoint(content: bytes, kind: str) -> Callable[[], Awaitable[Response]]:
        async def respond() -> Response:
            return Response(content, headers=_HEADERS, media_type=kind)

        return respond

    for file in (files(__package__) / "web").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/web/{file.name}"
            api.add_api_route(path, endpoint(file.read_bytes(), kind), methods=["GET", "HEAD"])
