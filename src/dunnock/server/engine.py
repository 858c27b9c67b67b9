"""`/engine`"""

import time

from dunnock.server.body import Fields
from dunnock.server.models import ServedModel
from dunnock.server.route import Exchange, Json, Route


async def show_engines(request: Fields, exchange: Exchange) -> Json:
    """Give each model's last minute, with no text, as the web page draws it. Provisional."""
    now = time.perf_counter()
    return {"models": [_described(model, now) for model in exchange.models]}


def _described(model: ServedModel, now: float) -> Json:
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


ROUTES = (Route("GET", "/engine", Fields, show_engines),)
