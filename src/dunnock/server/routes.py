"""Every route that takes or gives JSON."""

from starlette.routing import compile_path

from dunnock.server import status
from dunnock.server.openai import chat, completions, responses, tokens
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.pooling import scores, vectors
from dunnock.server.route import ApiDialect

_FILES = (chat, completions, responses, vectors, scores, tokens, status)
ROUTES = tuple(route for file in _FILES for route in file.ROUTES)
_DIALECTS = [(compile_path(route.path)[0], route.dialect) for route in ROUTES]


def dialect_of(path: str) -> ApiDialect:
    """The dialect in which a request is refused, even by a guard. Other paths get OpenAI's."""
    return next((dialect for pattern, dialect in _DIALECTS if pattern.match(path)), OPENAI)
