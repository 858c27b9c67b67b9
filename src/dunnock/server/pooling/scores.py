"""`/score` and `/rerank`"""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, SkipValidation

from dunnock.errors import InvalidRequest
from dunnock.pooling import heads, work
from dunnock.pooling.pooler import Options
from dunnock.server.body import optional, put
from dunnock.server.encoding import Json, JsonReply
from dunnock.server.models import ServedModel
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.pooling.vectors import (
    MAX_TEXTS,
    Input,
    PoolingFields,
    computed,
    listed,
    listing,
    warn_if_only_a_language_model,
)
from dunnock.server.route import Exchange, Route
from dunnock.stopping import heed_stop
from dunnock.text.tokenizer.tokenizer import Tokenizer


class ComparingFields(PoolingFields):
    similarity: Literal["cosine", "maxsim"] | None = optional(
        "For an embedding model. `maxsim` compares the vectors of tokens."
    )
    dimensions: int | None = optional("Compare only the vectors' first values.")

    def comparing(self, model: ServedModel) -> Options:
        warn_if_only_a_language_model(model)
        return self.options(model, work.compared_task(model.llm.pooler, self.similarity))


class ScoreRequest(ComparingFields):
    text_1: Input = Field(description="One query, or one for each of `text_2`.")
    text_2: Input = Field(description=f"One text, or up to {MAX_TEXTS}.")

    aliases: ClassVar = {
        **dict.fromkeys(("queries", "data_1"), "text_1"),
        **dict.fromkeys(("documents", "items", "data_2"), "text_2"),
    }


class RerankRequest(ComparingFields):
    query: str = Field(min_length=1)
    documents: SkipValidation[list[str | dict[str, str]]] = Field(
        description=f"Up to {MAX_TEXTS} strings, or objects with a `text`."
    )
    top_n: int | None = optional("Give only the best. 0 gives all.", ge=0)
    return_documents: bool | None = optional("True by default.")
    texts: SkipValidation[list[str] | None] = optional(
        "In place of `documents`. The reply is then a bare list, as text-embeddings-inference's."
    )
    raw_scores: bool | None = optional("If false, scores are from 0 to 1.")
    max_tokens_per_doc: int | None = optional("Cut each document to this many tokens.", ge=0)

    aliases: ClassVar = {"top_k": "top_n", "return_text": "return_documents"}
    neutral: ClassVar = PoolingFields.neutral | {"rank_fields": (["text"],)}

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        put(data, "documents", data.get("texts"), "texts")
        return super().translated(data)


async def score(body: ScoreRequest, exchange: Exchange) -> Json:
    """Give a `score` for each pair: a cross-encoder's own, or the cosine of two embeddings."""
    model = await exchange.model(body.model, "score", pooling=True)
    queries = listed(body.text_1, "text_1")
    texts = listed(body.text_2, "text_2")
    options = body.comparing(model)
    planned = work.score(model.llm.pooler, queries, texts, body.similarity, **options)
    return await listing(
        body, exchange, model, planned, lambda value: {"object": "score", "score": float(value)}
    )


async def rerank(body: RerankRequest, exchange: Exchange) -> JsonReply:
    """Give the documents as `results`, best first, each with its `index` and `relevance_score`."""
    return await _rerank(body, exchange, is_usually_raw=body.texts is None)


async def rerank_as_cohere(body: RerankRequest, exchange: Exchange) -> JsonReply:
    """The same, with scores from 0 to 1, as Cohere's route promises."""
    return await _rerank(body, exchange, is_usually_raw=False)


async def _rerank(body: RerankRequest, exchange: Exchange, *, is_usually_raw: bool) -> JsonReply:
    model = await exchange.model(body.model, "score", pooling=True)
    documents: Any = body.documents
    if isinstance(documents, list):
        listed(documents, "documents")  # first, as it bounds their number
        documents = [each.get("text") if isinstance(each, dict) else each for each in documents]
    if not isinstance(documents, list) or not all(isinstance(text, str) for text in documents):
        why = "documents must be a list of strings, or of objects with a string as `text`"
        raise InvalidRequest(why, param="documents")
    texts, options, pooler = documents, body.comparing(model), model.llm.pooler
    if body.max_tokens_per_doc:
        texts = await exchange.compute(
            _cut, documents, body.max_tokens_per_doc, model.llm.tokenizer
        )
        if options["truncate_prompt_tokens"] is None and body.truncate is not False:
            options[
                "truncate_prompt_tokens"
            ] = -1  # Cohere's usual 4,096 is over many models' limit
    task, is_raw = work.compared_task(pooler, body.similarity), body.raw_scores
    if is_raw and task == "score" and options["use_activation"] is None:
        options["use_activation"] = False
    planned = work.rerank(pooler, body.query, texts, body.top_n or None, body.similarity, **options)
    ranking, usage = await computed(body, exchange, model, planned)
    scores = [each.score for each in ranking]
    if is_raw is None:
        is_raw = is_usually_raw or options["use_activation"] is False
    if not is_raw:
        scores = _from_0_to_1(scores, task, pooler.task(task, **options).last_layers)
    pairs = [(each.index, score) for each, score in zip(ranking, scores, strict=True)]
    if body.texts is not None:
        shown = ({"text": documents[index]} if body.return_documents else {} for index, _ in pairs)
        return ({"index": i, "score": s} | more for (i, s), more in zip(pairs, shown, strict=True))
    results: list[Json] = [{"index": index, "relevance_score": score} for index, score in pairs]
    if body.return_documents is not False:
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    return {"id": f"rerank-{exchange.id}", "model": model.name, "results": results, "usage": usage}


def _cut(texts: list[str], most: int, tokenizer: Tokenizer) -> list[str]:
    def cut(text: str) -> str:
        heed_stop()
        tokens = tokenizer.encode(text, add_special=False)
        return text if len(tokens) <= most else tokenizer.decode(tokens[:most], special=True)

    return list(map(cut, texts))


def _from_0_to_1(scores: list[float], task: str, last_layers: Sequence[heads.Layer]) -> list[float]:
    """The order stays. A negative cosine becomes 0, and unbounded scores go through a sigmoid."""
    if task == "embed" and "normalize" in last_layers:
        return [min(max(score, 0.0), 1.0) for score in scores]
    if "sigmoid" in last_layers:
        return scores
    return list(map(float, heads.apply(["sigmoid"], np.array(scores))))


ROUTES = (
    Route(OPENAI, "POST", "/v1/score", ScoreRequest, score),
    Route(OPENAI, "POST", "/v1/rerank", RerankRequest, rerank),
    Route(OPENAI, "POST", "/v2/rerank", RerankRequest, rerank_as_cohere),
)
