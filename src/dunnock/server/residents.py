"""Loading and unloading models within one memory budget. Only the event loop's thread calls it."""

import asyncio
import gc
import logging
import math
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import psutil

from dunnock import machine
from dunnock.errors import DunnockError, ModelLoaderError, SchedulerError
from dunnock.library.entries import ModelEntry
from dunnock.server.errors import SHUTTING_DOWN, ApiError
from dunnock.server.memory_plan import MemoryPlan, Needs, load_as_planned, measure, plan_within
from dunnock.server.models import FoundAdapter, Residence, ServedModel
from dunnock.server.workers import Workers

T = TypeVar("T")

_log = logging.getLogger(__name__)
_USUAL_SHARE = 0.9  # of the memory that other programs leave
_MOST_ADAPTERS = 64  # that were loaded on demand beside one model, and are kept though idle


@dataclass(eq=False)
class _Resident:
    """A model from its first request until its memory is free again."""

    entry: ModelEntry
    keep_alive: float
    model: ServedModel | None = None
    failure: ApiError | None = None  # of its load
    size: int = 0  # it counts from the start of its load
    users: int = 0  # requests that run on it, or wait for its load
    used_at: float = field(default_factory=time.monotonic)
    is_leaving: bool = False  # it takes no new request, and is unloaded once it has no users
    timer: asyncio.TimerHandle | None = None


class Residents:
    """One model loads at a time. `pinned` ones are never unloaded."""

    def __init__(
        self,
        workers: Workers,
        most_bytes: int | None,
        keep_alive: float,
        pinned: Sequence[ModelEntry],
    ) -> None:
        self.on_load: Callable[[ServedModel], None] = lambda model: None
        self._workers, self._most_bytes, self._keep_alive = workers, most_bytes, keep_alive
        self._pinned = {entry.name for entry in pinned}
        self._residents: dict[str, _Resident] = {}
        self._wanted: list[_Resident] = []  # by a waiting load, so new requests wait behind that
        self._queue: list[_Resident] = []  # the loads that wait for memory
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._own_memory = psutil.Process().memory_info().rss
        self._load_pinned(pinned)

    def __iter__(self) -> Iterator[ServedModel]:
        residents = list(self._residents.values())
        return (each.model for each in residents if each.model and not each.is_leaving)

    def residence(self, model: ServedModel) -> Residence:
        resident = self._residents[model.name]
        idle = 0 if resident.users else time.monotonic() - resident.used_at
        return Residence(resident.size, resident.keep_alive - idle)

    async def use(
        self, entry: ModelEntry, held: ExitStack, keep_alive: float | None
    ) -> ServedModel:
        while resident := self._residents.get(entry.name):
            if resident.model and resident.model.llm.failure:
                self._retire(resident)
            if not (resident.is_leaving or resident in self._wanted):
                break
            await self._change()
        if resident is None:
            usual = math.inf if entry.name in self._pinned else self._keep_alive
            resident = self._residents[entry.name] = _Resident(entry, usual)
            self._spawn(self._load(resident))
        if keep_alive is not None and entry.name not in self._pinned:
            resident.keep_alive = keep_alive
        resident.users += 1
        held.callback(self._release, resident)
        self._schedule(resident)
        while resident.model is None:
            if failure := resident.failure:
                raise ApiError(failure.status, failure.code, failure.message, "model")
            await self._change()
        return resident.model

    async def unload(self, name: str) -> None:
        """Now if it is idle, and otherwise once its requests have ended."""
        if resident := self._residents.get(name):
            resident.keep_alive = 0
            if resident.model and not resident.users:
                self._retire(resident)
            while resident.is_leaving and self._residents.get(name) is resident:
                await self._change()

    def add_adapter(self, model: ServedModel, name: str, found: FoundAdapter) -> None:
        """Count it as part of its base, which is in use. Idle adapters, and then idle models, go to
        make room for it.
        """
        self.drop_adapter(model.name, name)
        resident, size = self._residents[model.name], found.adapter.weights.nbytes
        others = [e for key, e in self._residents.items() if key not in {*self._pinned, model.name}]
        others = [each for each in others if each.users or not each.is_leaving]
        room = self.budget(model.entry) - sum(each.size for each in others) - size
        for idle in [key for key, each in model.found_adapters.items() if not each.users]:
            if resident.size > room or len(model.found_adapters) >= _MOST_ADAPTERS:
                self.drop_adapter(model.name, idle)
        unused = [each for each in others if each.model and not each.users]
        if self._most_bytes and resident.size > room + sum(each.size for each in unused):
            why = f"{name} needs {size / 1e9:.3g} GB beside {model.name}, which --max-memory-gb"
            raise ApiError(503, "no_memory", f"{why} does not leave now: try again, or raise that")
        for each in _victims(unused, resident.size - room):
            self._retire(each)
        model.found_adapters[name] = found
        resident.size += size

    def drop_adapter(self, base: str, name: str) -> None:
        """Its memory is free once its requests have ended."""
        resident = self._residents.get(base)
        if resident and resident.model and (found := resident.model.found_adapters.pop(name, None)):
            resident.size -= found.adapter.weights.nbytes

    async def close(self) -> None:
        self._is_closed = True
        self._notify()
        for model in [each.model for each in self._residents.values() if each.model]:
            await model.llm.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _load_pinned(self, entries: Sequence[ModelEntry]) -> None:
        """Those with a cache share equally what all of their weights leave."""
        needs = list(map(measure, entries))
        for index, entry in enumerate(entries):
            spare = self.budget(entry) - sum(each.least for each in needs[index:])
            sharers = max(1, sum(each.length > 0 for each in needs[index:]))
            budget = needs[index].least + spare // sharers
            plan = self._plan(entry, needs[index], budget).grown(budget)
            model = load_as_planned(entry, plan)
            self._residents[entry.name] = _Resident(entry, math.inf, model, size=plan.size)

    def budget(self, entry: ModelEntry) -> int:
        """What this model and the others that are not pinned may take together."""
        ours = max(0, psutil.Process().memory_info().rss - self._own_memory)
        possible = machine.available_memory() + ours
        whole = (
            min(self._most_bytes, possible) if self._most_bytes else int(_USUAL_SHARE * possible)
        )
        pinned = (self._residents.get(name) for name in self._pinned - {entry.name})
        return whole - sum(each.size for each in pinned if each)

    def _plan(self, entry: ModelEntry, needs: Needs, budget: int) -> MemoryPlan:
        """With no --max-memory-gb, whether a model fits at all is left to its backend."""
        if self._most_bytes:
            others = sum(e.size for name, e in self._residents.items() if name in self._pinned)
            if needs.least > (left := self._most_bytes - others):
                raise ModelLoaderError(
                    f"{entry.name} needs {needs.least / 1e9:.3g} GB, and --max-memory-gb leaves it "
                    f"{max(0, left) / 1e9:.3g} GB: raise that, or use a smaller model"
                )
        elif needs.least > machine.memory_with_swap() + sum(
            e.size for e in self._residents.values()
        ):
            raise ModelLoaderError(
                f"{entry.name} needs {needs.least / 1e9:.3g} GB, which is more memory than is "
                "available: close other programs, or use a smaller model"
            )
        return plan_within(needs, budget)

    async def _load(self, resident: _Resident) -> None:
        entry, failure = resident.entry, None
        try:
            needs = await self._workers.run_apart(partial(measure, entry), "measuring")
            if plan := await self._make_room(resident, needs):
                resident.size, started = plan.size, time.monotonic()
                load = partial(load_as_planned, entry, plan)
                resident.model = self._announced(await self._workers.run_apart(load, "loading"))
                news = "loaded %s in %.1f s, with up to %.2f GB"
                _log.info(news, entry.name, time.monotonic() - started, plan.size / 1e9)
        except Exception as error:
            failure = _failure(entry, error)
            traceback.clear_frames(error.__traceback__)  # other threads may still hold the error
        if failure and resident.size:
            await asyncio.to_thread(_free, [])
        if resident.model is None:
            del self._residents[entry.name]
        resident.failure, resident.used_at = failure, time.monotonic()
        self._schedule(resident)
        self._notify()

    def _announced(self, model: ServedModel) -> ServedModel:
        self.on_load(model)
        return model

    async def _make_room(self, resident: _Resident, needs: Needs) -> MemoryPlan | None:
        """The plan, once there is memory for it. None if the requests have all left.

        Only the first in the queue unloads others. While it waits for their requests to end, a
        later one may pass it, into memory that is free.
        """
        self._queue.append(resident)
        try:
            while resident.users:
                budget = self.budget(resident.entry)
                plan = self._plan(resident.entry, needs, budget)
                others = [
                    e for name, e in self._residents.items() if e.size and name not in self._pinned
                ]
                free, is_first = (
                    budget - sum(each.size for each in others),
                    resident is self._queue[0],
                )
                may_pass = plan.size <= free and any(each.users for each in self._wanted)
                if (plan.size <= free or not others) if is_first else may_pass:
                    return plan.grown(free)
                if is_first:
                    self._want(_victims(others, plan.size - free))
                await self._change()
            return None
        finally:
            if resident is self._queue[0]:
                self._wanted = []
            self._queue.remove(resident)
            self._notify()

    def _want(self, wanted: list[_Resident]) -> None:
        if not any(each.users for each in wanted):
            for each in wanted:
                self._retire(each)
        if wanted != self._wanted:
            self._wanted = wanted
            self._notify()

    def _release(self, resident: _Resident) -> None:
        resident.users -= 1
        resident.used_at = time.monotonic()
        self._schedule(resident)
        self._notify()

    def _schedule(self, resident: _Resident) -> None:
        """Set or clear the timer that unloads it."""
        if resident.timer is not None:
            resident.timer.cancel()
        if resident.model is None or resident.users or self._is_closed:
            return
        if resident.is_leaving or resident.model.llm.failure or not resident.keep_alive:
            resident.is_leaving = True
            models, resident.model = [resident.model], None
            self._spawn(self._unload(resident, models))
        elif resident.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            resident.timer = loop.call_later(resident.keep_alive, self._retire, resident)

    def _retire(self, resident: _Resident) -> None:
        resident.is_leaving = True
        self._schedule(resident)

    async def _unload(self, resident: _Resident, models: list[ServedModel]) -> None:
        """`models` holds the last reference, so that the thread can drop it."""
        await asyncio.to_thread(_free, models)
        del self._residents[resident.entry.name]
        _log.info("unloaded %s", resident.entry.name)
        self._notify()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """It belongs to no request, so none's hang-up or warnings reach it."""
        self._tasks.add(task := asyncio.get_running_loop().create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)

    async def _change(self) -> None:
        if not self._is_closed:
            await self._changed.wait()
        if self._is_closed:
            raise SchedulerError(SHUTTING_DOWN)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _victims(loaded: list[_Resident], shortage: int) -> list[_Resident]:
    """Enough to free so many bytes: the least recently used, and idle ones first."""
    victims = []
    for each in sorted(loaded, key=lambda e: (not e.is_leaving, e.users > 0, e.used_at)):
        if shortage > 0:
            victims.append(each)
            shortage -= each.size
    for each in list(victims):  # a small one may stay after all, if a large one must go
        if shortage + each.size <= 0:
            victims.remove(each)
            shortage += each.size
    return victims


def _free(models: list[ServedModel]) -> None:
    while models:
        models.pop().llm.engine.close()
    gc.collect()
    machine.release_freed_memory()


def _failure(entry: ModelEntry, error: Exception) -> ApiError:
    """The error itself is dropped, since its traceback holds whatever had been loaded."""
    if isinstance(error, SchedulerError):
        return ApiError(503, "engine_stopped", str(error))
    is_expected = isinstance(error, DunnockError | OSError | MemoryError)
    cause = str(error) or type(error).__name__
    _log.error("%s did not load: %s", entry.name, cause, exc_info=None if is_expected else error)
    cause = entry.without_paths(cause) if is_expected else "the server's log says why"
    return ApiError(500, "load_failed", f"{entry.name} did not load: {cause}")
