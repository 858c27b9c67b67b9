"""The pooling calls of `LLM` and `AsyncLLM`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Unpack, cast

from dunnock.engine.request import Priority
from dunnock.formats.tensor import Floats
from dunnock.llm.adapting import named_adapter
from dunnock.llm.base import BaseLLM
from dunnock.llm.pooled import PooledTexts, pool
from dunnock.pooling import work
from dunnock.pooling.entities import Entity
from dunnock.pooling.pooler import Options
from dunnock.pooling.work import Classification, PoolingWork, Ranked, Text, Texts
from dunnock.progress import track

T = TypeVar("T")

_LONG_LIST = 256  # texts, from which on a terminal shows a progress bar


class CallOptions(Options, total=False):
    priority: Priority | int
    adapter: str | None


class PoolingCalls(BaseLLM):
    """A text is a string or a list of token ids. One text counts as a list of one."""

    def embed(self, texts: Texts, **options: Unpack[CallOptions]) -> Floats:
        """[texts, dimensions]"""
        return self._pool(work.embed, texts, **options)

    def classify(self, texts: Texts, **options: Unpack[CallOptions]) -> list[Classification]:
        """Each text's `label`, and the `probs` of all `labels`."""
        return self._pool(work.classify, texts, **options)

    def score(
        self,
        queries: Texts,
        texts: Texts,
        *,
        similarity: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Floats:
        """[texts], for one query or one each: by a cross-encoder, else `cosine` or `maxsim`."""
        return self._pool(work.score, queries, texts, similarity, **options)

    def rerank(
        self,
        query: Text,
        documents: Texts,
        *,
        top_n: int | None = None,
        similarity: str | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Ranked]:
        """The documents by their `score`, best first. Equals keep their order."""
        return self._pool(work.rerank, query, documents, top_n, similarity, **options)

    def reward(self, texts: Texts, **options: Unpack[CallOptions]) -> list[Floats]:
        """For each text, [labels] or [steps, labels]. A lone label's score stays raw."""
        return self._pool(work.reward, texts, **options)

    def entities(
        self,
        texts: str | Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> list[list[Entity]]:
        """For each text, the names and the like that a token classifier finds in it."""
        return self._pool(
            work.entities, texts, truncate_prompt_tokens, priority=priority, adapter=adapter
        )

    def encode(
        self,
        texts: Texts,
        *,
        task: str | None = None,
        layer: int | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Floats]:
        """An array for each text. `task` is by default the model's first that takes one text.

        With `layer`, it holds the hidden states that transformers has in `hidden_states[layer]`.
        """
        return self._pool(work.encode, texts, task, layer, **options)

    def _pool(self, plan: Callable[..., PoolingWork[T]], *arguments: object, **options: Any) -> T:
        priority = options.pop("priority", Priority.NORMAL)
        adapter = named_adapter(self.adapters, options.pop("adapter", None))
        planned = plan(self.pooler, *arguments, **options)
        texts = PooledTexts(self.engine, planned.items, priority, adapter=adapter)
        total = len(planned.items)
        with texts.stream:
            results = list(texts if total < _LONG_LIST else track(texts, "Reading", total))
        return planned.conclude(cast(list[Floats], results))


class AsyncPoolingCalls(BaseLLM):
    """The twins of `PoolingCalls`."""

    async def embed(self, texts: Texts, **options: Unpack[CallOptions]) -> Floats:
        return await self._pool(work.embed, texts, **options)

    async def classify(self, texts: Texts, **options: Unpack[CallOptions]) -> list[Classification]:
        return await self._pool(work.classify, texts, **options)

    async def score(
        self,
        queries: Texts,
        texts: Texts,
        *,
        similarity: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Floats:
        return await self._pool(work.score, queries, texts, similarity, **options)

    async def rerank(
        self,
        query: Text,
        documents: Texts,
        *,
        top_n: int | None = None,
        similarity: str | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Ranked]:
        return await self._pool(work.rerank, query, documents, top_n, similarity, **options)

    async def reward(self, texts: Texts, **options: Unpack[CallOptions]) -> list[Floats]:
        return await self._pool(work.reward, texts, **options)

    async def entities(
        self,
        texts: str | Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> list[list[Entity]]:
        return await self._pool(
            work.entities, texts, truncate_prompt_tokens, priority=priority, adapter=adapter
        )

    async def encode(
        self,
        texts: Texts,
        *,
        task: str | None = None,
        layer: int | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Floats]:
        return await self._pool(work.encode, texts, task, layer, **options)

    async def _pool(
        self, plan: Callable[..., PoolingWork[T]], *arguments: object, **options: Any
    ) -> T:
        priority = options.pop("priority", Priority.NORMAL)
        adapter = named_adapter(self.adapters, options.pop("adapter", None))
        planned = plan(self.pooler, *arguments, **options)
        from asyncio import to_thread  # it is slow to import, and `LLM` does without it

        return (await pool(self.engine, planned, priority, to_thread, None, adapter))[0]
