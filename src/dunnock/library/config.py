"""Models as the command line and the config file name them. The file has a table for each."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.library.entries import LLM_DEFAULTS, SAMPLING_KEYS, TEXT_KEYS, ModelEntry
from dunnock.library.finding import matching

Tables = Mapping[str, Mapping[str, Any]]

MAX_CONFIG_BYTES = 2**20
_KEYS = ("source", *TEXT_KEYS, *SAMPLING_KEYS, "truncate", *LLM_DEFAULTS)
_VARIABLE = "DUNNOCK_CONFIG"


def config_tables(path: Path | None) -> Tables:
    """The tables of that file, or else of the user's own, if there is one."""
    if path := path or (Path(os.environ[_VARIABLE]) if os.environ.get(_VARIABLE) else None):
        return _read_tables(path)
    usual = platformdirs.user_config_path("dunnock", appauthor=False) / "models.toml"
    return _read_tables(usual) if os.path.exists(usual) else {}  # noqa: PTH110 (it never raises)


def named_entry(name: str, tables: Tables) -> ModelEntry:
    """A model source or a table's name, with the options of its table."""
    key = name if os.path.lexists(name) else matching(name, tables)  # a file is not a table's twin
    table = dict(tables.get(key or "", {}))
    return ModelEntry(name, table.pop("source", name), table)


def model_entries(
    arguments: Sequence[str], flags: Mapping[str, Any], tables: Tables, *, all_tables: bool
) -> list[ModelEntry]:
    """The models to load at the start, in order: the arguments, and perhaps every other table.

    `flags` are options for all of them, and a model's table wins.
    """
    entries: dict[str, ModelEntry] = {}
    for argument in arguments:
        name, source = name_and_source(argument)
        if name in entries:
            raise InvalidRequest(f"two models are named {name}; tell them apart with NAME=SOURCE")
        entry = named_entry(source, tables) if not all_tables else ModelEntry(name, source)
        table = dict(tables.get(name, {}))
        if (own := table.pop("source", entry.source)) != entry.source and name != source:
            raise InvalidRequest(f"the config and the command line give {name} different sources")
        entries[name] = ModelEntry(name, own, {**entry.options, **table})
    for name in [name for name in tables if name not in entries] if all_tables else ():
        if arguments and "source" not in tables[name]:
            raise InvalidRequest(
                f"the config's [{name}] has no source, and the command line names only "
                + ", ".join(entries)
            )
        entries[name] = named_entry(name, tables)
    shared = frozenset(flags if len(entries) > 1 else ())
    return [
        replace(entry, options={**flags, **entry.options}, shared=shared - entry.options.keys())
        for entry in entries.values()
    ]


def name_and_source(argument: str) -> tuple[str, str]:
    name, equals, source = argument.partition("=")
    is_address = "/" in name and "?" in name  # as in org/repo/resolve/main/a.gguf?download=true
    if not equals or is_address or os.path.exists(argument):  # noqa: PTH110 (it never raises)
        return argument, argument
    if not name or not source:
        raise InvalidRequest(f"expected SOURCE or NAME=SOURCE, not {argument!r}")
    return name, source


def _read_tables(path: Path) -> dict[str, dict[str, Any]]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidRequest(f"{path} is over the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid TOML in UTF-8: {error}") from None
    return {name: _options(table, name, path) for name, table in document.items()}


def _options(table: object, name: str, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidRequest(f"{path}: {name} must be inside a model's table, such as [my-model]")
    options: dict[str, Any] = {}
    for given, value in table.items():
        key = given.lower().replace("-", "_")
        if key not in _KEYS:
            hint = f'a name with a dot needs quotes, as in ["{name}.{given}"]'
            hint = hint if isinstance(value, dict) else f"the options are {', '.join(_KEYS)}"
            raise InvalidRequest(f"{path}: [{name}] has the unknown option {given}; {hint}")
        if key in options:
            raise InvalidRequest(f"{path}: [{name}] sets {key} twice")
        options[key] = value
    if not isinstance(source := options.get("source", name), str) or not source:
        raise InvalidRequest(f"{path}: [{name}] needs a source in quotes, not {shown(source)}")
    return options
