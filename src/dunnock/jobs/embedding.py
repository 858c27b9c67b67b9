"""Vectors for any number of rows, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dunnock.errors import DunnockError
from dunnock.formats.tensor import Floats
from dunnock.jobs.lines import Row
from dunnock.llm.pooling import PoolingCalls, pool_each, pooler_of
from dunnock.pooling.task import Task
from dunnock.pooling.work import Item


class Embedded(NamedTuple):
    line: int
    vector: Floats | None  # [dimensions]
    error: str | None = None  # why there is none


def embed_task(llm: PoolingCalls, truncate: bool, options: Mapping[str, Any]) -> Task:
    """`options` are those of `LLM.embed`. With `truncate`, no text is too long."""
    cut = pooler_of(llm).longest("embed") if truncate else None
    return pooler_of(llm).task("embed", **{"truncate_prompt_tokens": cut, **options})


def embed_rows(llm: PoolingCalls, task: Task, rows: Iterable[Row]) -> Iterator[Embedded]:
    """One result for each row, in order."""
    waiting: deque[Row] = deque()

    def items() -> Iterator[Item]:
        for row in rows:
            waiting.append(row._replace(text=""))
            yield Item(task, [] if row.error else row.text)  # no tokens: it only keeps its place

    for outcome in pool_each(llm, items()):
        row = waiting.popleft()
        if row.error or isinstance(outcome, DunnockError):
            yield Embedded(row.line, None, row.error or str(outcome))
        else:
            yield Embedded(row.line, outcome)
