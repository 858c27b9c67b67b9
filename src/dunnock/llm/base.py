"""What `LLM` and `AsyncLLM` share: all but the waiting."""

import atexit
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.checks import one_of, shown, whole
from dunnock.core.builder import KV_TYPES, MOST_SEQUENCES
from dunnock.core.config import ModelConfig, Source
from dunnock.core.model import Model
from dunnock.engine.generation import checked, checked_params, checked_priority
from dunnock.engine.hosted import HostedScheduler
from dunnock.engine.stats import SchedulerStats
from dunnock.engine.thread import Engine
from dunnock.errors import InvalidRequest
from dunnock.llm.call import Call
from dunnock.llm.drafting import build_drafter, checked_speculate
from dunnock.llm.sizing import build_context
from dunnock.pooling.config import PoolerConfig, read_config
from dunnock.pooling.pooler import Pooler
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.sampling.prepared import prepared
from dunnock.text.chat.prompting import next_turn
from dunnock.text.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
TemplateOptions = Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _stop_engines() -> None:
    """A kernel must not be running while the interpreter frees its memory."""
    for engine in list(_engines):
        engine.stop()
        engine.join()


class BaseLLM:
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
    ) -> None:
        """Load a model. With `max_queue_size`, a call that finds no room raises `QueueFull`."""
        config = ModelConfig(
            backend=backend,
            device=device,
            precision=precision,
            threads=threads,
            max_model_len=max_model_len,
        )
        # Checked before the slow part.
        max_concurrent = whole("max_concurrent", max_concurrent, 1, MOST_SEQUENCES, InvalidRequest)
        queue = sys.maxsize if max_queue_size is None else max_queue_size
        queue = whole("max_queue_size", queue, 1, None, InvalidRequest)
        if kv_cache_tokens is not None:
            kv_cache_tokens = whole(
                "kv_cache_tokens", kv_cache_tokens, 1, 2**31 - 1, InvalidRequest
            )
        one_of("kv_type", kv_type, KV_TYPES, InvalidRequest)
        speculate = checked_speculate(speculate, draft_model)
        pooler_config = read_config(pooler_config)

        context = build_context(config.load(model), max_concurrent, kv_cache_tokens, kv_type)
        scheduler = HostedScheduler(context, max_concurrent=max_concurrent, max_queue_size=queue)
        scheduler.draft_with(build_drafter(context, speculate, draft_model))
        self._max_model_len = scheduler.max_model_len
        self._pooler = self._new_pooler(context.model, pooler_config)
        self._engine = Engine(scheduler)
        _engines.add(self._engine)
        weakref.finalize(self, self._engine.stop)

    @property
    def model(self) -> Model:
        return self._engine.live_scheduler().context.model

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
        return self._pooler.recipe.tasks

    @property
    def pooler_config(self) -> PoolerConfig:
        """The config that was given, with the model's defaults filled in."""
        return self._pooler.config

    @property
    def failure(self) -> str | None:
        """Why the engine has died, if it has. Every call then raises `SchedulerError`."""
        return self._engine.failure

    def stats(self) -> SchedulerStats:
        return self._engine.live_scheduler().stats()

    def _new_pooler(self, model: Model, config: PoolerConfig) -> Pooler:
        return Pooler(
            model.recipe,
            config,
            name=model.name,
            tokenizer=model.tokenizer,
            chat=model.chat_template,
            max_length=self._max_model_len,
        )

    def _close(self) -> None:
        self._engine.stop()
        self._engine.join()

    def _call(self, prompts: Prompt | Sequence[Prompt], params: Params, priority: int) -> Call:
        """Tokenize and check every prompt, before any work starts."""
        self._pooler.recipe.require(GENERATE, self._pooler.name)
        listed = _listed(prompts)
        each = params if isinstance(params, list | tuple) else [params] * len(listed)
        if len(each) != len(listed):
            raise InvalidRequest(f"there are {len(listed)} prompts, but {len(each)} params")
        model, limit = self.model, self.max_model_len
        ready = []
        for index, (prompt, its_params) in enumerate(zip(listed, each, strict=True)):
            try:
                ready.append(checked(model, limit, prompt, its_params))
            except InvalidRequest as error:
                if len(listed) == 1:
                    raise
                raise type(error)(f"prompt {index}: {error}", param=error.param) from None
        return Call(self._engine, ready, checked_priority(priority))

    def _chat_call(
        self, messages: Messages, params: SamplingParams | None, priority: int, **turn: Any
    ) -> Call:
        tokens, params = chat_prompt(self.model, messages, params, **turn)
        return self._call([tokens], params, priority)

    def _stream_call(
        self, prompt: Any, params: SamplingParams | None, priority: int, **turn: Any
    ) -> Call:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._chat_call(prompt, params, priority, **turn)
        if given := [name for name, value in turn.items() if value is not None]:
            raise InvalidRequest(
                f"{given[0]} would need messages, not a raw prompt", param=given[0]
            )
        return self._call([prompt], params, priority)


def chat_prompt(
    model: Model, messages: Messages, params: SamplingParams | None, **turn: Any
) -> tuple[list[int], SamplingParams]:
    """A conversation's tokens, and parameters for its next turn. `turn` is for `next_turn`."""
    params = checked_params(params)
    is_constrained = params.constraint is not None
    tokens, reply = next_turn(model.chat_template, messages, is_constrained=is_constrained, **turn)
    return tokens, prepared(params, reply=reply)


def one_answer(params: SamplingParams | None) -> SamplingParams:
    params = checked_params(params)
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
