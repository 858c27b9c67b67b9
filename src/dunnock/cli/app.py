"""The commands. Each is one file, which imports the engine only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import click

from dunnock.cli.console import BROKEN_PIPE, INTERRUPTED
from dunnock.cli.parameters import Command

_NAMES = "run chat serve embed batch bench perplexity info list pull rm ps quantize"


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _NAMES.split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> Command | None:
        if cmd_name not in self.list_commands(ctx):
            self.commands = {name: _command(name) for name in _NAMES.split()}  # for a suggestion
            return None
        return _command(cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _quiet_interrupt(ctx):  # the help imports every command
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        with _quiet_interrupt(ctx):
            super().invoke(ctx)


@contextmanager
def _quiet_interrupt(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:  # Click would print a message, and exit with 1
        ctx.exit(INTERRUPTED)
    except BrokenPipeError:  # Click would exit with 1
        ctx.exit(BROKEN_PIPE)


def _command(name: str) -> Command:
    module = import_module(f"dunnock.cli.{name}")
    return Command(name, getattr(module, "list_models" if name == "list" else name))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name="dunnock", message="dunnock %(version)s", help="Show the version."
)
def app() -> None:
    """Fast inference for open language models, in pure Python."""
