"""The conversation that `dunnock chat` holds, at a terminal or over a pipe."""

import os
import shlex
from contextlib import suppress
from typing import Any

from dunnock.cli.console import AnswerWriter, notice, show
from dunnock.errors import InvalidRequest
from dunnock.llm.blocking import LLM
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.image_parts import read_image_file
from dunnock.text.chat.prompting import next_turn

_ANSWER_ROOM = 512  # tokens kept free for an answer with no --max-tokens

Message = dict[str, Any]


class Conversation:
    """Each turn sends all of the history, whose keys and values the prefix cache still has."""

    def __init__(
        self, llm: LLM, params: SamplingParams, system: str | None, settings: dict[str, Any]
    ) -> None:
        self.turns: list[Message] = []
        self.images: list[bytes] = []  # for the next message
        self.system = system
        self._llm = llm
        self._params = params
        self._settings = settings

    @property
    def _opening(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def forget(self) -> None:
        self.turns, self.images = [], []
        notice("the conversation is forgotten")

    def attach(self, typed_name: str) -> None:
        image = read_image_file(_file_named(typed_name))
        tokens = self._length([{"role": "user", "content": "", "images": [image]}])
        self.images.append(image)
        notice(f"the picture goes with the next message, and takes about {tokens} tokens")

    def answer(self, text: str, writer: AnswerWriter | None = None) -> None:
        message: Message = {"role": "user", "content": text, "images": self.images}
        settings, self.images = self._settings, []
        if waiting := self._waiting():
            message |= {"role": "tool", "tool_call_id": waiting[0]["id"]}
            settings = settings | {"tool_choice": None}  # or the forced call would repeat forever
        if len(waiting) > 1:
            self.turns.append(message)
            self._ask_for_result()
            return
        turns = self._fitting([*self.turns, message])
        deltas = self._llm.stream([*self._opening, *turns], self._params, **settings)
        if dropped := len(_starts([*self.turns, message])) - len(_starts(turns)):
            notice(
                f"the conversation has outgrown the context of {self._llm.max_model_len} tokens, "
                f"so the model no longer sees the first {dropped} of its "
                f"{len(_starts(self.turns))} exchanges"
            )
        shown: list[str] = []
        try:
            completion = show(deltas, self._params, shown, writer)
        finally:
            if shown:  # an answer that was stopped stays, as far as it was seen
                self.turns = [*turns, {"role": "assistant", "content": "".join(shown)}]
        if completion is not None and completion.tool_calls:
            self.turns[-1] = completion.message
            self._ask_for_result()

    def _waiting(self) -> list[Message]:
        """The calls of the last answer that have no result yet."""
        for results, message in enumerate(reversed(self.turns)):
            if message["role"] != "tool":
                return list(message.get("tool_calls", ()))[results:]
        return []

    def _ask_for_result(self) -> None:
        notice(f"the next line is the result of {self._waiting()[0]['function']['name']}")

    def _fitting(self, turns: list[Message]) -> list[Message]:
        """`turns`, less the oldest exchanges if they leave too little room for an answer."""
        limit = self._llm.max_model_len
        room = min(self._params.max_tokens or _ANSWER_ROOM, limit // 4)
        if self._length(turns) <= limit - max(room, self._params.min_tokens, 1):
            return turns
        # Dropping turns invalidates the cached prefix, so drop enough to last for several more.
        while len(starts := _starts(turns)) > 1:
            turns = turns[starts[1] :]
            if self._length(turns) <= limit // 2:
                break
        return turns

    def _length(self, turns: list[Message]) -> int:
        template, messages = self._llm.model.chat_template, [*self._opening, *turns]
        return len(next_turn(template, messages, **self._settings)[0])


def _starts(turns: list[Message]) -> list[int]:
    """Where each exchange begins."""
    return [index for index, message in enumerate(turns) if message["role"] == "user"]


def _file_named(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not (typed := typed.strip()):
        raise InvalidRequest("/image needs the name of a file")
    with suppress(ValueError):
        if len(words := shlex.split(typed, posix=os.name != "nt")) == 1:
            return typed if os.path.lexists(typed) else words[0].strip("\"'")
    return typed
