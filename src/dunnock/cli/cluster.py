"""The flags that move a command to a Ray cluster."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from dunnock.cli.options import Flags
from dunnock.errors import InvalidRequest


@dataclass(frozen=True)
class RayFlags(Flags):
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT or auto.")
    ] = None
    replicas: Annotated[
        int | None, Option(help="The number of engines on Ray; one for each node by default.")
    ] = None

    def __post_init__(self) -> None:
        if self.ray is None and self.replicas is not None:
            raise InvalidRequest("--replicas needs --ray")
