"""`dunnock chat` at a terminal: its commands, and the loop around them."""

import re
import sys

from rich.console import Console

from dunnock.cli.console import notice
from dunnock.cli.conversation import Conversation
from dunnock.cli.editor import Editor, history_path
from dunnock.cli.markdown import MarkdownWriter
from dunnock.errors import InferenceError, InvalidRequest, StringToTokenError

_HELP = """\
  /clear         Forget all but the system message (also /reset)
  /system TEXT   Set the system message; with no TEXT show it, with - remove it
  /image FILE    Add a picture to the next message
  /bye           Leave (also /exit, /quit and Ctrl-D)
  /help          Show this

  Alt-Enter, or \\ and Enter, starts a new line. A paste stays one message.
  Ctrl-C stops an answer, or drops what you have typed.
  Up recalls a message, Ctrl-R searches for one, and Tab completes a command.
  To send text that looks like a command, put a space before it."""
_HINT = "/help lists the commands and keys. Ctrl-C stops an answer. /bye or Ctrl-D leaves."
_OFFERED = ("/clear", "/system", "/image", "/bye", "/help")
_ALIASES = {"/reset": "/clear", "/exit": "/bye", "/quit": "/bye", "/?": "/help"}
# A path such as /etc/hosts, or a comment of C, does not have this form and is a message.
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)


def converse(conversation: Conversation, *, keeps_history: bool, verbatim: bool) -> None:
    """Take turns until the user leaves. Unless `verbatim`, a terminal shows Markdown as such."""
    editor, console = Editor(_OFFERED, keeps_history), Console()
    renders = sys.stdout.isatty() and not (verbatim or console.is_dumb_terminal)
    notice(_HINT)
    while True:
        try:
            text = editor.read().rstrip()
        except KeyboardInterrupt:
            notice(_HINT)
            continue
        except EOFError:
            return
        try:
            if command := _COMMAND.fullmatch(text):
                if not _obey(conversation, command[1], command[2] or "", keeps_history):
                    return
            elif text:
                # The first line of pasted code keeps its indentation.
                text = text.lstrip("\n") if "\n" in text else text.lstrip()
                with editor.holding_keys():
                    conversation.answer(text, MarkdownWriter(console) if renders else None)
        except (InvalidRequest, StringToTokenError, InferenceError, KeyboardInterrupt) as error:
            notice(str(error) or "stopped")


def _obey(conversation: Conversation, name: str, argument: str, keeps_history: bool) -> bool:
    """Returns whether the conversation goes on."""
    match _ALIASES.get(name, name), argument:
        case "/bye", "":
            return False
        case "/clear", "":
            conversation.forget()
        case "/help", "":
            kept = f"\n  What you type is saved in {history_path()}, unless you give --no-history."
            print(_HELP + kept * keeps_history, file=sys.stderr)
        case "/image", _:
            conversation.attach(argument)
        case "/system", "" if conversation.system is None:
            notice("there is no system message; /system TEXT sets one")
        case "/system", "":
            notice(f"the system message is: {conversation.system}")
        case "/system", _:
            conversation.system = None if argument == "-" else argument
            notice(f"the system message is {'removed' if argument == '-' else 'set'}")
        case command, _:
            fault = "takes nothing after it" if command in _OFFERED else "is not a command"
            raise InvalidRequest(
                f"{name:.40} {fault}, so nothing was sent; /help lists the commands. "
                "To send it, press Up and put a space before it"
            )
    return True
