"""Vectors for any number of rows, in bounded memory."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dunnock.core.model import Source
from dunnock.errors import DunnockError
from dunnock.formats.tensor import Floats
from dunnock.jobs.lines import Row
from dunnock.llm.adapting import checked_adapters, named_adapter, require_at_most_one
from dunnock.llm.blocking import LLM
from dunnock.llm.pooled import PooledTexts
from dunnock.pooling.work import Item


class Embedded(NamedTuple):
    line: int
    vector: Floats | None  # [dimensions]
    error: str | None = None  # why there is no vector


class Embedder:
    """One model at one task. `embed_options` are those of `LLM.embed`, and `options` are `LLM`'s.

    With `truncate`, no text is too long. An only adapter is used without being named.
    """

    def __init__(
        self,
        model: Source,
        *,
        truncate: bool = False,
        embed_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        embed_options = dict(embed_options or {})
        if (name := embed_options.pop("adapter", None)) is None:
            given = checked_adapters(options.get("adapters"), options.get("backend", "cpu"))
            require_at_most_one(given)
            name = next(iter(given), None)
        self._llm = llm = LLM(model, **options)
        self._adapter = named_adapter(llm.adapters, name)
        cut = llm.pooler.longest("embed") if truncate else None
        chosen = {"truncate_prompt_tokens": cut, **embed_options}
        self._task = llm.pooler.task("embed", **chosen)
        self.dimensions = self._task.size
        # Embedders that give the same vectors share an identity, so it leaves out the threads.
        identity = llm.model.identity + (self._adapter.digest if self._adapter else b"")
        weights = identity, llm.model.recipe, llm.model.config.backend
        settings = llm.pooler_config, llm.max_model_len, options.get("kv_type"), chosen
        self.identity = hashlib.sha256(repr((weights, settings)).encode()).hexdigest()

    def embed_rows(self, rows: Iterable[Row]) -> Iterator[Embedded]:
        """One result for each row, in order."""
        waiting: deque[Row] = deque()

        def items() -> Iterator[Item]:
            for row in rows:
                waiting.append(row._replace(text=""))
                # A bad row has no tokens, and only keeps its place.
                yield Item(self._task, [] if row.error else row.text)

        texts = PooledTexts(self._llm.engine, items(), keep_going=True, adapter=self._adapter)
        for outcome in texts:
            row = waiting.popleft()
            if row.error or isinstance(outcome, DunnockError):
                yield Embedded(row.line, None, row.error or str(outcome))
            else:
                yield Embedded(row.line, outcome)

    def close(self) -> None:
        self._llm.close()
