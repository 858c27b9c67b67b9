"""The models of one process, and which of them a request means."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from dunnock.checks import shown
from dunnock.core.sequences import Adapter
from dunnock.engine.request import Request, adapted
from dunnock.engine.stream import ResultStream
from dunnock.errors import DunnockError, InvalidRequest
from dunnock.library.adapters import with_named_adapters
from dunnock.library.descriptions import Description, describe
from dunnock.library.entries import ModelEntry
from dunnock.library.finding import entry_named
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.llm.base import new_pooler
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.server.activity import Activity
from dunnock.server.errors import ApiError
from dunnock.server.recent import Recent
from dunnock.server.workers import Workers
from dunnock.text.tokenizer.tokenizer import build_tables
from dunnock.warning import warn

DEFAULT_QUEUE_SIZE = 1024
_MOST_NAMED = 30  # in a message


@dataclass(eq=False)
class FoundAdapter:
    """One that was loaded on demand."""

    adapter: Adapter
    version: str
    users: int = 0  # requests


@dataclass(frozen=True)
class ServedModel:
    """An adapter's is a copy of its base's, with another `entry` and an `adapter`."""

    entry: ModelEntry
    llm: AsyncLLM
    tasks: tuple[str, ...]  # its main task first
    created: int = field(default_factory=lambda: int(time.time()))
    activity: Activity = field(default_factory=Activity)
    adapter: Adapter | None = None
    # By name, with the least recently used first.
    found_adapters: OrderedDict[str, FoundAdapter] = field(default_factory=OrderedDict)

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def truncates(self) -> bool:
        """Whether the pooling routes cut over-long inputs."""
        return bool(self.entry.root.options.get("truncate"))

    def answers(self, requests: list[Request]) -> ResultStream:
        return ResultStream(self.llm.engine, adapted(requests, self.adapter))

    def serving(self, entry: ModelEntry) -> "ServedModel | None":
        """Itself as `entry`, which may be one of its adapters. None if that is not loaded."""
        if entry.parent is None:
            return self
        found = self.found_adapters.get(entry.name) if entry.store else None
        adapter = found.adapter if found else self.llm.adapters.get(entry.name)
        return replace(self, entry=entry, adapter=adapter) if adapter else None


class Residence(NamedTuple):
    size: int | None  # the bytes that are set aside for it, under a budget
    seconds: float  # until it is unloaded, if no request comes


class Models:
    """Models that are loaded from the start to the end. Iterating gives those that are loaded."""

    def __init__(self, served: Sequence[ServedModel]) -> None:
        self._by_name = {model.name: model for model in served}
        self._entries = with_named_adapters(model.entry for model in served)
        self.workers = Workers()
        self.recent = Recent()
        self.on_load: Callable[[ServedModel], None] = lambda model: None  # for later ones

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __str__(self) -> str:
        return ", ".join(self._entries)

    def loaded(self, entry: ModelEntry) -> ServedModel | None:
        model = next((model for model in self if model.name == entry.root.name), None)
        return model and model.serving(entry)

    def residence(self, model: ServedModel) -> Residence:
        return Residence(None, math.inf)

    async def offered(self) -> list[ModelEntry]:
        """Every model that a request may name."""
        return list(self._entries.values())

    async def find(
        self, name: str | None, task: str | None = None, *, pooling: bool = False
    ) -> ModelEntry:
        """The model that a request names, or else the first whose main task is `task`.

        With `pooling`, a language model is the last resort.
        """
        if name and len(self._entries) > 1:
            return known_entry(name, self._entries)
        return min(self, key=lambda model: unfitness(model.tasks, task, pooling)).entry

    async def use(
        self, entry: ModelEntry, task: str | None, held: ExitStack, keep_alive: float | None = None
    ) -> ServedModel:
        """The model, which stays loaded until `held` is closed, and then for `keep_alive`."""
        model = self.loaded(entry)
        assert model is not None
        require_task(entry.name, model.tasks, task)
        return model

    async def unload(self, entry: ModelEntry) -> None:
        warn(f"{entry.name} stays loaded, as the server was started with it", "keep_alive")

    async def describe(self, entry: ModelEntry) -> Description:
        description = await self.workers.run_apart(partial(describe, entry), "describing")
        if model := self.loaded(entry):
            length, tasks = model.llm.max_model_len, list(model.tasks)
            return replace(description, problem="", max_model_len=length, tasks=tasks)
        return description

    async def length(self, entry: ModelEntry) -> int:
        """The most tokens that a prompt and its answer can count on; 0 if that is not known."""
        return self._by_name[entry.root.name].llm.max_model_len

    def start(self) -> None:
        """The server's event loop has begun."""

    @property
    def is_healthy(self) -> bool:
        return not any(model.llm.failure for model in self)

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
            for name in model.llm.adapters:
                if GENERATE in model.tasks:
                    await model.llm.generate([[0]], SamplingParams(max_tokens=1), adapter=name)
                else:
                    await model.llm.encode([[0]], adapter=name)

    async def close(self) -> None:
        """Requests that are under way fail with status 503."""
        self.workers.close()
        for model in list(self):
            await model.llm.close()


def known_entry(name: str, names: Mapping[str, ModelEntry], advice: str = "") -> ModelEntry:
    if found := entry_named(name, names):
        return found
    listed = ", ".join(islice(names, _MOST_NAMED)) + ", and more" * (len(names) > _MOST_NAMED)
    message = f"there is no model {shown(name)}; there are {listed or 'none'}{advice}"
    raise ApiError(404, "model_not_found", message, "model")


def unfitness(tasks: Sequence[str], task: str | None, pooling: bool) -> tuple[bool, ...]:
    return task != tasks[0], task not in tasks, pooling and tasks[0] == GENERATE


def require_task(name: str, tasks: Sequence[str], task: str | None) -> None:
    if task is not None and task not in tasks:
        why = f"{name} lacks the task {task}; its tasks are {', '.join(tasks)}"
        raise InvalidRequest(why, param="model")


def load_models(entries: Sequence[ModelEntry]) -> Models:
    for entry in entries:
        entry.checked()
    with_named_adapters(entries)  # this refuses a name that is taken, before anything is loaded
    served = list(map(load_model, entries))
    for model in served:  # now, while that stalls no stream
        build_tables(model.llm.tokenizer)
    share_pooler_config(served)
    return Models(served)


def share_pooler_config(served: Sequence[ServedModel], *, has_others: bool = False) -> None:
    """Language models count as pooling models only where there are no others."""
    pooling = [model for model in served if model.tasks[0] != GENERATE]
    for model in pooling if pooling or has_others else served:
        config, llm = model.entry.shared_pooler_config, model.llm
        if config is not None and "pooler_config" not in model.entry.options:
            with model.entry.naming():
                llm.pooler = new_pooler(llm.engine.context, config)


def load_model(entry: ModelEntry) -> ServedModel:
    with entry.naming():
        llm = _load(replace(entry, options={"max_queue_size": DEFAULT_QUEUE_SIZE, **entry.options}))
    return ServedModel(entry, llm, llm.tasks)


def _load(entry: ModelEntry) -> AsyncLLM:
    """A length that was given for all models is only a ceiling for one that takes less."""
    try:
        return entry.load(AsyncLLM)
    except InvalidRequest as error:
        if error.param != "max_model_len" or "max_model_len" not in entry.shared:
            raise
    llm = replace(entry, options={**entry.options, "max_model_len": None}).load(AsyncLLM)
    why = "%s keeps its own limit of %d tokens, which is below --max-model-len"
    logging.getLogger(__name__).warning(why, entry.name, llm.max_model_len)
    return llm
