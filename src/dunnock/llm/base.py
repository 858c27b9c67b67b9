"""What `LLM` and `AsyncLLM` share: all but the waiting."""

import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypedDict, cast

import numpy as np

from dunnock.checks import shown
from dunnock.core.context import Context
from dunnock.core.model import Model, Source
from dunnock.core.sequences import Adapter
from dunnock.engine.batcher import Batcher
from dunnock.engine.engine import Engine
from dunnock.engine.request import (
    Request,
    adapted,
    chat_request,
    checked_params,
    longest_sequence,
    prompt_requests,
)
from dunnock.engine.stats import SchedulerStats
from dunnock.errors import InvalidRequest
from dunnock.llm.adapting import checked_files, load_adapter, named_adapter
from dunnock.llm.conversations import are_many, map_conversations
from dunnock.llm.drafting import build_speculation
from dunnock.llm.options import checked_options
from dunnock.llm.persisting import build_disk_prefixes
from dunnock.llm.sizing import build_context
from dunnock.pooling.config import PoolerConfig
from dunnock.pooling.pooler import Pooler
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.image_parts import with_files_read
from dunnock.text.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
TemplateOptions = Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None


class Turn(TypedDict, total=False):
    """The options of `chat`, for its overloads."""

    tools: Tools
    tool_choice: ToolChoice
    parallel_tool_calls: bool | None
    chat_template_kwargs: TemplateOptions
    priority: int
    adapter: str | None


class BaseLLM:
    """`engine` and `pooler` are for the server and the commands, and are provisional."""

    def __init__(
        self,
        model: Source,
        *,
        backend: str = "cpu",
        device: str | None = None,
        precision: str = "auto",
        threads: int | None = None,
        max_model_len: int | None = None,
        max_concurrent: int = 16,
        max_queue_size: int | None = None,
        kv_cache_tokens: int | None = None,
        kv_type: str = "auto",
        speculate: str | None = "auto",
        draft_model: Source | None = None,
        pooler_config: PoolerConfig | Mapping[str, Any] | str | None = None,
        prefix_cache_dir: Source | None = None,
        prefix_cache_gb: float | None = None,
        mmproj: Source | None = None,
        max_image_tokens: int | None = None,
        adapters: Mapping[str, Source] | None = None,
    ) -> None:
        """Load a model. With `max_queue_size`, a call that finds no room raises `QueueFull`."""
        options = checked_options(locals())
        files = {name: checked_files(source) for name, source in options.adapters.items()}
        loaded, most = options.config.load(model), options.max_concurrent
        self._adapters = {name: load_adapter(loaded, each) for name, each in files.items()}
        context = build_context(loaded, most, options.kv_cache_tokens, kv_type)
        batcher = Batcher(context, most, options.max_queue_size)
        batcher.policy.speculation = build_speculation(context, options.speculate, draft_model)
        self._max_model_len = longest_sequence(context)
        self.pooler = new_pooler(context, options.pooler_config)
        batcher.policy.disk = build_disk_prefixes(context, options.cache_folder)
        self.engine = Engine(batcher)
        weakref.finalize(self, self.engine.stop)

    @property
    def model(self) -> Model:
        return cast(Model, self.engine.context.model)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._max_model_len

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model can do, its main task first."""
        return self.pooler.recipe.tasks

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        """Its keys are the names that a call's `adapter` takes. Its values are provisional."""
        return MappingProxyType(self._adapters)

    @property
    def pooler_config(self) -> PoolerConfig:
        """The config that was given, with the model's defaults filled in."""
        return self.pooler.config

    @property
    def failure(self) -> str | None:
        """Why the engine has died, if it has. Every call then raises `SchedulerError`."""
        return self.engine.failure

    def stats(self) -> SchedulerStats:
        return self.engine.batcher.stats()

    def _requests(
        self, prompts: object, params: Params, priority: int, adapter: str | None
    ) -> list[Request]:
        self.pooler.recipe.require(GENERATE, self.pooler.name)
        context, own = self.engine.context, named_adapter(self._adapters, adapter)
        return adapted(prompt_requests(context, _listed(prompts), params, priority), own)

    def _chat_requests(
        self, messages: Any, params: Params, priority: int, adapter: str | None, **turn: Any
    ) -> list[Request]:
        """A request for the conversation, or for each of a list. `turn` has a chat's options."""
        self.pooler.recipe.require(GENERATE, self.pooler.name)
        chosen = named_adapter(self._adapters, adapter)

        def request(conversation: Messages, own: object) -> Request:
            return chat_request(
                self.engine.context, conversation, one_answer(own), priority, **turn
            )

        if not are_many(messages):
            return adapted([request(with_files_read(messages), params)], chosen)
        given = params if isinstance(params, list | tuple) else [one_answer(params)] * len(messages)
        if len(given) != len(messages):
            why = f"there are {len(messages)} conversations, but {len(given)} params"
            raise InvalidRequest(why)
        return adapted(map_conversations(request, messages, given), chosen)

    def _request(
        self,
        prompt: Any,
        params: SamplingParams | None,
        priority: int,
        adapter: str | None,
        **turn: Any,
    ) -> list[Request]:
        """The one request of `stream`, as a list."""
        params = one_answer(params)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._chat_requests(prompt, params, priority, adapter, **turn)
        if given := [name for name, value in turn.items() if value is not None]:
            raise InvalidRequest(
                f"{given[0]} would need messages, not a raw prompt", param=given[0]
            )
        return self._requests([prompt], params, priority, adapter)


def new_pooler(context: Context, config: PoolerConfig) -> Pooler:
    model = context.model
    return Pooler(
        model.recipe,
        config,
        name=model.name,
        backend=model.config.backend,
        tokenizer=model.tokenizer,
        chat=model.chat_template,
        max_length=longest_sequence(context),
    )


def one_answer(given: object) -> SamplingParams:
    params = checked_params(given)
    if params.n != 1:
        raise InvalidRequest("chat and stream give one answer, so n must be 1", param="n")
    return params


def _listed(prompts: object) -> Sequence[object]:
    if isinstance(prompts, np.ndarray):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple | range):
        raise InvalidRequest(f"expected a prompt or a list of them, not {shown(prompts)}")
    return [prompts] if prompts and isinstance(prompts[0], int | np.integer) else prompts
