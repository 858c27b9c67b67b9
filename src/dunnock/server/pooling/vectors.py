"""`/v1/embeddings`, `/embed`, `/pooling`, `/classify` and `/entities`"""

import base64
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, cast

from pydantic import Field, SkipValidation

from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.llm.pooled import pool
from dunnock.pooling import work
from dunnock.pooling.config import PoolerConfig, agreed
from dunnock.pooling.pooler import Options
from dunnock.pooling.recipe import GENERATE
from dunnock.pooling.work import PoolingWork, Text
from dunnock.server.body import Body, optional
from dunnock.server.encoding import Json, JsonReply, LongText
from dunnock.server.models import ServedModel
from dunnock.server.openai.dialect import OPENAI, envelope
from dunnock.server.route import Exchange, Route
from dunnock.text.tokenizer.framing import read_frame
from dunnock.warning import warn

T = TypeVar("T")
Input = SkipValidation[str | list[str] | list[int] | list[list[int]]]

MAX_TEXTS = 2048
MAX_REPLY_VALUES = 1 << 23


class TextFields(Body):
    truncate_prompt_tokens: int | None = optional(
        "Cut longer inputs to this many tokens; -1 is the model's limit."
    )
    truncate: bool | None = optional("Cut longer inputs to the model's limit.")
    priority: int | None = optional("From -2 to 1. Lower goes first.")

    inert = frozenset({"user", "keep_alive", "request_id"})
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "add_special_tokens": (True,),
        "truncation_direction": ("right", "Right"),
    }

    def kept_tokens(self, model: ServedModel, task: str) -> int | None:
        cut = self.truncate_prompt_tokens
        if cut is None and (model.truncates if self.truncate is None else self.truncate):
            return model.llm.pooler.longest(task)
        return cut


class PoolingFields(TextFields):
    prompt_name: str | None = optional(
        "One of the model's prompts, to put before each text or the query."
    )
    prompt: str | None = optional("Or a prompt of your own.")
    use_activation: bool | None = optional("Normalize vectors, or turn logits into probabilities.")
    normalize: bool | None = optional("An older name for `use_activation`.")
    softmax: bool | None = optional("An older name for `use_activation`.")
    activation: bool | None = optional("An older name for `use_activation`.")

    def options(self, model: ServedModel, task: str) -> Options:
        names = ("use_activation", "normalize", "softmax", "activation")
        activates = agreed({name: getattr(self, name) for name in names})
        return Options(
            truncate_prompt_tokens=self.kept_tokens(model, task),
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
        "By default, the model's first of these, or with `layer`, `token_embed`."
    )
    layer: int | None = optional(
        "Give this layer's hidden states: 0 is the embeddings, and -1 the last."
    )


class EntitiesRequest(TextFields):
    input: SkipValidation[str | list[str]] = Field(description=f"A text, or up to {MAX_TEXTS}.")

    aliases: ClassVar = {"inputs": "input"}
    neutral: ClassVar = TextFields.neutral | {"aggregation_strategy": ("simple",)}


class EmbedRequest(PoolingFields):
    inputs: Input = Field(description=f"A text or a list of token ids, or up to {MAX_TEXTS}.")
    dimensions: int | None = optional("Keep a vector's first values.")

    aliases: ClassVar = {"input": "inputs"}


async def embeddings(body: EmbeddingRequest, exchange: Exchange) -> Json:
    """Give an `embedding` for each input."""
    model, planned = await _embedding(body, body.input, "input", exchange)

    def entry(vector: Floats) -> Json:
        return {"object": "embedding", "embedding": body.encoded(vector)}

    return await listing(body, exchange, model, planned, entry)


async def embed(body: EmbedRequest, exchange: Exchange) -> JsonReply:
    """Give a list of vectors, as text-embeddings-inference does."""
    model, planned = await _embedding(body, body.inputs, "inputs", exchange)
    vectors, _ = await computed(body, exchange, model, planned)
    return iter(vectors)


async def pooling(body: PoolingRequest, exchange: Exchange) -> Json:
    """Give each input's `data` for any pooling task, such as a vector or a score for each token."""
    needed = body.task if body.layer is None else None  # every model has hidden states
    model = await exchange.model(body.model, needed, pooling=True)
    pooler, texts = model.llm.pooler, listed(body.input, "input")
    task = body.task or work.usual_task(pooler, body.layer)
    planned = work.encode(pooler, texts, task, body.layer, **body.options(model, task))

    def entry(values: Floats) -> Json:
        return {"object": "pooling", "data": body.encoded(values), "shape": values.shape}

    return await listing(body, exchange, model, planned, entry)


async def classify(body: ClassifyRequest, exchange: Exchange) -> Json:
    """Give each input's likeliest `label`, and the `probs` of all `num_classes`."""
    model = await exchange.model(body.model, "classify")
    texts = listed(body.input, "input")
    planned = work.classify(model.llm.pooler, texts, **body.options(model, "classify"))

    def entry(found: work.Classification) -> Json:
        return {"label": found.label, "probs": found.probs, "num_classes": len(found.probs)}

    return await listing(body, exchange, model, planned, entry)


async def entities(body: EntitiesRequest, exchange: Exchange) -> Json:
    """Give each input's `entities`, each with its `label`, `score`, `start`, `end` and `text`."""
    # For a model that is named, `work.entities` has the better refusal.
    model = await exchange.model(body.model, None if body.model else "token_classify")
    texts = cast(list[str], listed(body.input, "input"))
    planned = work.entities(model.llm.pooler, texts, body.kept_tokens(model, "token_classify"))
    return await listing(
        body, exchange, model, planned, lambda found: {"entities": list(map(vars, found))}
    )


async def _embedding(
    body: PoolingFields, given: object, param: str, exchange: Exchange
) -> tuple[ServedModel, PoolingWork[list[Floats]]]:
    model, texts = await exchange.model(body.model, "embed"), listed(given, param)
    warn_if_only_a_language_model(model)
    if lists := [text for text in texts if isinstance(text, list)]:
        before, after = read_frame(model.llm.tokenizer, 1).parts
        if any(
            ids[: len(before)] != before or ids[len(ids) - len(after) :] != after for ids in lists
        ):
            warn(
                "these token ids lack the model's opening and closing tokens, so they may be "
                "another tokenizer's; in LangChain, pass check_embedding_ctx_length=False",
                param,
            )
    return model, work.encode(model.llm.pooler, texts, "embed", **body.options(model, "embed"))


def warn_if_only_a_language_model(model: ServedModel) -> None:
    """A user who has given a pooler config has chosen to pool with this model."""
    if model.tasks[0] == GENERATE and model.llm.pooler.given == PoolerConfig():
        why = f"{model.name} is a language model, not trained to embed, so its vectors are poor"
        warn(f"{why}; name an embedding or rerank model in `dunnock serve` too", "model")


def listed(value: object, param: str) -> list[Text]:
    if not isinstance(value, str | list):
        raise InvalidRequest(f"{param} must be a text or a list of them", param=param)
    texts = work.listed(value)
    if not 0 < len(texts) <= MAX_TEXTS:
        why = f"{param} must have 1 to {MAX_TEXTS} texts, not {len(texts)}"
        raise InvalidRequest(why, param=param)
    return texts


async def listing(
    body: TextFields,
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
    body: TextFields, exchange: Exchange, model: ServedModel, planned: PoolingWork[T]
) -> tuple[T, Json]:
    """The result, and the `usage`."""
    engine, priority = model.llm.engine, body.priority or 0
    try:
        result, tokens = await pool(
            engine, planned, priority, exchange.compute, MAX_REPLY_VALUES, model.adapter
        )
    except InvalidRequest as error:
        if isinstance(error, ContextLengthExceeded) and "truncate_prompt_tokens" in str(error):
            error.args = (f"{error}, or start the server with --truncate",)
        if error.param is None and isinstance(body, ClassifyRequest | EntitiesRequest):
            error.param = "input"
        raise
    return result, {"prompt_tokens": tokens, "total_tokens": tokens}


ROUTES = (
    Route(OPENAI, "POST", "/v1/embeddings", EmbeddingRequest, embeddings),
    Route(OPENAI, "POST", "/embed", EmbedRequest, embed),
    Route(OPENAI, "POST", "/pooling", PoolingRequest, pooling),
    Route(OPENAI, "POST", "/classify", ClassifyRequest, classify),
    Route(OPENAI, "POST", "/entities", EntitiesRequest, entities),
)
