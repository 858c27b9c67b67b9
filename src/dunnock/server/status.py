"""`/v1/models`, `/health` and `/engine`"""

import math
import time
from pathlib import Path

from dunnock.errors import SchedulerError
from dunnock.library.entries import ModelEntry
from dunnock.pooling.recipe import GENERATE
from dunnock.server.body import Body, Fields
from dunnock.server.encoding import Json
from dunnock.server.models import Models, Residence, ServedModel
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.route import Exchange, Route


async def list_models(body: Fields, exchange: Exchange) -> Json:
    """List the models, each with its `tasks` and `max_model_len`, and an adapter's `parent`."""
    models = exchange.models
    return {
        "object": "list",
        "data": [await _model(each, models) for each in await models.offered()],
    }


async def show_model(body: Body, exchange: Exchange) -> Json:
    """Describe one model."""
    return await _model(await exchange.models.find(body.model), exchange.models)


async def health(body: Fields, exchange: Exchange) -> Json:
    """Answer 200 while every model's engine runs, and 503 once one has died. Needs no key."""
    if not exchange.models.is_healthy:
        raise SchedulerError("an engine has stopped; the server's log says why")
    return {"status": "ok"}


async def show_engines(body: Fields, exchange: Exchange) -> Json:
    """Give each loaded model's last minute, with no text, as the web page draws it. Provisional."""
    now, models = time.perf_counter(), exchange.models
    return {"models": [_engine(each, now) | _residence(models.residence(each)) for each in models]}


async def _model(entry: ModelEntry, models: Models) -> Json:
    if model := models.loaded(entry):
        created, length, tasks = model.created, model.llm.max_model_len, list(model.tasks)
    else:
        about = await models.describe(entry)
        created, length, tasks = int(about.modified), about.max_model_len, about.tasks
    return {
        "id": entry.name,
        "object": "model",
        "created": created,
        "owned_by": "dunnock",
        "max_model_len": length or None,
        "tasks": tasks or [GENERATE],
        "parent": await _parent(entry, models),
    }


async def _parent(entry: ModelEntry, models: Models) -> str | None:
    """An adapter that was loaded as a whole model names its base, without that one's path."""
    if entry.parent:
        return entry.parent.name
    if (model := models.loaded(entry)) and not getattr(model.llm.model, "adapter", None):
        return None
    base = (await models.describe(entry)).base
    return Path(base).name if base and Path(base).is_absolute() else base or None


def _engine(model: ServedModel, now: float) -> Json:
    stats = model.llm.stats()
    return {
        "id": model.name,
        "waiting": stats.queue_depth,
        "prefilling": stats.active_count - stats.decoding_count,
        "decoding": stats.decoding_count,
        "kv_used_tokens": stats.kv_used_tokens,
        "kv_cached_tokens": stats.kv_cached_tokens,
        "kv_capacity_tokens": stats.kv_capacity_tokens if model.llm.model.is_causal else 0,
        "seconds": model.activity.seconds(now),
        "requests": model.activity.requests(model.llm.engine.batcher.unfinished(), now),
    }


def _residence(residence: Residence) -> Json:
    seconds = None if math.isinf(residence.seconds) else max(0.0, residence.seconds)
    return {"memory_bytes": residence.size, "unload_seconds": seconds}


ROUTES = (
    Route(OPENAI, "GET", "/v1/models", Fields, list_models),
    Route(OPENAI, "GET", "/v1/models/{model:path}", Body, show_model),
    Route(OPENAI, "GET", "/health", Fields, health),
    Route(OPENAI, "GET", "/engine", Fields, show_engines),
)
