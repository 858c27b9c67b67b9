"""What the server asks of a model, beyond the public calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dunnock.engine.request import BatchRequest, Priority
from dunnock.engine.stats import StepReport
from dunnock.llm.asynchronous import Answers, AsyncLLM
from dunnock.llm.base import Params, Prompt
from dunnock.llm.pooling import Compute, pool
from dunnock.pooling.config import PoolerConfig
from dunnock.pooling.pooler import Pooler
from dunnock.pooling.work import Work

T = TypeVar("T")


class ServedLLM(AsyncLLM):
    @property
    def pooler(self) -> Pooler:
        return self._pooler

    def use_pooler_config(self, config: PoolerConfig) -> None:
        """In place of the one that it was loaded with."""
        self._pooler = self._new_pooler(self.model, config)

    async def submit(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        priority: int = Priority.NORMAL,
    ) -> Answers:
        """`generate`, streamed. Whatever refuses the call is raised here."""
        return await self._start(partial(self._call, prompts, params, priority))

    async def pool(
        self, planned: Work[T], priority: object, compute: Compute, most_values: int | None
    ) -> tuple[T, int]:
        return await pool(self._engine, planned, priority, compute, most_values)

    def unfinished(self) -> list[BatchRequest]:
        """The requests that wait or run, in order of arrival."""
        return self._engine.live_scheduler().unfinished()

    def on_step(self, hook: Callable[[StepReport], None]) -> None:
        """Have the engine's thread call `hook` after each step."""
        self._engine.live_scheduler().on_step(hook)
