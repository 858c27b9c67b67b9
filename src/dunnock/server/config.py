"""Which models to serve, from the command line and a TOML file with a table for each."""

import inspect
import os
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.server.models import ModelEntry

MAX_CONFIG_BYTES = 2**20
_KEYS = ("source", "truncate", *list(inspect.signature(AsyncLLM).parameters)[1:])


def model_entries(
    arguments: Sequence[str], flags: Mapping[str, Any], config: Path | None = None
) -> list[ModelEntry]:
    """The models in order. `flags` are options for all of them, and a model's table wins."""
    entries: dict[str, ModelEntry] = {}
    own: defaultdict[str, set[str]] = defaultdict(set)  # the options in each model's table
    for argument in arguments:
        name, source = _name_and_source(argument)
        if name in entries:
            raise InvalidRequest(f"two models are named {name}; tell them apart with NAME=SOURCE")
        entries[name] = ModelEntry(name, source, flags)
    for name, table in ({} if config is None else _read_tables(config)).items():
        source = table.pop("source", None)
        if name in entries and source not in (None, entries[name].source):
            raise InvalidRequest(f"{config} and the command line give {name} different sources")
        if name not in entries and source is None and arguments:
            raise InvalidRequest(
                f"{config}: [{name}] has no source, and the command line names only "
                + ", ".join(entries)
            )
        entry = entries.get(name) or ModelEntry(name, source or name)
        entries[name] = replace(entry, options={**flags, **table})
        own[name].update(table)
    if not entries:
        raise InvalidRequest("name a model to serve, on the command line or in a --config file")
    if len(entries) > 1:
        return [
            replace(each, shared=frozenset(flags) - own[name]) for name, each in entries.items()
        ]
    return list(entries.values())


def _name_and_source(argument: str) -> tuple[str, str]:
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
