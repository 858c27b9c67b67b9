"""The web page's files, and the page that a browser gets in their place when it lacks the key."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable

from starlette.responses import HTMLResponse, Response

# Only the web page's own files run, and a browser refuses any attempt to set markup from a string.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
# These do not come from `mimetypes`, which on Windows repeats whatever the registry says.
_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "mjs": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
}

# The key guards every file, so this page carries its own style.
_PASSWORD_STYLE = (
    ":root{color-scheme:light dark}"
    "body{max-width:32rem;margin:15vh auto;padding:0 1rem;font:1rem/1.5 system-ui,sans-serif}"
)
_PASSWORD_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dunnock needs its API key</title>
<style>{_PASSWORD_STYLE}</style>
<main>
<h1>The password is missing or wrong</h1>
<p>Enter this server's API key as the password. The user name can be anything, or empty.</p>
<p>The key is the one that <code>dunnock serve</code> was given, with <code>--api-key</code> or in
<code>DUNNOCK_API_KEY</code>.</p>
<p><a href="">Try again</a></p>
</main>
</html>
"""


def web_files() -> Iterator[tuple[str, Response]]:
    """Each file's path on the server, and its reply."""
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    for path, file in _files_in(files(__package__) / "web", "/web"):
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            reply = Response(file.read_bytes(), headers=headers, media_type=kind)
            yield "/" if path == "/web/index.html" else path, reply


def password_page(challenge: Mapping[str, str]) -> Response:
    """A browser shows this once its user has given up on the prompt that `challenge` asks for."""
    digest = base64.b64encode(hashlib.sha256(_PASSWORD_STYLE.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; frame-ancestors 'none'"
    return HTMLResponse(_PASSWORD_PAGE, 401, {**challenge, "Content-Security-Policy": policy})


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_in(entry, f"{path}/{entry.name}")
        else:
            yield f"{path}/{entry.name}", entry
