"""`/v1/embeddings`, `/pooling` and `/classify`"""

import base64
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field, SkipValidation

from dunnock.errors import InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.llm.pooled import pool
from dunnock.pooling import work
from dunnock.pooling.config import agreed
from dunnock.pooling.pooler import Options
from dunnock.pooling.work import PoolingWork, Text
from dunnock.server.body import Body, optional
from dunnock.server.encoding import Json, LongText
from dunnock.server.models import ServedModel
from dunnock.server.openai.dialect import OPENAI, envelope
from dunnock.server.route import Exchange, Route

T = TypeVar("T")
Input = SkipValidation[str | list[str] | list[int] | list[list[int]]]

MAX_TEXTS = 2048
MAX_REPLY_VALUES = 1 << 23


class PoolingFields(Body):
    truncate_prompt_tokens: int | None = optional(
        "Cut longer inputs to this many tokens; -1 is the model's limit."
    )
    prompt_name: str | None = optional(
        "One of the model's prompts, to put before each text or the query."
    )
    prompt: str | None = optional("Or a prompt of your own.")
    use_activation: bool | None = optional("Normalize vectors, or turn logits into probabilities.")
    normalize: bool | None = optional("An older name for `use_activation`.")
    softmax: bool | None = optional("An older name for `use_activation`.")
    activation: bool | None = optional("An older name for `use_activation`.")
    priority: int | None = optional("From -2 to 1. Lower goes first.")

    inert = frozenset({"user"})
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"add_special_tokens": (True,)}

    def options(self, model: ServedModel, task: str) -> Options:
        names = ("use_activation", "normalize", "softmax", "activation")
        activates = agreed({name: getattr(self, name) for name in names})
        cut = self.truncate_prompt_tokens
        if cut is None and model.truncates:
            cut = model.llm.pooler.longest(task)
        return Options(
            truncate_prompt_tokens=cut,
            prompt_name=self.prompt_name,
            prompt=self.prompt,
            use_activation=None if activates is None else bool(activates),
            dimensions=getattr(self, "dimensions", None),
        )


class ClassifyRequest(PoolingFields):
    input: Input = Field(
        description=f"A text or a list of token ids, or up to {MAX_TEXTS} of them."
    )


class EmbeddingRequest(ClassifyRequest):
    dimensions: int | None = optional("Keep a vector's first values.")
    encoding_format: Literal["float", "base64"] | None = optional(
        "`base64` is little-endian float32, row after row."
    )

    def encoded(self, values: Floats) -> object:
        if self.encoding_format == "base64":
            return LongText(base64.b64encode(values.astype("<f4").tobytes()).decode())
        return values


class PoolingRequest(EmbeddingRequest):
    task: Literal["embed", "token_embed", "classify", "token_classify"] | None = optional(
        "By default, the model's first of these."
    )


async def embeddings(body: EmbeddingRequest, exchange: Exchange) -> Json:
    """Give an `embedding` for each input."""
    model = exchange.models.choose(body.model, "embed")
    texts = listed(body.input, "input")
    planned = work.encode(model.llm.pooler, texts, "embed", **body.options(model, "embed"))

    def entry(vector: Floats) -> Json:
        return {"object": "embedding", "embedding": body.encoded(vector)}

    return await listing(body, exchange, model, planned, entry)


async def pooling(body: PoolingRequest, exchange: Exchange) -> Json:
    """Give each input's `data` for any pooling task, such as a vector or a score for each token."""
    model = exchange.models.choose(body.model, body.task, pooling=True)
    task, pooler = body.task or work.usual_task(model.llm.pooler), model.llm.pooler
    planned = work.encode(pooler, listed(body.input, "input"), task, **body.options(model, task))

    def entry(values: Floats) -> Json:
        return {"object": "pooling", "data": body.encoded(values), "shape": values.shape}

    return await listing(body, exchange, model, planned, entry)


async def classify(body: ClassifyRequest, exchange: Exchange) -> Json:
    """Give each input's likeliest `label`, and the `probs` of all `num_classes`."""
    model = exchange.models.choose(body.model, "classify")
    texts = listed(body.input, "input")
    planned = work.classify(model.llm.pooler, texts, **body.options(model, "classify"))

    def entry(found: work.Classification) -> Json:
        return {"label": found.label, "probs": found.probs, "num_classes": len(found.probs)}

    return await listing(body, exchange, model, planned, entry)


def listed(value: object, param: str, *, may_be_blank: bool = False) -> list[Text]:
    if not isinstance(value, str | list):
        raise InvalidRequest(f"{param} must be a text or a list of them", param=param)
    texts = work.listed(value)
    if not 0 < len(texts) <= MAX_TEXTS:
        why = f"{param} must have 1 to {MAX_TEXTS} texts, not {len(texts)}"
        raise InvalidRequest(why, param=param)
    for index, text in enumerate(texts):
        if text in ("", []) and not may_be_blank:
            raise InvalidRequest(f"{param} has an empty text, at {index}", param=param)
    return texts


async def listing(
    body: PoolingFields,
    exchange: Exchange,
    model: ServedModel,
    planned: PoolingWork[Any],
    entry: Callable[[Any], Json],
) -> Json:
    """A reply whose `data` has an entry for each result."""
    results, usage = await computed(body, exchange, model, planned)
    entries = ({"index": index, **entry(result)} for index, result in enumerate(results))
    return envelope(f"pool-{exchange.id}", "list", model.name) | {"usage": usage, "data": entries}


async def computed(
    body: PoolingFields, exchange: Exchange, model: ServedModel, planned: PoolingWork[T]
) -> tuple[T, Json]:
    """The result, and the `usage`."""
    engine, priority = model.llm.engine, body.priority or 0
    try:
        result, tokens = await pool(engine, planned, priority, exchange.compute, MAX_REPLY_VALUES)
    except InvalidRequest as error:
        if error.param is None and isinstance(body, ClassifyRequest):
            error.param = "input"
        raise
    return result, {"prompt_tokens": tokens, "total_tokens": tokens}


ROUTES = (
    Route(OPENAI, "POST", "/v1/embeddings", EmbeddingRequest, embeddings),
    Route(OPENAI, "POST", "/pooling", PoolingRequest, pooling),
    Route(OPENAI, "POST", "/classify", ClassifyRequest, classify),
)
