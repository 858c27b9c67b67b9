"""`dunnock chat` on a pseudo-terminal, with a model whose answers the test chooses."""

import json
import os
import re
import select
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from dunnock import Tokenizer
from dunnock.cli import main
from tests.other_pythons import ROOT
from tests.talking import script

PATIENCE = 120  # seconds; only a failing test waits so long
ENDLESS = "go on"  # its answer lasts until it is stopped
_PROMPT = re.compile(r"\x1b\[\?25l[^>]*>")  # the editor hides the cursor while it draws
_TURN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)


def screen(output):
    """The rows that stay of output that only styles text and erases the cursor's own row."""
    rows = re.sub(r"\x1b\[[\d;]*m", "", output).replace("\r\n", "\n").split("\n")
    rows = [row.rpartition("\r\x1b[0K")[2] for row in rows]
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", "".join(rows)), "other controls were sent"
    return [row.rstrip() for row in rows]


class Terminal:
    def __init__(self, process, descriptor, log):
        self.process, self.descriptor, self._log = process, descriptor, log
        self.output, self._read = b"", 0

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, pattern):
        """Wait for new output that matches, and return all that was new up to its end."""
        pattern, deadline = getattr(pattern, "pattern", pattern), time.monotonic() + PATIENCE
        while not (found := re.compile(pattern.encode()).search(self.output, self._read)):
            ready, _, _ = select.select([self.descriptor], [], [], 0.1)
            if ready:
                self.output += os.read(self.descriptor, 1 << 16)
            else:
                assert time.monotonic() < deadline and self.process.poll() is None, self.output
        start, self._read = self._read, found.end()
        return self.output[start : self._read].decode()

    def prompt(self):
        self.expect(_PROMPT)

    def say(self, keys, expected="answer"):
        """Type a message and Enter, and wait for the reaction and the next prompt."""
        self.type(f"{keys}\r")
        seen = self.expect(expected)
        self.prompt()
        return seen

    def leave(self, keys):
        self.type(keys)
        while self.process.poll() is None:
            if select.select([self.descriptor], [], [], 0.1)[0]:
                self.output += os.read(self.descriptor, 1 << 16)
        return self.process.returncode

    def sent(self):
        """For each prompt that reached the model, its messages' texts."""
        prompts = map(json.loads, self._log.read_text().splitlines())
        return [[text for _, text in _TURN.findall(prompt)] for prompt in prompts]


@contextmanager
def chatting(model, home, *flags, answer="answer", stdout=None):
    import termios

    (log := home / "prompts.jsonl").write_text("")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (10, 60))
    unset = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    variables |= {"HOME": str(home), "XDG_DATA_HOME": str(home / "data"), "TERM": "xterm"}
    variables |= {"PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", __name__, log, answer, "chat", model, "--backend", "reference"]
    streams = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
    with subprocess.Popen(
        [*command, *flags], cwd=ROOT, env=variables, start_new_session=True, **streams
    ) as process:
        try:
            terminal = Terminal(process, ours, log)
            terminal.prompt()
            yield terminal
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def _run_scripted(log, answer, *arguments):
    import fcntl
    import signal
    import termios

    fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that Ctrl-C sends a signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tokenizer, decode = Tokenizer.load(arguments[1]), Tokenizer.decode
    tokenizer.decode = lambda ids: decode(tokenizer, ids, special=True)

    def reply(prompt):
        with Path(log).open("a") as file:
            print(json.dumps(prompt), file=file)
        return "more " * 4000 if _TURN.findall(prompt)[-1][1] == ENDLESS else answer

    script(pytest.MonkeyPatch(), tokenizer, reply)
    sys.argv[1:] = arguments
    main()


if __name__ == "__main__":
    _run_scripted(*sys.argv[1:])
