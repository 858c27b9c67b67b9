"""Making a Click command from a function's annotations.

Typer reads the same notation, but with the Pydantic that it imports, it adds a tenth of a second to
every start.
"""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import click
from click.core import ParameterSource

_REQUIRED = inspect.Parameter.empty


class Option:
    """Goes in `Annotated`, or is a field's default. Without `names`, it is named as that is."""

    def __init__(
        self,
        *names: str,
        help: str,
        metavar: str | None = None,
        min: int | None = None,
        max: int | None = None,
    ) -> None:
        self.names, self.help, self.metavar, self.min, self.max = names, help, metavar, min, max


class Argument(Option):
    """One that is given by its position."""


class Command(click.Command):
    """Calls `function`. A parameter that is a dataclass stands for an option for each field."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        super().__init__(name, help=function.__doc__)
        self._function = function
        self._groups: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._arguments: list[tuple[str, str]] = []  # as the help shows them
        for own in inspect.signature(function).parameters.values():
            if is_dataclass(own.annotation):
                self._groups[own.name] = own.annotation
                for each in fields(own.annotation):
                    self._add(each.name, each.type, each.default, default=None)
            else:
                self._add(own.name, *get_args(own.annotation), default=own.default)

    def invoke(self, ctx: click.Context) -> None:
        values = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in ctx.params.items()
            if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE and value != ()
        }
        values = self._defaults | values
        for name, group in self._groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        self._function(**values)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        if self._arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self._arguments)

    def _add(self, name: str, kind: Any, option: Any, *, default: Any) -> None:
        self._defaults[name] = default
        kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind  # the other is None
        if is_list := get_origin(kind) is list:
            [kind] = get_args(kind)
        if kind is Path:
            kind = click.Path(path_type=Path)
        elif option.min is not None:
            kind = click.IntRange(option.min, option.max)
        settings = {"type": kind, "required": default is _REQUIRED, "metavar": option.metavar}
        if isinstance(option, Argument):
            self._arguments.append((option.metavar or "", option.help))
            if default is not _REQUIRED:
                settings["metavar"] = f"[{option.metavar}]"
            self.params.append(click.Argument([name], nargs=-1 if is_list else 1, **settings))
            return
        if kind is bool:
            settings = {"is_flag": True}
        elif default not in (None, _REQUIRED):
            settings |= {"default": default, "show_default": True}
        names = [*(option.names or [f"--{name.replace('_', '-')}"]), name]
        self.params.append(click.Option(names, help=option.help, multiple=is_list, **settings))
