"""`/api/embed` and `/api/embeddings`"""

from pydantic import SkipValidation

from dunnock.formats.tensor import Floats
from dunnock.llm.pooled import pool
from dunnock.pooling import work
from dunnock.server.body import optional
from dunnock.server.encoding import Json
from dunnock.server.models import ServedModel
from dunnock.server.ollama.dialect import OLLAMA, ModelUse, Stopwatch
from dunnock.server.pooling.vectors import MAX_REPLY_VALUES, listed, warn_if_only_a_language_model
from dunnock.server.route import Exchange, Route


class OllamaVectors(ModelUse):
    truncate: bool | None = optional("Cut a text that is too long. True by default.")
    dimensions: int | None = optional("Keep a vector's first values.")


class OllamaEmbedRequest(OllamaVectors):
    input: SkipValidation[str | list[str] | None] = optional("With none, the model is only loaded.")


class OllamaEmbeddingRequest(OllamaVectors):
    prompt: str | None = optional("With none, the model is only loaded.")


async def embed(body: OllamaEmbedRequest, exchange: Exchange) -> Json:
    """Give the `embeddings` of texts, each of length 1, as Ollama's route does."""
    watch = Stopwatch()
    model = await body.served(exchange, "embed")
    watch.lap("load_duration")
    vectors, tokens = await _vectors(body, body.input, model, exchange, normalizes=True)
    totals = {"prompt_eval_count": tokens, **watch.durations()}
    return {"model": body.name_for(model.entry), "embeddings": iter(vectors), **totals}


async def embeddings(body: OllamaEmbeddingRequest, exchange: Exchange) -> Json:
    """Give one `embedding`, as Ollama's older route does."""
    model = await body.served(exchange, "embed")
    vectors, _ = await _vectors(body, body.prompt, model, exchange, normalizes=None)
    return {"embedding": vectors[0] if vectors else []}


async def _vectors(
    body: OllamaVectors,
    texts: object,
    model: ServedModel,
    exchange: Exchange,
    normalizes: bool | None,
) -> tuple[list[Floats], int]:
    if texts in (None, []):
        return [], 0
    warn_if_only_a_language_model(model)
    pooler = model.llm.pooler
    planned = work.encode(
        pooler,
        listed(texts, "input"),
        "embed",
        truncate_prompt_tokens=None if body.truncate is False else pooler.longest("embed"),
        dimensions=body.dimensions or None,
        use_activation=normalizes,
    )
    return await pool(
        model.llm.engine, planned, 0, exchange.compute, MAX_REPLY_VALUES, model.adapter
    )


ROUTES = (
    Route(OLLAMA, "POST", "/api/embed", OllamaEmbedRequest, embed),
    Route(OLLAMA, "POST", "/api/embeddings", OllamaEmbeddingRequest, embeddings),
)
