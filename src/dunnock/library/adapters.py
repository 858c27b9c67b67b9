"""Adapters as models of their own, each with the `parent` whose weights it shares."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dunnock.errors import DunnockError, InvalidRequest
from dunnock.formats import hub
from dunnock.formats.adapters import is_adapter, read_adapter
from dunnock.formats.hub_source import HubSource
from dunnock.library.entries import ModelEntry
from dunnock.library.finding import matching

# What a GGUF's name adds to that of the model which it was made from.
_GGUF_WORDS = re.compile(r"([-_.]gguf|[-_.:](ud-)?([it]?q[1-8]_\w+|b?f16|f32|mxfp4\w*)|:latest)+$")


def with_named_adapters(entries: Iterable[ModelEntry]) -> dict[str, ModelEntry]:
    """By name. Each model is followed by those of its option `adapters`."""
    models = {entry.name: entry for entry in entries}
    found: dict[str, ModelEntry] = {}
    for parent in models.values():
        found.setdefault(parent.name, parent)
        for name, source in (parent.options.get("adapters") or {}).items():
            # A model that was only found on the machine gives way, as it does to a table.
            rival = found.get(name) or models.get(name)
            if rival and not rival.store:
                raise InvalidRequest(f"{parent.name} has an adapter {name}, and that name is taken")
            found[name] = ModelEntry(name, os.fspath(source), parent=parent)
    return found


def with_parents(entries: Mapping[str, ModelEntry], offered: ModelEntry) -> dict[str, ModelEntry]:
    """Give each adapter that was found on the machine the model that it runs on, if there is one.

    A base that lies outside the stores joins the entries, with the options of `offered`.
    """
    # One whose table gives it options of its own is loaded as a whole model.
    bases = {n: _base_of(e) if e.options == offered.options else None for n, e in entries.items()}
    models = [entries[name] for name, base in bases.items() if base is None]
    models = [each for each in models if not each.parent]
    found = dict(entries)
    for name, base in bases.items():
        if base is None:
            continue
        parent = _named_parent(base, models) if base else _only_parent(entries[name], models)
        if parent is None and os.path.lexists(base) and not matching(Path(base).name, found):
            parent = replace(offered, name=Path(base).name, source=base, store="folder")
            found[parent.name] = parent
            models.append(parent)
        found[name] = replace(entries[name], parent=parent)
    return found


def _base_of(entry: ModelEntry) -> str | None:
    """None if it is no adapter that was found, and nothing if it does not name its base."""
    try:
        if entry.store in ("folder", "hub") and is_adapter(path := Path(entry.source)):
            return read_adapter(entry.name, path, weights=False).base
    except (DunnockError, OSError):  # its description says what is wrong
        return ""
    return None


def _named_parent(base: str, models: Sequence[ModelEntry]) -> ModelEntry | None:
    """The base itself, or a GGUF or a copy of it. The user's own models come before the Hub's."""
    place, is_path = _place(base), os.path.lexists(base)

    def distance(model: ModelEntry) -> int | None:
        is_cached = model.store in ("hub", "ollama")
        if place is not None and _place(model.source) == place:
            return 2 * is_cached
        names = model.name, model.source
        is_gguf = model.source.lower().endswith(".gguf")
        if _short(base) in map(_short, names) and (is_gguf or not is_path):
            return 2 * is_cached + 1
        return None

    ranked = [(rank, i) for i, each in enumerate(models) if (rank := distance(each)) is not None]
    return models[min(ranked)[1]] if ranked else None


def _only_parent(adapter: ModelEntry, models: Sequence[ModelEntry]) -> ModelEntry | None:
    """The only model in the adapter's folder, or else the only one that the user has named."""
    folder = Path(adapter.source).parent
    beside = [each for each in models if Path(each.source).parent == folder]
    named = [each for each in models if not each.store]
    return next((choices[0] for choices in (beside, named) if len(choices) == 1), None)


def _place(source: str) -> Path | None:
    if os.path.lexists(source):
        return Path(source).resolve()
    path = (remote := HubSource.parse(source)) and hub.cached(remote)
    return path.resolve() if path else None


def _short(name: str) -> str:
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1].partition("@")[0]
    return _GGUF_WORDS.sub("", last.lower())
