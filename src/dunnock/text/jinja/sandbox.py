"""Jinja as transformers sets it up, for templates that are not trusted.

Jinja's sandbox keeps a template away from Python's objects and from files. On top of that, every
step that can repeat or can make a larger value reports to the render's `RenderBudget`.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from dunnock.errors import BadModel, InvalidRequest
from dunnock.text.jinja.budget import RenderBudget, forecast_call, forecast_operator

MAX_SOURCE_LENGTH = 100_000

# Their cost is hard to foresee, and chat templates have no use for them.
_BARRED_FILTERS = ("pprint", "random", "striptags", "urlize", "wordwrap")
_BARRED_METHODS = frozenset(("encode", "format_map", "to_bytes", "from_bytes", "translate"))

_budget: ContextVar[RenderBudget] = ContextVar("budget")


class Template:
    """A compiled chat template. Threads may share it."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_LENGTH:
            raise BadModel(f"the chat template has over {MAX_SOURCE_LENGTH} characters")
        environment = _environment()
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise BadModel(
                f"the chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise BadModel(f"the chat template cannot be compiled: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """The template's text. Whatever stops it is an `InvalidRequest` that gives the reason."""
        budget = RenderBudget(variables)
        previous = _budget.set(budget)
        try:
            text = self._template.render(variables)
            budget.require(len(text))
            text.encode()
        except InvalidRequest:
            raise
        except Exception as error:  # the template is a program, and can fail in any way
            reason = f"{type(error).__name__}: {str(error)[:500]}"
            raise InvalidRequest(f"the chat template failed: {reason}", param="messages") from None
        finally:
            _budget.reset(previous)
        return text


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _BARRED_METHODS and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().tick()  # a filter may follow a path of any length for each item
        return super().getitem(obj, argument)

    def call_test(self, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        _budget.get().tick()  # `select` may try every item before it yields one
        return super().call_test(name, value, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        forecast_operator(budget, operator, left, right)
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        given = {key: value for key, value in kwargs.items() if not key.endswith("_vars")}
        name = getattr(method, "__name__", "")
        args = tuple(map(_listed, args))
        forecast_call(budget, name, getattr(method, "__self__", None), args, given)
        return budget.charge(super().call(context, function, *args, **kwargs))


class _Metering(NodeTransformer):
    """Routes through the budget what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_steps", node.iter)
            case nodes.Output():
                node.nodes = [_through("_text", child) for child in node.nodes]
            case nodes.Concat():
                parts = _through("_value", nodes.List(node.nodes, lineno=node.lineno))
                return _through("join", parts)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_slice", node)
            case nodes.Tuple(ctx="load") | nodes.List() | nodes.Dict():
                return _through("_value", node)
            case nodes.Compare() | nodes.Test():
                return _through("_value", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    # It can change after it was measured, so it must not print what it holds.
    def __repr__(self) -> str:
        return "<Namespace>"


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.tick()
        yield item


def _listed(value: Any) -> Any:
    """A filter's lazy result as a list, which has a size. Any other value stays as it is."""
    is_lazy = isinstance(value, GeneratorType)
    return _budget.get().charge(list(value)) if is_lazy else value


def _text(value: Any) -> str:
    budget = _budget.get()
    return budget.charge(str(budget.charge(value)))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skip = hasattr(function, "jinja_pass_arg")  # then Jinja's context comes before the subject

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()  # fails while compiling, which keeps Jinja from folding constants
        subject, rest = _listed(args[skip]), args[skip + 1 :]
        forecast_call(budget, f"|{name}", subject, rest, kwargs)
        result = function(*args[:skip], subject, *rest, **kwargs)
        return _steps(result) if isinstance(result, Iterator) else budget.charge(result)

    return call


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    return "".join(map(_budget.get().charge, encoder.iterencode(value)))


def _raise_exception(message: object) -> NoReturn:
    reason = str(message)[:500]
    raise InvalidRequest(f"the chat template refuses these messages: {reason}", param="messages")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


@functools.cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_Generation, loopcontrols],
    )
    filters = {**environment.filters, "tojson": _tojson}
    environment.filters = {
        **{name: _metered(name, f) for name, f in filters.items() if name not in _BARRED_FILTERS},
        "_slice": lambda value: _budget.get().charge_slice(value),
        "_steps": _steps,
        "_text": _text,
        "_value": lambda value: _budget.get().charge(value),
    }
    # Jinja's own apply `%` to anything, and on a string that pads.
    environment.tests |= {
        "divisibleby": lambda value, num: +value % num == 0,
        "even": lambda value: +value % 2 == 0,
        "odd": lambda value: +value % 2 == 1,
    }
    environment.globals = {
        **{name: environment.globals[name] for name in ("cycler", "joiner", "range")},
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
    }
    return environment
