"""`/score` and `/rerank`"""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from dunnock.errors import InvalidRequest
from dunnock.pooling import work
from dunnock.pooling.pooler import Options
from dunnock.server.body import optional
from dunnock.server.encoding import Json
from dunnock.server.models import ServedModel
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.pooling.vectors import (
    MAX_TEXTS,
    Input,
    PoolingFields,
    computed,
    listed,
    listing,
)
from dunnock.server.route import Exchange, Route


class ComparingFields(PoolingFields):
    similarity: Literal["cosine", "maxsim"] | None = optional(
        "For an embedding model. `maxsim` compares the vectors of tokens."
    )
    dimensions: int | None = optional("Compare only the vectors' first values.")

    def comparing(self, model: ServedModel) -> Options:
        return self.options(model, work.compared_task(model.llm.pooler, self.similarity))


class ScoreRequest(ComparingFields):
    text_1: Input = Field(description="One query, or one for each of `text_2`.")
    text_2: Input = Field(description=f"One text, or up to {MAX_TEXTS}.")


class RerankRequest(ComparingFields):
    query: str = Field(min_length=1)
    documents: SkipValidation[list[str | dict[str, str]]] = Field(
        description=f"Up to {MAX_TEXTS} strings, or objects with a `text`."
    )
    top_n: int | None = optional("Give only the best. 0 gives all.", ge=0)
    return_documents: bool | None = optional("True by default.")

    neutral: ClassVar = PoolingFields.neutral | {"rank_fields": (["text"],)}


async def score(body: ScoreRequest, exchange: Exchange) -> Json:
    """Give a `score` for each pair: a cross-encoder's own, or the cosine of two embeddings."""
    model = exchange.models.choose(body.model, "score", pooling=True)
    queries = listed(body.text_1, "text_1")
    texts = listed(body.text_2, "text_2", may_be_blank=True)
    options = body.comparing(model)
    planned = work.score(model.llm.pooler, queries, texts, body.similarity, **options)
    return await listing(
        body, exchange, model, planned, lambda value: {"object": "score", "score": float(value)}
    )


async def rerank(body: RerankRequest, exchange: Exchange) -> Json:
    """Give the documents as `results`, best first, each with its `index` and `relevance_score`."""
    model = exchange.models.choose(body.model, "score", pooling=True)
    documents: Any = body.documents
    if isinstance(documents, list):
        listed(documents, "documents", may_be_blank=True)  # first, as it bounds their number
        documents = [each.get("text") if isinstance(each, dict) else each for each in documents]
    if not isinstance(documents, list) or not all(isinstance(text, str) for text in documents):
        why = "documents must be a list of strings, or of objects with a string as `text`"
        raise InvalidRequest(why, param="documents")
    arguments = (body.query, documents, body.top_n or None, body.similarity)
    planned = work.rerank(model.llm.pooler, *arguments, **body.comparing(model))
    ranking, usage = await computed(body, exchange, model, planned)
    results: list[Json] = [{"index": r.index, "relevance_score": r.score} for r in ranking]
    if body.return_documents is not False:
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    return {"id": f"rerank-{exchange.id}", "model": model.name, "results": results, "usage": usage}


ROUTES = (
    *(Route(OPENAI, "POST", path, ScoreRequest, score) for path in ("/score", "/v1/score")),
    *(Route(OPENAI, "POST", f"{at}/rerank", RerankRequest, rerank) for at in ("", "/v1", "/v2")),
)
