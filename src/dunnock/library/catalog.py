"""Every model that can be asked for by name: those found, under the config file's tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dunnock.library.adapters import with_named_adapters, with_parents
from dunnock.library.config import Tables
from dunnock.library.entries import ModelEntry
from dunnock.library.finding import check_folders, entry_named, found_models, without_twins
from dunnock.pooling.config import PoolerConfig


@dataclass(frozen=True)
class Catalog:
    tables: Tables = field(default_factory=dict)
    folders: Sequence[Path] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)  # options for every model
    pooler_config: PoolerConfig | None = None  # for every pooling model

    def __post_init__(self) -> None:
        check_folders(self.folders)
        for name, table in {"every model": {}, **self.tables}.items():
            ModelEntry(name, name, {**self.flags, **table}).checked()
        with_named_adapters(ModelEntry(name, name, table) for name, table in self.tables.items())

    def entries(self, pinned: Sequence[ModelEntry] = ()) -> dict[str, ModelEntry]:
        """By name, as the disks have them now. `pinned` come first, and then the tables'."""
        found, entries = found_models(self.folders), []
        in_folders = {name: entry for name, entry in found.items() if entry.store == "folder"}
        for name, table in self.tables.items():
            if (source := table.get("source")) is None:
                entry = entry_named(name, found) or ModelEntry(name, name)
            else:  # it means what it does to `dunnock run`, unless it is a name in a folder
                is_listed = source in in_folders and not os.path.lexists(source)
                entry = ModelEntry(name, in_folders[source].source if is_listed else source)
            entries.append(self._with_options(entry, table))
        entries += [self._with_options(each, {}) for each in found.values()]
        listed = with_named_adapters(without_twins([*pinned, *entries]).values())
        return with_parents(listed, self._with_options(ModelEntry("", ""), {}))

    def _with_options(self, entry: ModelEntry, table: Mapping[str, Any]) -> ModelEntry:
        own = {key: value for key, value in table.items() if key != "source"}
        return replace(
            entry,
            options={**self.flags, **own},
            shared=frozenset(self.flags.keys() - own.keys()),
            shared_pooler_config=self.pooler_config,
        )
