"""Plans each pooling call: which inputs to compute, and how to combine their results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar, Unpack, cast

import numpy as np

from dunnock.checks import bad_param, one_of, shown
from dunnock.errors import InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.pooling.config import count
from dunnock.pooling.entities import Entity, group_entities
from dunnock.pooling.heads import dot_products
from dunnock.pooling.inputs import Pair
from dunnock.pooling.pooler import Options, Pooler
from dunnock.pooling.recipe import GENERATE
from dunnock.pooling.task import Task
from dunnock.stopping import heed_stop

T = TypeVar("T")
Text = str | Sequence[int]
Texts = Text | Iterable[Text]

SIMILARITIES = ("cosine", "maxsim")


@dataclass(frozen=True, eq=False)
class Classification:
    label: str  # the likeliest
    probs: Floats  # [labels]; logits, without the activation
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Ranked:
    index: int  # in the documents that were given
    score: float
    document: Text


class Item(NamedTuple):
    """One input of a call. An error names it by its `kind` and `number`, as in "query 3"."""

    task: Task
    text: object  # a string, token ids or a `Pair`
    kind: str = "text"
    number: int = 0


@dataclass(frozen=True)
class PoolingWork(Generic[T]):
    """The plan for a pooling call: `conclude` turns the items' results, in order, into its own."""

    items: Sequence[Item]
    conclude: Callable[[list[Floats]], T]


def encode(
    pooler: Pooler,
    texts: Texts,
    task: str | None,
    layer: int | None = None,
    **options: Unpack[Options],
) -> PoolingWork[list[Floats]]:
    task = usual_task(pooler, layer) if task is None else task
    if layer is not None:
        return PoolingWork(_items(pooler.layer_task(task, layer, **options), texts), list)
    if task == "score":
        raise InvalidRequest("the task score takes pairs, and has a call of its own", param="task")
    return PoolingWork(_items(pooler.task(task, **options), texts), list)


def usual_task(pooler: Pooler, layer: int | None = None) -> str:
    """The model's first task that pools one text, or for a `layer`, each token's hidden state."""
    if layer is not None:
        return "token_embed"
    return next(task for task in pooler.recipe.tasks if task not in (GENERATE, "score"))


def embed(pooler: Pooler, texts: Texts, **options: Unpack[Options]) -> PoolingWork[Floats]:
    task = pooler.task("embed", **options)
    shape = -1, task.size
    return PoolingWork(_items(task, texts), lambda rows: np.array(rows, np.float32).reshape(shape))


def classify(
    pooler: Pooler, texts: Texts, **options: Unpack[Options]
) -> PoolingWork[list[Classification]]:
    task = pooler.task("classify", **options)
    assert pooler.recipe.classifier is not None
    labels = pooler.recipe.classifier.labels
    return PoolingWork(
        _items(task, texts),
        lambda rows: [Classification(labels[row.argmax()], row, labels) for row in rows],
    )


def entities(
    pooler: Pooler, texts: str | Iterable[str], truncate_prompt_tokens: int | None
) -> PoolingWork[list[list[Entity]]]:
    head = pooler.recipe.classifier
    if head is None or not head.per_token:
        raise InvalidRequest(
            f"{pooler.name} is not a token classifier, so it finds no entities; use one such as "
            "dslim/bert-base-NER",
            param="model",
        )
    if pooler.config.tok_pooling_type == "STEP":
        why = "entities need every token's label, and STEP pooling keeps only some"
        raise InvalidRequest(f"{why}; set tok_pooling_type to ALL in pooler_config", param="model")
    task = pooler.task(
        "token_classify",
        truncate_prompt_tokens=truncate_prompt_tokens,
        prompt="",
        use_activation=False,
    )
    task = replace(task, columns=slice(None), last_layers=[*task.last_layers, "softmax"])
    strings = cast(list[str], listed(texts))
    for index, text in enumerate(strings):
        if not isinstance(text, str):
            raise InvalidRequest(f"text {index}: entities are found in strings, not {shown(text)}")

    def found(text: str, probs: Floats) -> list[Entity]:
        heed_stop()
        first, spans = task.inputs.spans(text)
        return group_entities(text, spans, probs[first : first + len(spans)], head.labels)

    return PoolingWork(_items(task, strings), lambda rows: list(map(found, strings, rows)))


def reward(pooler: Pooler, texts: Texts, **options: Unpack[Options]) -> PoolingWork[list[Floats]]:
    tasks = pooler.recipe.tasks
    by_step = pooler.config.tok_pooling_type == "STEP" and "token_classify" in tasks
    name = "classify" if "classify" in tasks and not by_step else "token_classify"
    task = pooler.task(name, **options)
    if task.size == 1 and options.get("use_activation") is pooler.given.use_activation is None:
        options["use_activation"] = False
        task = pooler.task(name, **options)
    return PoolingWork(_items(task, texts), list)


def score(
    pooler: Pooler, queries: Texts, texts: Texts, similarity: str | None, **options: Unpack[Options]
) -> PoolingWork[Floats]:
    pooler.recipe.require("score", pooler.name)
    queries, texts = listed(queries), listed(texts)
    if len(queries) not in (1, len(texts)):
        why = f"give one query, or one for each of the {len(texts)} texts, not {len(queries)}"
        raise InvalidRequest(why)
    if similarity is not None:
        one_of("similarity", similarity, SIMILARITIES, bad_param("similarity"))
    elif pooler.recipe.scores_pairs:
        task = pooler.task("score", **options)
        pairs = (Pair(queries[index % len(queries)], text) for index, text in enumerate(texts))
        items = [Item(task, pair, "pair", index) for index, pair in enumerate(pairs)]
        return PoolingWork(items, lambda rows: np.array(rows, np.float32).reshape(-1))
    name = compared_task(pooler, similarity)
    if options.get("use_activation") is None:  # normalize, so that a dot product is a cosine
        options["use_activation"] = True
    items = _items(pooler.task(name, **options), queries, "query")
    options["prompt"] = options["prompt_name"] = None
    items += _items(pooler.task(name, **options), texts)
    return PoolingWork(items, partial(_similarities, len(queries)))


def compared_task(pooler: Pooler, similarity: str | None) -> str:
    """The task whose results `score` compares; `score` itself for a cross-encoder."""
    if similarity is None and pooler.recipe.scores_pairs:
        return "score"
    by_token = similarity == "maxsim" or (similarity is None and pooler.recipe.token_layers)
    return "token_embed" if by_token else "embed"


def rerank(
    pooler: Pooler,
    query: Text,
    documents: Texts,
    top_n: int | None,
    similarity: str | None,
    **options: Unpack[Options],
) -> PoolingWork[list[Ranked]]:
    top_n = None if top_n is None else count("top_n", top_n)
    texts = listed(documents)
    scoring = score(pooler, [query], texts, similarity, **options)

    def conclude(results: list[Floats]) -> list[Ranked]:
        scores = scoring.conclude(results)
        order = np.argsort(-scores, kind="stable")[:top_n].tolist()
        return [Ranked(index, float(scores[index]), texts[index]) for index in order]

    return PoolingWork(scoring.items, conclude)


def listed(texts: object) -> list[Text]:
    """`texts` as a list of texts. A string or a list of token ids counts as one text."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | bytearray | dict | set):
        raise InvalidRequest(f"expected a text or a list of them, not {shown(texts)}")
    found = list(texts)
    return [found] if found and isinstance(found[0], int | np.integer) else found


def _items(task: Task, texts: Texts, kind: str = "text") -> list[Item]:
    return [Item(task, text, kind, index) for index, text in enumerate(listed(texts))]


def _similarities(queries: int, results: list[Floats]) -> Floats:
    pairs = ((results[index % queries], text) for index, text in enumerate(results[queries:]))
    return np.array([_max_sim(*map(np.atleast_2d, pair)) for pair in pairs], np.float32)


def _max_sim(query: Floats, text: Floats) -> float:
    """The sum of each query vector's best dot product. With one vector each, it is that product."""
    if not len(text):
        return 0.0
    blocks = (query[start : start + 256] for start in range(0, len(query), 256))  # bounds memory
    return sum(float(dot_products(block, text).max(axis=1).sum()) for block in blocks)
