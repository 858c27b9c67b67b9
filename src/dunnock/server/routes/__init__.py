"""Every route that takes or gives JSON. Each group of them is one file."""

from dunnock.server.routes import (
    chat,
    completions,
    engine,
    pooling,
    responses,
    scores,
    status,
    tokens,
)

ROUTES = (
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *pooling.ROUTES,
    *scores.ROUTES,
    *tokens.ROUTES,
    *status.ROUTES,
    *engine.ROUTES,
)
