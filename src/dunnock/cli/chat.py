"""`dunnock chat`"""

from typing import TYPE_CHECKING, Annotated

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.console import is_interactive, notice, piped_lines
from dunnock.cli.options import (
    ConfigFile,
    Images,
    LlmFlags,
    ModelSource,
    SamplingFlags,
    System,
)
from dunnock.cli.parameters import Option
from dunnock.cli.starting import starting

if TYPE_CHECKING:
    from dunnock.cli.conversation import Conversation

_PIPED_HELP = (
    "/image FILE adds a picture to the next message. /reset forgets the conversation. "
    "Ctrl-C stops an answer. /exit or Ctrl-D leaves."
)


def chat(
    model: ModelSource,
    *,
    images: Images = None,
    system: System = None,
    config: ConfigFile = None,
    no_history: Annotated[
        bool, Option("--no-history", help="Neither save what you type, nor recall earlier runs'.")
    ] = False,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    turn: TurnFlags,
    flags: LlmFlags,
) -> None:
    """Hold a conversation in the terminal. Each piped line is one turn, or a tool's result."""
    with starting():
        from dunnock.cli.conversation import Conversation
        from dunnock.sampling.params import with_default_ends
        from dunnock.text.chat.image_parts import read_image_file

        params = sampling.params(**constraint.settings())
        settings, files = turn.settings(), list(map(read_image_file, images or ()))
        llm = flags.load(model, config)
    with llm:
        params = with_default_ends(params, llm.model.sampling_defaults)
        conversation = Conversation(llm, params, system, settings)
        conversation.images += files
        if is_interactive():
            from dunnock.cli.terminal import converse  # its libraries are slow to import

            converse(conversation, keeps_history=not no_history, verbatim=bool(constraint.given()))
        else:
            _converse_over_pipe(conversation)
        if conversation.images:
            notice("no message followed the last picture, so the model has not seen it")


def _converse_over_pipe(conversation: "Conversation") -> None:
    """Piped lines may be data, so all but these few go to the model, whatever they start with."""
    for line in piped_lines():
        text = line.strip()
        if text in ("/exit", "/quit"):
            break
        if text == "/help":
            notice(_PIPED_HELP)
        elif text == "/reset":
            conversation.forget()
        elif text.partition(" ")[0] == "/image":
            conversation.attach(text.removeprefix("/image"))
        elif text:
            conversation.answer(text)
