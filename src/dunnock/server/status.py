"""`/v1/models` and `/health`"""

from dunnock.errors import SchedulerError
from dunnock.server.body import Fields, Request
from dunnock.server.models import ServedModel
from dunnock.server.route import Exchange, Json, Route


async def list_models(request: Fields, exchange: Exchange) -> Json:
    """List the models, each with its `tasks` and `max_model_len`."""
    return {"object": "list", "data": [_described(model) for model in exchange.models]}


async def show_model(request: Request, exchange: Exchange) -> Json:
    """Describe one model."""
    return _described(exchange.models.choose(request.model))


async def health(request: Fields, exchange: Exchange) -> Json:
    """Answer 200 while every model's engine runs, and 503 once one has died. Needs no key."""
    if any(model.llm.failure for model in exchange.models):
        raise SchedulerError("an engine has stopped; the server's log says why")
    return {"status": "ok"}


def _described(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "dunnock",
        "max_model_len": model.llm.max_model_len,
        "tasks": list(model.tasks),
    }


ROUTES = (
    Route("GET", "/v1/models", Fields, list_models),
    Route("GET", "/v1/models/{model:path}", Request, show_model),
    Route("GET", "/health", Fields, health),
)
