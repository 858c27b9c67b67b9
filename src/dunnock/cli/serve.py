"""`dunnock serve`"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from dunnock.cli.options import (
    KEY_VARIABLE,
    ConfigFile,
    Flags,
    LlmFlags,
    ModelFolders,
    PoolerJson,
    RayFlags,
    flag,
)
from dunnock.cli.parameters import Argument, Option
from dunnock.errors import InvalidRequest


@dataclass(frozen=True)
class ServerFlags(Flags):
    host: str | None = flag("The address; 127.0.0.1 by default.")
    port: int | None = flag("8000 by default; 0 takes a free one.")
    api_key: str | None = flag(f"Guards every route but /health. Or set {KEY_VARIABLE}.")
    allowed_hosts: list[str] | None = flag(
        "Accept this Host header. Repeatable.", "--allowed-host", metavar="NAME"
    )
    cors_origins: list[str] | None = flag(
        "Let this site's pages call. Repeatable.", "--cors-origin", metavar="URL"
    )
    max_body_bytes: int | None = flag("The largest body; 4 MiB by default, or 64 with images.")
    drain_seconds: int | None = flag(
        "The time that requests get to finish on SIGTERM; 30 by default."
    )
    strict: bool | None = flag("Refuse a request that would get a warning.", "--strict")
    stream_tool_calls: bool | None = flag(
        "In chat, stream a call as it is written, not whole.", "--stream-tool-calls"
    )
    allow_pull: bool | None = flag("Let clients download and delete models.", "--allow-pull")


@dataclass(frozen=True)
class ServedFlags(LlmFlags):
    max_queue_size: int | None = flag("The most requests that wait for a model; 1024 by default.")
    truncate: bool | None = flag("On the pooling routes, cut over-long inputs.", "--truncate")


def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL...",
            help="A model source, or NAME=SOURCE to give it a name. With none, every model on "
            "this machine is offered, and loaded on demand.",
        ),
    ] = None,
    *,
    config: ConfigFile = None,
    on_demand: Annotated[
        bool, Option("--on-demand", help="Offer every other model too, beside those named.")
    ] = False,
    models_dir: ModelFolders = None,
    keep_alive: Annotated[
        str | None,
        Option(metavar="TIME", help="How long an idle model stays: 5m by default, -1 for ever."),
    ] = None,
    max_memory_gb: Annotated[
        float | None, Option(help="One budget for all models' weights and caches.")
    ] = None,
    pooler_config: PoolerJson = None,
    server: ServerFlags,
    cluster: RayFlags,
    flags: ServedFlags,
) -> None:
    """Serve models over HTTP, to OpenAI's, Ollama's and Anthropic's clients."""
    from dunnock.checks import gigabytes
    from dunnock.library.catalog import Catalog
    from dunnock.library.config import config_tables, model_entries
    from dunnock.pooling.config import read_config
    from dunnock.server import running
    from dunnock.server.durations import seconds_of
    from dunnock.server.models import Models, load_models
    from dunnock.server.on_demand import OnDemandModels
    from dunnock.server.settings import ServerSettings

    # An empty variable is refused, since treating it as unset would leave the server open.
    settings = ServerSettings(**{"api_key": os.environ.get(KEY_VARIABLE), **server.given()})
    tables, options = config_tables(config), flags.given()
    adapters = options.pop("adapters", None)  # unlike the other flags, it is for one model
    wants_others = bool(models_dir or keep_alive is not None or server.allow_pull)
    if wants_others and models and not on_demand:
        raise InvalidRequest(
            "beside a model, --models-dir, --keep-alive and --allow-pull need --on-demand"
        )
    on_demand = on_demand or wants_others or not (models or (config and tables))
    shared = None if pooler_config is None else read_config(pooler_config)
    entries = model_entries(
        models or (), options, tables, all_tables=bool(config) and not on_demand
    )
    if flags.mmproj is not None and (on_demand or len(entries) > 1):
        raise InvalidRequest("--mmproj is for one model; with several, set mmproj in --config")
    if adapters:
        if len(entries) != 1:
            raise InvalidRequest(
                "--adapter is for one named model; with several, set adapters in --config"
            )
        own = entries[0].checked().adapters
        entries = [
            replace(entries[0], options={**entries[0].options, "adapters": {**own, **adapters}})
        ]
    entries = [replace(entry, shared_pooler_config=shared) for entry in entries]
    load: Callable[[], Models] = partial(load_models, entries)
    if on_demand or max_memory_gb is not None:
        if cluster.ray is not None:
            raise InvalidRequest(
                "with --ray, name the models; --on-demand and --max-memory-gb are for one machine"
            )
        catalog = Catalog(tables, models_dir or (), options, shared) if on_demand else None
        most = None if max_memory_gb is None else gigabytes("--max-memory-gb", max_memory_gb)
        seconds = seconds_of("--keep-alive", "5m" if keep_alive is None else keep_alive)
        load = partial(OnDemandModels, entries, catalog, most, seconds)
    logging.getLogger("dunnock.server").setLevel(logging.INFO)
    if cluster.ray is None:
        used = [entry.options for entry in entries] + [options] * on_demand
        running.serve(load, settings, {each.get("backend", "cpu") for each in used})
        return
    from dunnock.jobs.cluster import joined

    with (
        running.bind(settings) as listener,
        joined(cluster.ray, cluster.replicas, flags.given()) as placement,
    ):
        from dunnock.jobs.ray_serve import serve_replicas

        serve_replicas(entries, settings, listener, placement)
