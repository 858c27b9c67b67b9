"""`dunnock ps`"""

import json
import os
from datetime import UTC, datetime
from typing import Annotated, Any

from dunnock.cli.console import print_table
from dunnock.cli.options import KEY_VARIABLE
from dunnock.cli.parameters import Option
from dunnock.errors import InvalidRequest

_TIMEOUT_SECONDS = 30
_YEAR = 365 * 86400


def ps(
    host: Annotated[str, Option(help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The server's port.")] = 8000,
    api_key: Annotated[str | None, Option(help=f"Or set {KEY_VARIABLE}.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False,
) -> None:
    """Show the models that a server has loaded."""
    from http.client import HTTPConnection, HTTPException

    key, where = api_key or os.environ.get(KEY_VARIABLE), f"{host} port {port}"
    try:
        connection = HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
        connection.request(
            "GET", "/api/ps", headers={"Authorization": f"Bearer {key}"} if key else {}
        )
        with connection.getresponse() as reply:
            if reply.status == 401:
                raise InvalidRequest(f"the server at {where} needs its key: give --api-key")
            models = json.load(reply)["models"]
        rows = list(map(_row, models))
    except InvalidRequest:
        raise
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "that is not dunnock's reply"
        raise InvalidRequest(
            f"no server answers at {where} ({cause}); give --host or --port"
        ) from None
    if as_json:
        print(json.dumps(models))
    else:
        print_table(("NAME", "MEMORY", "CONTEXT", "UNLOADS"), *rows)


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    from rich.filesize import decimal

    seconds = max(
        0, (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    )
    soon = f"in {seconds:.0f} s" if seconds < 120 else f"in {seconds / 60:.0f} min"
    name = str(model["name"]).removesuffix(":latest")
    return (
        name,
        decimal(model["size"]),
        f"{model['context_length']:,}",
        soon if seconds < _YEAR else "never",
    )
