"""The line editor of `dunnock chat`, and its history between runs."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from dunnock.cli.console import notice


class Editor:
    def __init__(self, commands: Sequence[str], keeps_history: bool) -> None:
        # With standard output in a file, the prompt still goes to the terminal.
        self._output = create_output(always_prefer_tty=True)
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=lambda width, line, is_wrapped: "" if is_wrapped else ". ",
            key_bindings=_key_bindings(),
            history=_saved_history() if keeps_history else InMemoryHistory(),
            completer=_Commands(commands),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=self._output,
        )

    def read(self) -> str:
        """One message. Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D on no text `EOFError`."""
        return self._session.prompt()

    @contextmanager
    def holding_keys(self) -> Iterator[None]:
        """What is typed in the block waits unseen for the next `read`, and a paste stays whole.

        Windows' console needs none of this, as it echoes only what a program reads.
        """
        if sys.platform == "win32":
            yield
            return
        import termios

        usual, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        quiet[3] &= ~(termios.ECHO | termios.ICANON)  # the local modes
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
            self._output.enable_bracketed_paste()
            self._output.flush()
            yield
        finally:
            with suppress(termios.error):  # the terminal may have been closed
                termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
            self._output.disable_bracketed_paste()
            self._output.flush()


class _Commands(Completer):
    """Completes a command's name, and the file's after /image."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._paths = names, PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            yield from self._paths.get_completions(Document(typed.partition(" ")[2]), event)
        elif typed:
            yield from (Completion(n, -len(typed)) for n in self._names if n.startswith(typed))


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        was_typed = any(press.data == "\\" for press in event.previous_key_sequence)
        if was_typed and buffer.document.char_before_cursor == "\\":
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys


def history_path() -> Path:
    return platformdirs.user_data_path("dunnock", appauthor=False) / "chat_history"


def _saved_history() -> History:
    path = history_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        _warn_of_history(error)
        return InMemoryHistory()
    return _PrivateHistory(str(path))


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        try:
            # The file may have been deleted since the start, and must not come back public.
            os.close(os.open(self.filename, os.O_WRONLY | os.O_CREAT, 0o600))
            super().store_string(string.encode(errors="replace").decode())
        except OSError as error:
            _warn_of_history(error)


def _warn_of_history(error: OSError) -> None:
    why = f"what you type cannot be saved in {history_path()}: {error.strerror}"
    notice(f"{why}; --no-history silences this")
