"""`dunnock batch` and `dunnock embed` on Ray Data. Only this process touches their files."""

import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow
import ray

from dunnock.checks import valid_unicode
from dunnock.jobs.cluster import Placement, portable, portable_options
from dunnock.jobs.embedding import Embedded, Embedder
from dunnock.jobs.labelling.columns import Answer
from dunnock.jobs.labelling.labeller import Labeller, Question
from dunnock.jobs.lines import Row
from dunnock.jobs.responder import Reply, Responder, RouteCall
from dunnock.jobs.stages import Columns, EmbedStage, RespondStage

T = TypeVar("T")

# A block is what a worker takes at a time, and what is done again if it dies. The first ones are
# small, so that a short job reaches every worker.
_FIRST_ROWS, _MOST_ROWS = 16, 256


class RayResponder:
    """A `Responder` whose engines run on Ray."""

    def __init__(self, placement: Placement, model: str, options: Mapping[str, Any]) -> None:
        source, given = portable(model), portable_options(options)
        self._placement = placement
        self._make = lambda: RespondStage(source, name=model, **placement.options(given))
        self.identity = run_once(
            placement, lambda: Responder(model, source, placement.options(given)).identity
        )

    def replies(self, requests: Iterable[RouteCall]) -> Generator[Reply, None, None]:
        rows = (request._asdict() for request in requests)
        for block in _mapped(self._placement, self._make, rows, ("url", "body"), in_order=False):
            columns = (block[name] for name in ("key", "request_id", "status_code", "response"))
            for key, request_id, status, body in zip(*columns, strict=True):
                yield Reply(int(key), request_id, int(status), body)


class RayEmbedder:
    """An `Embedder` whose engines run on Ray."""

    def __init__(self, placement: Placement, model: str, options: Mapping[str, Any]) -> None:
        source, given = portable(model), portable_options(options)

        def describe() -> tuple[int, str]:
            embedder = Embedder(source, **placement.options(given))
            return embedder.dimensions, embedder.identity

        self._placement = placement
        self._make = lambda: EmbedStage(source, **placement.options(given))
        self.dimensions, self.identity = run_once(placement, describe)

    def embed_rows(self, rows: Iterable[Row]) -> Iterator[Embedded]:
        records = map(_record, rows)
        for block in _mapped(self._placement, self._make, records, ("text",), in_order=True):
            columns = (block[name] for name in ("line", "embedding", "fault", "error"))
            for line, vector, fault, error in zip(*columns, strict=True):
                why = fault or error or None
                yield Embedded(int(line), None if why else vector, why)


class RayLabeller:
    """A `Labeller` whose engines run on Ray. Rows travel as JSON, which holds any text."""

    def __init__(
        self, placement: Placement, model: str, question: Question, options: Mapping[str, Any]
    ) -> None:
        source, given = portable(model), portable_options(options)

        def load() -> Labeller:
            return Labeller(source, question, placement.options(given))

        self._placement = placement
        self._make = lambda: partial(_label_block, load())
        self.identity = run_once(placement, lambda: load().identity)

    def answers(self, rows: Iterable[Row]) -> Generator[Answer, None, None]:
        records = ({"row": json.dumps(row)} for row in rows)
        for block in _mapped(self._placement, self._make, records, (), in_order=True):
            yield from (Answer(*json.loads(answer)) for answer in block["answer"])


def _label_block(labeller: Labeller, batch: Columns) -> Columns:
    answers = labeller.answers(Row(*json.loads(row)) for row in batch["row"])
    return {"answer": np.array([json.dumps(answer) for answer in answers], object)}


def _record(row: Row) -> dict[str, Any]:
    try:
        valid_unicode("the text", row.error or row.text, ValueError)
    except ValueError as error:  # Arrow could not hold the text
        row = Row(row.line, error=str(error))
    return {"line": row.line, "text": "" if row.error else row.text, "fault": row.error or ""}


def run_once(placement: Placement, call: Callable[[], T]) -> T:
    """Load the model once on a worker, so that a bad one is refused before Ray retries it."""
    task = ray.remote(max_calls=1, **placement.resources())(lambda: call())
    answer: T = ray.get(task.remote())
    return answer


def _mapped(
    placement: Placement,
    make: Callable[[], Callable[[Columns], Columns]],
    rows: Iterator[dict[str, Any]],
    dropped: tuple[str, ...],
    *,
    in_order: bool,
) -> Iterable[Columns]:
    """Blocks of results, without the `dropped` columns."""

    class Engine:
        def __init__(self) -> None:
            self._stage = make()

        def __call__(self, batch: Columns) -> Columns:
            return {name: each for name, each in self._stage(batch).items() if name not in dropped}

    blocks: list[Any] = []  # in Ray's object store, which spills to disk
    while block := [*islice(rows, min(_MOST_ROWS, _FIRST_ROWS + 4 * len(blocks)))]:
        blocks.append(ray.put(pyarrow.Table.from_pylist(block)))
    if not blocks:
        return ()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = in_order
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    results = ray.data.from_arrow_refs(blocks).map_batches(
        Engine,
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=min(placement.replicas, len(blocks))),
        **placement.resources(),
    )
    batches: Iterable[Columns] = results.iter_batches(batch_size=None, prefetch_batches=0)
    return batches
