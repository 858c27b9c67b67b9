"""Running the `dunnock` command on a tiny model."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from dunnock.cli import main
from tests.contexts import tiny_folder


class Result(NamedTuple):
    code: int
    out: str
    err: str


def arguments(command, *rest):
    return [command, str(tiny_folder()), "--backend", "reference", *map(str, rest)]


def dunnock(command, *rest, **options):
    return typed(*arguments(command, *rest), **options)


def typed(*words, stdin=b"", terminal=False):
    """The command with just these arguments."""
    out, err = io.StringIO(), io.StringIO()
    out.isatty = lambda: terminal
    with (
        patch.object(sys, "argv", ["dunnock", *map(str, words)]),
        patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        patch.object(logging.getLogger("dunnock"), "handlers", []),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code
    return Result(code, out.getvalue(), err.getvalue())
