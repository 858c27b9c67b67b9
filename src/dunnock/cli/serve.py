"""`dunnock serve`"""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dunnock.cli.options import Flags, LlmFlags, PoolerJson, RayFlags, flag, with_flags

_KEY_VARIABLE = "DUNNOCK_API_KEY"


@dataclass(frozen=True)
class ServerFlags(Flags):
    host: str | None = flag("The address; 127.0.0.1 by default.")
    port: int | None = flag("8000 by default; 0 takes a free one.")
    api_key: str | None = flag(f"Guards every route but /health. Or set {_KEY_VARIABLE}.")
    allowed_hosts: list[str] | None = flag(
        "Accept this Host header. Repeatable.", "--allowed-host", metavar="NAME"
    )
    cors_origins: list[str] | None = flag(
        "Let this site's pages call. Repeatable.", "--cors-origin", metavar="URL"
    )
    max_body_bytes: int | None = flag("The largest body; 4 MiB by default.")
    drain_seconds: int | None = flag(
        "The time that requests get to finish on SIGTERM; 30 by default."
    )
    strict: bool | None = flag("Refuse a request that would get a warning.", "--strict")
    stream_tool_calls: bool | None = flag(
        "In chat, stream a call as it is written, not whole.", "--stream-tool-calls"
    )


@dataclass(frozen=True)
class ServedFlags(LlmFlags):
    max_queue_size: int | None = flag("The most requests that wait for a model; 1024 by default.")
    truncate: bool | None = flag("On the pooling routes, cut over-long inputs.", "--truncate")


@with_flags
def serve(
    models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL...", help="A model source, or NAME=SOURCE to give it a name."),
    ] = None,
    *,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="TOML, with a table of options for each model.")
    ] = None,
    pooler_config: PoolerJson = None,
    server: ServerFlags,
    cluster: RayFlags,
    flags: ServedFlags,
) -> None:
    """Serve models over HTTP, to any OpenAI client."""
    from dunnock.pooling.config import read_config
    from dunnock.server import running
    from dunnock.server.config import model_entries
    from dunnock.server.settings import ServerSettings

    # An empty variable is refused, since treating it as unset would leave the server open.
    settings = ServerSettings(**{"api_key": os.environ.get(_KEY_VARIABLE), **server.given()})
    entries = model_entries(models or (), flags.given(), config)
    if pooler_config is not None:
        shared = read_config(pooler_config)
        entries = [replace(entry, shared_pooler_config=shared) for entry in entries]
    logging.getLogger("dunnock.server").setLevel(logging.INFO)
    if cluster.ray is None:
        running.serve(entries, settings)
        return
    from dunnock.jobs.cluster import joined

    with (
        running.bind(settings) as listener,
        joined(cluster.ray, cluster.replicas, flags.given()) as placement,
    ):
        from dunnock.jobs.ray_serve import serve_replicas

        serve_replicas(entries, settings, listener, placement)
