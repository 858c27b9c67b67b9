"""Every route that takes or gives JSON."""

from dunnock.server import status
from dunnock.server.openai import chat, completions, responses, tokens
from dunnock.server.pooling import scores, vectors

_FILES = (chat, completions, responses, vectors, scores, tokens, status)
ROUTES = tuple(route for file in _FILES for route in file.ROUTES)
