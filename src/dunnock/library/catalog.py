"""Every model that can be asked for by name: those found, under the config file's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dunnock.library.config import Tables
from dunnock.library.entries import ModelEntry
from dunnock.library.finding import check_folders, found_models, matching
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

    def entries(self) -> dict[str, ModelEntry]:
        """By name, as the disks have them now. The tables' come first."""
        found, entries = found_models(self.folders), {}
        for name, table in self.tables.items():
            source = table.get("source", name)
            entry = found.get(matching(source, found) or "") or ModelEntry(name, source)
            entry = replace(entry, name=name, store="") if "source" in table else entry
            entries[entry.name] = self._with_options(entry, table)
        others = (entry for name, entry in found.items() if name not in entries)
        return entries | {entry.name: self._with_options(entry, {}) for entry in others}

    def _with_options(self, entry: ModelEntry, table: Mapping[str, Any]) -> ModelEntry:
        own = {key: value for key, value in table.items() if key != "source"}
        return replace(
            entry,
            options={**self.flags, **own},
            shared=frozenset(self.flags.keys() - own.keys()),
            shared_pooler_config=self.pooler_config,
        )
