"""Adapters that are loaded beside their base when a request first names them."""

import asyncio
import logging
from contextlib import ExitStack
from functools import partial

from dunnock.core.sequences import Adapter
from dunnock.errors import DunnockError
from dunnock.formats.checkpoint import open_adapter
from dunnock.library.entries import ModelEntry
from dunnock.llm.adapting import load_adapter
from dunnock.server.errors import ApiError
from dunnock.server.models import FoundAdapter, ServedModel
from dunnock.server.residents import Residents
from dunnock.server.workers import Workers

_log = logging.getLogger(__name__)


class FoundAdapters:
    """Each stays as long as its base, unless another needs its memory. One loads at a time."""

    def __init__(self, workers: Workers, residents: Residents) -> None:
        self._workers, self._residents = workers, residents
        self._loading = asyncio.Lock()

    async def use(
        self, base: ServedModel, entry: ModelEntry, version: str, held: ExitStack
    ) -> Adapter:
        """`version` changes with the adapter's files, so one that was trained again is reloaded."""
        if not (found := _current(base, entry, version)):
            async with self._loading:
                found = _current(base, entry, version) or await self._load(base, entry, version)
        base.found_adapters.move_to_end(entry.name)
        found.users += 1
        held.callback(_release, found)
        return found.adapter

    async def _load(self, base: ServedModel, entry: ModelEntry, version: str) -> FoundAdapter:
        try:
            adapter = await self._workers.run_apart(partial(_read, base, entry), "adapting")
        except (DunnockError, OSError) as error:
            _log.error("%s did not load: %s", entry.name, error)
            cause = base.entry.without_paths(entry.without_paths(str(error)))
            why = f"{entry.name} did not load: {cause}"
            raise ApiError(500, "load_failed", why, "model") from None
        self._residents.add_adapter(base, entry.name, found := FoundAdapter(adapter, version))
        _log.info("loaded %s beside %s", entry.name, base.name)
        return found


def _current(base: ServedModel, entry: ModelEntry, version: str) -> FoundAdapter | None:
    found = base.found_adapters.get(entry.name)
    return found if found and found.version == version else None


def _read(base: ServedModel, entry: ModelEntry) -> Adapter:
    return load_adapter(base.llm.model, open_adapter(entry.source))


def _release(found: FoundAdapter) -> None:
    found.users -= 1
