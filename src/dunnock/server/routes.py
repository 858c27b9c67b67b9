"""Every route that takes or gives JSON."""

from dataclasses import replace
from types import ModuleType

from dunnock.server import status
from dunnock.server.anthropic import messages
from dunnock.server.ollama import embedding, generating, listing, pulling
from dunnock.server.openai import chat, completions, responses, tokens
from dunnock.server.pooling import scores, vectors

_FILES: tuple[ModuleType, ...] = (chat, completions, responses, vectors, scores, tokens, status)
_FILES += (messages, generating, embedding, listing, pulling)
_OWN = [route for file in _FILES for route in file.ROUTES]
# A base URL is often typed without its /v1.
_SHORT = [replace(each, path=each.path[3:]) for each in _OWN if each.path.startswith("/v1/")]
ROUTES = (*_OWN, *_SHORT)
