"""`dunnock chat`"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.console import is_interactive, notice, piped_lines, show
from dunnock.cli.options import (
    ConfigFile,
    Images,
    LlmFlags,
    ModelSource,
    SamplingFlags,
    System,
)
from dunnock.cli.starting import starting
from dunnock.errors import InvalidRequest, StringToTokenError

if TYPE_CHECKING:
    from dunnock.llm.blocking import LLM
    from dunnock.sampling.params import SamplingParams

_HELP = (
    "/image FILE adds a picture to the next message. /reset forgets the conversation. "
    "Ctrl-C stops an answer. /exit or Ctrl-D leaves."
)
_ANSWER_ROOM = 512  # tokens kept free for an answer with no --max-tokens

Message = dict[str, Any]


def chat(
    model: ModelSource,
    *,
    images: Images = None,
    system: System = None,
    config: ConfigFile = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    turn: TurnFlags,
    flags: LlmFlags,
) -> None:
    """Hold a conversation in the terminal. Each piped line is one turn, or a tool's result."""
    with starting():
        from dunnock.sampling.params import with_default_ends
        from dunnock.text.chat.image_parts import read_image_file

        params, interactive = sampling.params(**constraint.settings()), is_interactive()
        settings, files = turn.settings(), list(map(read_image_file, images or ()))
        llm = flags.load(model, config)
    with llm:
        params = with_default_ends(params, llm.model.sampling_defaults)
        conversation = _Conversation(llm, params, system, settings)
        conversation.images += files
        if interactive:
            notice(_HELP)
        for line in _typed_lines() if interactive else piped_lines():
            text = line.strip()
            if text in ("/exit", "/quit"):
                break
            if text == "/help":
                notice(_HELP)
            elif text == "/reset":
                conversation.turns, conversation.images = [], []
                notice("the conversation is forgotten")
            elif text:
                try:
                    if text.partition(" ")[0] == "/image":
                        conversation.attach(read_image_file(_file_named(text[len("/image") :])))
                    else:
                        conversation.answer(text)
                except (InvalidRequest, StringToTokenError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    notice(str(error) or "stopped")
        if conversation.images:
            notice("no message followed the last picture, so the model has not seen it")


def _file_named(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not (typed := typed.strip()):
        raise InvalidRequest("/image needs the name of a file")
    with suppress(ValueError):
        if len(words := shlex.split(typed, posix=os.name != "nt")) == 1:
            return typed if os.path.lexists(typed) else words[0].strip("\"'")
    return typed


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline  # noqa: F401  (gives `input` line editing and history)

    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
            notice(_HELP)
        except EOFError:
            print()
            return


class _Conversation:
    """Each turn sends all of the history, whose keys and values the prefix cache still has."""

    def __init__(
        self, llm: "LLM", params: "SamplingParams", system: str | None, settings: dict[str, Any]
    ) -> None:
        self.turns: list[Message] = []
        self.images: list[bytes] = []  # for the next message
        self._llm = llm
        self._params = params
        self._settings = settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]

    def attach(self, image: bytes) -> None:
        tokens = self._length([{"role": "user", "content": "", "images": [image]}])
        self.images.append(image)
        notice(f"the picture goes with the next message, and takes about {tokens} tokens")

    def answer(self, text: str) -> None:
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
            completion = show(deltas, self._params, shown)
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
        from dunnock.text.chat.prompting import next_turn

        template, messages = self._llm.model.chat_template, [*self._opening, *turns]
        return len(next_turn(template, messages, **self._settings)[0])


def _starts(turns: list[Message]) -> list[int]:
    """Where each exchange begins."""
    return [index for index, message in enumerate(turns) if message["role"] == "user"]
