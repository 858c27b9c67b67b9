"""Every route that takes or gives JSON."""

from dataclasses import replace

from dunnock.server import status
from dunnock.server.openai import chat, completions, responses, tokens
from dunnock.server.pooling import scores, vectors

_FILES = (chat, completions, responses, vectors, scores, tokens, status)
_OWN = [route for file in _FILES for route in file.ROUTES]
# A base URL is often typed without its /v1.
_SHORT = [replace(each, path=each.path[3:]) for each in _OWN if each.path.startswith("/v1/")]
ROUTES = (*_OWN, *_SHORT)
