"""The `dunnock` command. Each command is one file, which imports the engine only when it runs."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from dunnock.cli import batch, bench, chat, embed, info, perplexity, pull, quantize, run, serve
from dunnock.cli.console import notice
from dunnock.errors import DunnockError

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for those two signals

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dunnock {version('dunnock')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fast inference for small language models, in pure Python."""


app.command()(run.run)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(embed.embed)
app.command()(batch.batch)
app.command()(bench.bench)
app.command()(perplexity.perplexity)
app.command()(info.info)
app.command()(pull.pull)
app.command()(quantize.quantize)


def main() -> None:
    """Run a command, and turn a user's mistake into one message and a non-zero exit."""
    if sys.stdout is None:
        _fail("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot
    notices = logging.StreamHandler()
    notices.setFormatter(logging.Formatter("dunnock: %(message)s"))
    logging.getLogger("dunnock").addHandler(notices)
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *place: notice(str(message))
                app(prog_name="dunnock")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes standard output again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE)
    except (DunnockError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory")


def _fail(message: str) -> NoReturn:
    print(f"dunnock: error: {message}", file=sys.stderr)
    sys.exit(1)
