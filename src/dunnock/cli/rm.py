"""`dunnock rm`"""

import sys
from typing import Annotated

from dunnock.cli.console import notice, piped_lines
from dunnock.cli.parameters import Argument, Option
from dunnock.errors import InvalidRequest


def rm(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="As `dunnock list` names it.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Remove models from the Hugging Face cache, which other programs share."""
    from rich.filesize import decimal

    from dunnock.library.removing import plan_removal

    removals = dict.fromkeys(map(plan_removal, models))
    if not yes:
        listed = ", ".join(f"{each.name} ({decimal(each.size())})" for each in removals)
        question = f"Remove {listed} from the Hugging Face cache? [y/N] "
        print(question, end="", file=sys.stderr, flush=True)
        if next(piped_lines(), "").strip().lower() not in ("y", "yes"):
            raise InvalidRequest("nothing was removed; answer y, or give --yes")
    for removal in removals:
        notice(f"removed {removal.name}, which frees {decimal(removal.execute())}")
