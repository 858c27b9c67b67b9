"""The released names and signatures, which can never break.

tests/released.txt records them. A release may add lines to it, and optional keyword-only
arguments to a line. Nothing else in it may change.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import dunnock
from dunnock import LLM, Assistant, AsyncLLM, Scheduler, errors
from dunnock.engine.stats import SchedulerStats
from dunnock.llm.pooling import CallOptions
from dunnock.pooling.entities import Entity
from dunnock.pooling.work import Classification, Ranked
from dunnock.sampling.logprobs import Logprob
from tests.contexts import load, new_context, tiny_folder

CONSTRUCTED = "LLM AsyncLLM Assistant ModelConfig PoolerConfig SamplingParams Scheduler"
RETURNED = (Classification, Entity, Logprob, Ranked, SchedulerStats)
# docs/reference/python.md names these as the only ones that are not promised.
PROVISIONAL = {
    "AsyncLLM": "engine pooler",
    "Context": "lock sequences",
    "Delta": "call_parts",
    "LLM": "engine pooler",
    "Model": "available_memory capabilities chat_template identity kv_bytes_per_token "
    "open_sequences recipe sampling_defaults state_bytes",
    "SamplingParams": "constraint",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members(kind, instance):
    if issubclass(kind, enum.Enum):
        return [f"{each.name} = {each.value!r}" for each in kind]
    names = {*dir(kind), *getattr(instance, "__dict__", ())}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    names -= set(PROVISIONAL.get(kind.__name__, "").split())
    lines = []
    for name in sorted(name for name in names if not name.startswith("_")):
        if inspect.isfunction(member := getattr(kind, name, None)):
            waits = inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            name += signature(member) + " async" * waits
        lines.append(name)
    return lines


def surface():
    context = new_context(load())
    with LLM(tiny_folder(), backend="reference") as llm:
        twin = AsyncLLM(tiny_folder(), backend="reference")
        made = (llm, twin, Assistant(llm), context, context.new_batch(), Scheduler(context))
        instances = {type(each): each for each in (*made, llm.tokenizer)}
    for kind in (*(getattr(dunnock, name) for name in sorted(dunnock.__all__)), *RETURNED):
        name = kind.__name__
        yield name + signature(kind) if name in CONSTRUCTED.split() else name
        yield from (f"{name}.{line}" for line in members(kind, instances.get(kind)))
    yield f"The options of pooling calls: {', '.join(sorted(CallOptions.__annotations__))}"
    for name in sorted(errors.__all__):
        bases = (base.__name__ for base in getattr(errors, name).__mro__[1:-2])
        yield f"errors.{name} < {', '.join(base for base in bases if not base.startswith('_'))}"


def test_the_public_surface_is_the_released_one():
    assert list(surface()) == Path(__file__).with_name("released.txt").read_text().splitlines()


def test_the_manual_names_all_that_is_provisional():
    page = (Path(__file__).parents[1] / "docs" / "reference" / "python.md").read_text()
    section = page.partition("## What is promised")[2]
    assert all(f"`{name}`" in section for names in PROVISIONAL.values() for name in names.split())
