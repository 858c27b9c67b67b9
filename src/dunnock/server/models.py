"""The models of one process, and which of them a request means."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dunnock.checks import shown
from dunnock.errors import ContextBuilderError, DunnockError, InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.llm.base import new_pooler
from dunnock.pooling.config import PoolerConfig, flag
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.server.activity import Activity
from dunnock.server.errors import ApiError
from dunnock.server.recent import Recent
from dunnock.server.workers import Workers

DEFAULT_QUEUE_SIZE = 1024


@dataclass(frozen=True)
class ModelEntry:
    """A model to load. `options` are those of `AsyncLLM`, and `truncate`."""

    name: str
    source: str
    options: Mapping[str, Any] = field(default_factory=dict)
    shared_pooler_config: PoolerConfig | None = None  # from --pooler-config, for the pooling models
    shared: frozenset[str] = frozenset()  # the options that were given for several models at once


@dataclass(frozen=True)
class ServedModel:
    name: str
    llm: AsyncLLM
    tasks: tuple[str, ...]  # its main task first
    created: int
    activity: Activity = field(default_factory=Activity, kw_only=True)
    truncates: bool = False  # over-long inputs of the pooling routes


class Models:
    def __init__(self, served: Sequence[ServedModel]) -> None:
        self._by_name = {model.name: model for model in served}
        self.workers = Workers()
        self.recent = Recent()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def choose(
        self, name: str | None, task: str | None = None, *, pooling: bool = False
    ) -> ServedModel:
        """The model that a request names, or else the first whose main task is `task`.

        With `pooling`, a language model is the last resort.
        """

        def unfitness(model: ServedModel) -> tuple[bool, ...]:
            main = model.tasks[0]
            return task != main, task not in model.tasks, pooling and main == GENERATE

        if name and len(self._by_name) > 1:
            if name not in self._by_name:
                message = f"there is no model {shown(name)}; there are {', '.join(self._by_name)}"
                raise ApiError(404, "model_not_found", message, "model")
            model = self._by_name[name]
        else:
            model = min(self, key=unfitness)
        if task is not None and task not in model.tasks:
            raise InvalidRequest(
                f"{model.name} lacks the task {task}; its tasks are {', '.join(model.tasks)}",
                param="model",
            )
        return model

    async def warm_up(self) -> None:
        """Use each model once, so that no request has to wait for kernels to compile."""
        for model in self:
            if GENERATE in model.tasks:
                with suppress(DunnockError):  # only chat needs the template, and says what is wrong
                    model.llm.model.chat_template.encode([{"role": "user", "content": "Hi"}])
                tokens = min(2, model.llm.max_model_len - 1)
                params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=1)
                await model.llm.generate([[0]], params)
                # The first constraint indexes the vocabulary, holding the GIL.
                with suppress(DunnockError):
                    await model.llm.generate([[0]], SamplingParams(max_tokens=0, regex="a"))
            else:
                await model.llm.encode([[0]])

    async def close(self) -> None:
        """Requests that are under way fail with status 503."""
        self.workers.close()
        for model in self:
            await model.llm.close()


def load_models(entries: Sequence[ModelEntry]) -> Models:
    served = []
    for entry in entries:
        options = {"max_queue_size": DEFAULT_QUEUE_SIZE, **entry.options}
        with _naming(entry):
            truncates = flag("truncate", options.pop("truncate", False))
            llm = _load(entry, options)
        created = int(time.time())
        served.append(ServedModel(entry.name, llm, llm.tasks, created, truncates=truncates))
    # Language models count as pooling models only where there are no others.
    pooling = [model for model in served if model.tasks[0] != GENERATE] or served
    for entry, model in zip(entries, served, strict=True):
        config, llm = entry.shared_pooler_config, model.llm
        if config is not None and model in pooling and "pooler_config" not in entry.options:
            with _naming(entry):
                llm.pooler = new_pooler(llm.engine.context, config)
    return Models(served)


def _load(entry: ModelEntry, options: dict[str, Any]) -> AsyncLLM:
    """A length that was given for all models is only a ceiling for one that takes less."""
    try:
        return AsyncLLM(entry.source, **options)
    except InvalidRequest as error:
        if error.param != "max_model_len" or "max_model_len" not in entry.shared:
            raise
    del options["max_model_len"]
    llm = AsyncLLM(entry.source, **options)
    why = "%s keeps its own limit of %d tokens, which is below --max-model-len"
    logging.getLogger(__name__).warning(why, entry.name, llm.max_model_len)
    return llm


@contextmanager
def _naming(entry: ModelEntry) -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, ContextBuilderError) as error:
        raise type(error)(f"{entry.name}: {error}") from None
