"""The commands. Each is one file, which imports the engine only when it runs."""

from typing import Annotated

import typer

from dunnock.cli import (
    batch,
    bench,
    chat,
    embed,
    info,
    perplexity,
    ps,
    pull,
    quantize,
    rm,
    run,
    serve,
)
from dunnock.cli.list import list_models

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
    """Fast inference for open language models, in pure Python."""


app.command()(run.run)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(embed.embed)
app.command()(batch.batch)
app.command()(bench.bench)
app.command()(perplexity.perplexity)
app.command()(info.info)
app.command("list")(list_models)
app.command()(pull.pull)
app.command()(rm.rm)
app.command()(ps.ps)
app.command()(quantize.quantize)
