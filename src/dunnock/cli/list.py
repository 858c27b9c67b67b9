"""`dunnock list`"""

import json
from typing import Annotated

from dunnock.cli.console import notice, print_table
from dunnock.cli.options import ConfigFile, ModelFolders
from dunnock.cli.parameters import Option

_STORES = {"hub": "Hugging Face", "ollama": "Ollama", "folder": "folder", "": "config"}


def list_models(
    models_dir: ModelFolders = None,
    config: ConfigFile = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False,
) -> None:
    """List the models on this machine, and whether dunnock can run each."""
    from rich.filesize import decimal

    from dunnock.library.catalog import Catalog
    from dunnock.library.config import config_tables
    from dunnock.library.descriptions import describe
    from dunnock.progress import track

    entries = Catalog(config_tables(config), models_dir or ()).entries().values()
    models = [(entry, describe(entry)) for entry in track(entries, "Reading", len(entries))]
    if as_json:
        rows = [
            {"name": entry.name, "store": entry.store or "config", "size": about.size}
            | {"type": about.type, "tasks": about.tasks, "problem": about.problem or None}
            for entry, about in models
        ]
        print(json.dumps(rows))
    elif not models:
        notice("there are no models here yet; `dunnock pull org/repo` downloads one")
    else:
        print_table(
            ("NAME", "SIZE", "TYPE", "TASKS", "FROM", "RUNS"),
            *(
                (
                    entry.name,
                    decimal(about.size) if about.size else "-",
                    about.type or "-",
                    ",".join(about.tasks[: 1 if about.tasks[:1] == ["generate"] else None]) or "-",
                    _STORES[entry.store],
                    f"no: {about.problem}"
                    if about.problem
                    else "yes"
                    if about.size
                    else "not downloaded",
                )
                for entry, about in models
            ),
        )
