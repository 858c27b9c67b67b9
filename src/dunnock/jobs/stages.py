"""Stages for Ray Data's `map_batches`. Each instance holds one engine, and keeps other columns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.checks import shown
from dunnock.core.model import Source
from dunnock.errors import InvalidRequest
from dunnock.jobs.embedding import Embedder
from dunnock.jobs.lines import Row
from dunnock.jobs.responder import Responder, RouteCall

__all__ = ["EmbedStage", "RespondStage"]

Columns = Mapping[str, Any]  # each is a NumPy array with a value for each row


class RespondStage:
    """From `url` and `body` to `status_code`, `request_id` and `response`, as the server would.

    `body` and `response` are JSON text. `name` is the model's in replies. `options` are `LLM`'s.
    """

    def __init__(self, model: Source, *, name: str | None = None, **options: Any) -> None:
        source = os.fspath(model)
        self._responder = Responder(name or source, source, options)

    def __call__(self, batch: Columns) -> dict[str, Any]:
        pairs = zip(_column(batch, "url"), _column(batch, "body"), strict=True)
        requests = (
            RouteCall(row, str(url), body if isinstance(body, str) else "null")
            for row, (url, body) in enumerate(pairs)
        )
        replies = sorted(self._responder.replies(requests))
        return {
            **batch,
            "status_code": np.array([reply.status for reply in replies], np.int64),
            "request_id": np.array([reply.id for reply in replies], object),
            "response": np.array([reply.body for reply in replies], object),
        }


class EmbedStage:
    """From the texts in `column` to `embedding` and `error`. A row with an error has NaNs.

    `embed_options` are those of `LLM.embed`. `options` are `LLM`'s.
    """

    def __init__(
        self,
        model: Source,
        *,
        column: str = "text",
        truncate: bool = False,
        embed_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._column = column
        self._embedder = Embedder(model, truncate=truncate, embed_options=embed_options, **options)
        self.dimensions = self._embedder.dimensions

    def __call__(self, batch: Columns) -> dict[str, Any]:
        texts = _column(batch, self._column)
        rows = (
            Row(row, str(text))
            if isinstance(text, str)
            else Row(row, error=f"the text must be a string, not {shown(text)}")
            for row, text in enumerate(texts)
        )
        vectors = np.full((len(texts), self.dimensions), np.nan, np.float32)
        errors = np.full(len(texts), "", object)
        for row, vector, error in self._embedder.embed_rows(rows):
            if vector is None:
                errors[row] = error
            else:
                vectors[row] = vector
        return {**batch, "embedding": vectors, "error": errors}


def _column(batch: Columns, name: str) -> Any:
    if name not in batch:
        raise InvalidRequest(f"the dataset has no column {shown(name)}, only {shown([*batch])}")
    return batch[name]
