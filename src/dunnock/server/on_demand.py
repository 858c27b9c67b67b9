"""Every model on the machine, loaded when a request first names it."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from dunnock.errors import InvalidRequest, UnsupportedModel
from dunnock.library.adapters import with_named_adapters
from dunnock.library.catalog import Catalog
from dunnock.library.descriptions import describe
from dunnock.library.entries import ModelEntry
from dunnock.library.finding import matching
from dunnock.pooling.recipe import GENERATE
from dunnock.server.found_adapters import FoundAdapters
from dunnock.server.memory_plan import measure, plan_within
from dunnock.server.models import (
    Models,
    Residence,
    ServedModel,
    known_entry,
    require_task,
    share_pooler_config,
    unfitness,
)
from dunnock.server.residents import Residents
from dunnock.stopping import heed_stop

_ADVICE = ". `dunnock pull` downloads one, and a table in the config file gives one a name"


class OnDemandModels(Models):
    """`pinned` models are loaded now, and stay. With no `catalog`, they are the only ones."""

    def __init__(
        self,
        pinned: Sequence[ModelEntry],
        catalog: Catalog | None,
        most_bytes: int | None,
        keep_alive: float,
    ) -> None:
        super().__init__([])
        self._catalog = catalog
        for entry in pinned:
            entry.checked()
        self._named = with_named_adapters(pinned)
        if catalog and len(self._named) > len(pinned):
            catalog.entries(pinned)  # this refuses an adapter's name that a table has too
        self._residents = Residents(self.workers, most_bytes, keep_alive, pinned)
        self._adapters = FoundAdapters(self.workers, self._residents)
        self._residents.on_load = self._on_load
        self._pinned = {entry.name: entry for entry in pinned}
        self._pinned_tasks = {model.name: model.tasks for model in self}
        self._entries = self._named  # as of the latest scan
        pools = any(tasks[0] != GENERATE for tasks in self._pinned_tasks.values())
        self._has_pooling_models = pools or catalog is not None
        share_pooler_config(list(self), has_others=self._has_pooling_models)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._residents)

    def __str__(self) -> str:
        return ", ".join([*self._named, *(["models on demand"] if self._catalog else [])])

    def residence(self, model: ServedModel) -> Residence:
        return self._residents.residence(model)

    async def offered(self) -> list[ModelEntry]:
        entries, loaded = (await self._scan()).values(), {model.name for model in self}

        def can_run(entry: ModelEntry) -> bool:
            heed_stop()
            return entry.name in loaded or not describe(entry).problem

        return await self.workers.run_apart(lambda: list(filter(can_run, entries)), "listing")

    async def find(
        self, name: str | None, task: str | None = None, *, pooling: bool = False
    ) -> ModelEntry:
        if not name or (self._catalog is None and len(self._named) == 1):
            return await self._unnamed(task, pooling)
        entry = self._entries.get(matching(name, self._entries) or "")
        if entry and self.loaded(entry):
            return entry
        entries = await self._scan()
        return known_entry(name, entries, _ADVICE if self._catalog else "")

    async def use(
        self, entry: ModelEntry, task: str | None, held: ExitStack, keep_alive: float | None = None
    ) -> ServedModel:
        if entry.parent is None:
            return await self._use_model(entry, task, held, keep_alive)
        if not entry.store:  # it is one of its parent's options, and so is loaded with that
            base = await self._use_model(entry.parent, task, held, keep_alive)
            return replace(base, entry=entry, adapter=base.llm.adapters[entry.name])
        if (description := await self.describe(entry)).problem:
            raise UnsupportedModel(f"{entry.name} cannot run: {description.problem}")
        base = await self._use_model(entry.parent, task, held, keep_alive)
        adapter = await self._adapters.use(base, entry, description.digest, held)
        return replace(base, entry=entry, adapter=adapter)

    async def _use_model(
        self, entry: ModelEntry, task: str | None, held: ExitStack, keep_alive: float | None
    ) -> ServedModel:
        if not self.loaded(entry):  # no other model is unloaded for a request that must fail
            description = await self.describe(entry)
            if description.problem:
                raise UnsupportedModel(f"{entry.name} cannot run: {description.problem}")
            if description.tasks:
                require_task(entry.name, description.tasks, task)
            if not description.size:  # its download must not hold up other loads
                await self.workers.run_apart(partial(measure, entry), "pulling")
        model = await self._residents.use(entry, held, keep_alive)
        require_task(entry.name, model.tasks, task)
        return model

    async def unload(self, entry: ModelEntry) -> None:
        if entry.parent and entry.store:
            self._residents.drop_adapter(entry.parent.name, entry.name)
        elif entry.root.name in self._pinned:
            await super().unload(entry)
        else:
            await self._residents.unload(entry.root.name)

    async def length(self, entry: ModelEntry) -> int:
        if model := self.loaded(entry := entry.root):
            return model.llm.max_model_len
        needs = await self.workers.run_apart(partial(measure, entry), "measuring")
        return min(needs.length, plan_within(needs, self._residents.budget(entry)).grown(0).tokens)

    def start(self) -> None:
        """A client's first call is usually for the list, so begin to read the models' headers."""
        self._listing = asyncio.create_task(self.offered())
        self._listing.add_done_callback(lambda task: task.cancelled() or task.exception())

    @property
    def is_healthy(self) -> bool:
        return True  # an engine that has died is loaded afresh

    async def close(self) -> None:
        self.workers.close()
        await self._residents.close()

    def _on_load(self, model: ServedModel) -> None:
        self.on_load(model)
        share_pooler_config([model], has_others=self._has_pooling_models)

    async def _scan(self) -> dict[str, ModelEntry]:
        if self._catalog is not None:
            scan = partial(self._catalog.entries, list(self._pinned.values()))
            self._entries = await self.workers.run_apart(scan, "scanning")
        return self._entries

    async def _unnamed(self, task: str | None, pooling: bool) -> ModelEntry:
        """A pinned model as usual, or else the only one that is made for the task."""
        own = self._pinned_tasks
        name = min(own, key=lambda name: unfitness(own[name], task, pooling), default=None)
        if name and (self._catalog is None or task is None or task in own[name]):
            return self._pinned[name]
        entries = [entry for entry in await self.offered() if entry.parent is None]
        fit = [e for e in entries if task is None or (await self.describe(e)).tasks[:1] == [task]]
        if len(fit) != 1:
            raise InvalidRequest("name a model; /v1/models lists them", param="model")
        return fit[0]
