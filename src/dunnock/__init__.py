"""Fast inference for open language models, in pure Python."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dunnock.assistant import Answer, Assistant
    from dunnock.core.batch import Batch
    from dunnock.core.builder import ContextBuilder
    from dunnock.core.context import Context
    from dunnock.core.model import Model, ModelConfig
    from dunnock.engine.request import Priority
    from dunnock.engine.results import Completion, Delta
    from dunnock.engine.scheduler import Scheduler
    from dunnock.engine.status import BatchRequest, RequestState
    from dunnock.llm.asynchronous import AsyncLLM
    from dunnock.llm.blocking import LLM
    from dunnock.pooling.config import PoolerConfig
    from dunnock.sampling.params import SamplingParams
    from dunnock.text.tokenizer.tokenizer import Tokenizer
    from dunnock.text.tools.calls import ToolCall

from dunnock import errors as errors

__all__ = [
    "LLM",
    "Answer",
    "Assistant",
    "AsyncLLM",
    "Batch",
    "BatchRequest",
    "Completion",
    "Context",
    "ContextBuilder",
    "Delta",
    "Model",
    "ModelConfig",
    "PoolerConfig",
    "Priority",
    "RequestState",
    "SamplingParams",
    "Scheduler",
    "Tokenizer",
    "ToolCall",
]

# Each name is imported on first use, so that `dunnock --help` does not wait for NumPy.
_MODULES = {
    "LLM": "llm.blocking",
    "Answer": "assistant",
    "Assistant": "assistant",
    "AsyncLLM": "llm.asynchronous",
    "Batch": "core.batch",
    "BatchRequest": "engine.status",
    "Completion": "engine.results",
    "Context": "core.context",
    "ContextBuilder": "core.builder",
    "Delta": "engine.results",
    "Model": "core.model",
    "ModelConfig": "core.model",
    "PoolerConfig": "pooling.config",
    "Priority": "engine.request",
    "RequestState": "engine.status",
    "SamplingParams": "sampling.params",
    "Scheduler": "engine.scheduler",
    "Tokenizer": "text.tokenizer.tokenizer",
    "ToolCall": "text.tools.calls",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("dunnock")
        if name not in _MODULES:
            raise AttributeError(f"module 'dunnock' has no attribute {name!r}")
        return getattr(import_module(f"dunnock.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "errors"]
