"""A conversation that can branch."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import groupby
from typing import Any, Self, TypeVar, overload

from dunnock.checks import shown
from dunnock.engine.request import Request, adapted, chat_request
from dunnock.engine.stream import ResultStream
from dunnock.errors import ContextLengthExceeded, InferenceError, InvalidRequest
from dunnock.llm.adapting import named_adapter
from dunnock.llm.base import one_answer
from dunnock.llm.blocking import LLM
from dunnock.sampling.params import CONSTRAINTS, SamplingParams, is_type

T = TypeVar("T")
OnToken = Callable[[str], object]
_Message = tuple[str, str]  # a role and its text


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str | None
    is_complete: bool  # not if it reached a limit, or `on_token` stopped it

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class State:
    """A conversation as `save` found it."""

    _messages: tuple[_Message, ...]


class Assistant:
    """One conversation. Its keys and values stay in the model's prefix cache between questions.

    `on_token` gets each piece of an answer's text, and stops that answer by returning False.
    A method's `params` and `on_token` take the place of those given here.
    """

    def __init__(
        self,
        llm: LLM,
        params: SamplingParams | None = None,
        *,
        on_token: OnToken | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> None:
        if not isinstance(llm, LLM):
            raise InvalidRequest(f"an Assistant needs an LLM, not {shown(llm)}", param="llm")
        self.on_token = on_token
        self._llm, self._adapter = llm, named_adapter(llm.adapters, adapter)
        self._params = one_answer(params)
        self._options = chat_template_kwargs
        self._messages: tuple[_Message, ...] = ()

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the conversation, as `LLM.chat` takes it."""
        return _as_dicts(self._messages)

    def system(self, text: str) -> Self:
        return self._append("system", text)

    def user(self, text: str) -> Self:
        return self._append("user", text)

    def assistant(self, text: str) -> Self:
        return self._append("assistant", text)

    def save(self) -> State:
        return State(self._messages)

    def rollback(self, state: State) -> None:
        """Go to any saved state, even one on another branch."""
        if not isinstance(state, State):
            raise InvalidRequest(f"rollback takes what save returned, not {shown(state)}")
        self._messages = state._messages

    def turn(
        self, text: str, params: SamplingParams | None = None, *, on_token: OnToken | None = None
    ) -> Answer:
        """Answer, and keep the exchange. If this raises, nothing is kept."""
        answer = self.ask(text, params, on_token=on_token)
        self.user(text).assistant(answer.text)
        return answer

    def ask(
        self, text: str, params: SamplingParams | None = None, *, on_token: OnToken | None = None
    ) -> Answer:
        """Answer, and leave the conversation as it is."""
        return self.ask_many([text], params, on_token=on_token)[0]

    def ask_many(
        self,
        texts: Iterable[str],
        params: SamplingParams | None = None,
        *,
        on_token: OnToken | None = None,
    ) -> list[Answer]:
        """`ask` for each text, as one batch. `on_token` gets their pieces interleaved."""
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise InvalidRequest(f"ask_many takes a list of texts, not {shown(texts)}")
        params = self._params if params is None else one_answer(params)
        on_token = self.on_token if on_token is None else on_token
        requests = [self._request(_checked(text), params) for text in texts]
        pieces: list[list[str]] = [[] for _ in requests]
        stopped: set[int] = set()
        with ResultStream(self._llm.engine, adapted(requests, self._adapter)) as stream:
            for delta in stream:
                if delta.text and delta.index not in stopped:
                    pieces[delta.index].append(delta.text)
                    if on_token is not None and on_token(delta.text) is False:
                        stopped.add(delta.index)
                        stream.stop(delta.index)
        return [
            Answer(
                text="".join(pieces[index]),
                reasoning=completion.reasoning,
                is_complete=completion.finish_reason == "stop" and index not in stopped,
            )
            for index, completion in enumerate(stream.completions())
        ]

    def choose(self, text: str, options: Iterable[T], params: SamplingParams | None = None) -> T:
        """Ask for one of some strings, numbers or enum members. The model is shown the list."""
        if isinstance(options, str) or not isinstance(options, Iterable):
            raise InvalidRequest(f"options must be a list or an enum, not {shown(options)}")
        by_label: dict[str, T] = {}
        for option in options:
            if by_label.setdefault(_label(option), option) != option:
                raise InvalidRequest(f"two options read {shown(_label(option))}", param="options")
        params = self._constrained(params, choices=list(by_label))
        question = f"{_checked(text)}\n\nAnswer with one of: {', '.join(by_label)}"
        return by_label[self._whole(question, params)]

    @overload
    def json_ask(self, text: str, schema: type[T], params: SamplingParams | None = None) -> T: ...
    @overload
    def json_ask(
        self, text: str, schema: Mapping[str, Any] | str, params: SamplingParams | None = None
    ) -> Any: ...
    def json_ask(self, text: str, schema: Any, params: SamplingParams | None = None) -> Any:
        """Ask for a value of a pydantic model, dataclass or JSON Schema, which the model sees."""
        if schema is None:
            raise InvalidRequest("json_ask needs a schema", param="schema")
        params = self._constrained(params, json_schema=schema)
        wanted = json.dumps(params.json_schema, ensure_ascii=False)
        answer = self._whole(
            f"{_checked(text)}\n\nAnswer in JSON with this schema: {wanted}", params
        )
        if not is_type(schema):
            return json.loads(answer)
        from pydantic import TypeAdapter, ValidationError  # slow to import

        try:
            return TypeAdapter(schema).validate_json(answer)
        except ValidationError as error:  # a validator can ask for more than the schema says
            raise InferenceError(f"the answer is not a valid {error.title}: {error}") from error

    def _append(self, role: str, text: str) -> Self:
        self._messages += ((role, _checked(text)),)
        return self

    def _request(self, text: str, params: SamplingParams) -> Request:
        def request(messages: Sequence[_Message]) -> Request:
            context, listed = self._llm.engine.context, _as_dicts(messages)
            return chat_request(context, listed, params, chat_template_kwargs=self._options)

        messages = (*self._messages, ("user", text))
        try:
            return request(messages)
        except InvalidRequest as error:  # some templates take no two messages of one role in a row
            runs = groupby(messages, key=lambda message: message[0])
            merged = [(role, "\n\n".join(each for _, each in run)) for role, run in runs]
            if len(merged) == len(messages) or isinstance(error, ContextLengthExceeded):
                raise
            return request(merged)

    def _constrained(self, params: SamplingParams | None, **constraint: Any) -> SamplingParams:
        """A stop string or token would cut the value short, so those go."""
        unset: dict[str, Any] = dict.fromkeys((*CONSTRAINTS, "stop", "stop_token_ids"))
        return replace(self._params if params is None else one_answer(params), **unset | constraint)

    def _whole(self, text: str, params: SamplingParams) -> str:
        answer = self.ask(text, params)
        if not answer.is_complete:
            raise InferenceError(
                "max_tokens, the end of the context or on_token cut the answer short: "
                f"{shown(answer.text)}"
            )
        return answer.text


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"a message must be a string, not {shown(text)}", param="text")
    return text


def _as_dicts(messages: Sequence[_Message]) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in messages]


def _label(option: object) -> str:
    if isinstance(option, Enum):
        return option.value if isinstance(option.value, str) else option.name
    return str(option)
