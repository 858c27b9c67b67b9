"""Every route that takes or gives JSON. Each group of them is one file."""

from dunnock.server import engine, status
from dunnock.server.openai import chat, completions, responses, tokens
from dunnock.server.pooling import scores, vectors

ROUTES = (
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *vectors.ROUTES,
    *scores.ROUTES,
    *tokens.ROUTES,
    *status.ROUTES,
    *engine.ROUTES,
)
