"""`dunnock chat`"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from dunnock.cli.console import is_interactive, notice, piped_lines, show
from dunnock.cli.options import LlmFlags, ModelSource, SamplingFlags, System, with_flags
from dunnock.errors import InvalidRequest, StringToTokenError

if TYPE_CHECKING:
    from dunnock.llm.blocking import LLM
    from dunnock.sampling.params import SamplingParams

_HELP = "/reset forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
_ANSWER_ROOM = 512  # tokens kept free for an answer with no --max-tokens

Message = dict[str, str]


@with_flags
def chat(
    model: ModelSource, *, system: System = None, sampling: SamplingFlags, flags: LlmFlags
) -> None:
    """Hold a conversation in the terminal. Each piped line is one turn."""
    from dunnock.llm.blocking import LLM

    params, interactive = sampling.params(), is_interactive()
    with LLM(model, **flags.given()) as llm:
        conversation = _Conversation(llm, params, system)
        if interactive:
            notice(_HELP)
        for line in _typed_lines() if interactive else piped_lines():
            text = line.strip()
            if text in ("/exit", "/quit"):
                break
            if text == "/help":
                notice(_HELP)
            elif text == "/reset":
                conversation.turns.clear()
                notice("the conversation is forgotten")
            elif text:
                try:
                    conversation.answer(text)
                except (InvalidRequest, StringToTokenError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    notice(str(error) or "stopped")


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

    def __init__(self, llm: "LLM", params: "SamplingParams", system: str | None) -> None:
        self.turns: list[Message] = []
        self._llm = llm
        self._params = params
        self._opening = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, text: str) -> None:
        turns = self._fitting([*self.turns, {"role": "user", "content": text}])
        deltas = self._llm.stream([*self._opening, *turns], self._params)
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            notice(
                f"the conversation has outgrown the context of {self._llm.max_model_len} tokens, "
                f"so the model no longer sees the first {dropped} of its "
                f"{len(self.turns) // 2} exchanges"
            )
        shown: list[str] = []
        try:
            show(deltas, self._params, shown)
        finally:
            if shown:  # an answer that was stopped stays, as far as it was seen
                self.turns = [*turns, {"role": "assistant", "content": "".join(shown)}]

    def _fitting(self, turns: list[Message]) -> list[Message]:
        """`turns`, less the oldest exchanges if they leave too little room for an answer."""
        limit = self._llm.max_model_len
        room = min(self._params.max_tokens or _ANSWER_ROOM, limit // 4)
        if self._length(turns) <= limit - max(room, self._params.min_tokens, 1):
            return turns
        # Dropping anything means computing all the rest again, so make it last for some turns.
        while len(turns) > 1:
            turns = turns[2:]
            if self._length(turns) <= limit // 2:
                break
        return turns

    def _length(self, turns: list[Message]) -> int:
        return len(self._llm.model.chat_template.encode([*self._opening, *turns]))
