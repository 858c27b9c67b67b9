import subprocess
import sys

import pytest

from dunnock import LLM
from tests.cli.commands import arguments, dunnock

FLAGS = ("--max-tokens", 4, "--logit-bias", "68=100")  # every answer is "bbbb"


@pytest.fixture
def turns(monkeypatch):
    """For each turn, the texts of the messages sent and how many tokens were cached."""
    seen, stream = [], LLM.stream

    def spy(llm, messages, params):
        seen.append([[message["content"] for message in messages], None])
        deltas = stream(llm, messages, params)

        def passing():
            for delta in deltas:
                seen[-1][1] = delta.completion and delta.completion.cached_tokens
                yield delta
                if messages[-1]["content"] == "interrupt":
                    raise KeyboardInterrupt

        return passing()

    monkeypatch.setattr(LLM, "stream", spy)
    return seen


def test_history_is_kept_until_reset_and_its_cache_is_reused(turns):
    lines = b"\xef\xbb\xbf" + b"x" * 70 + b"\r\n\r\ntwo\r\n/reset\r\n/three\r\n/exit\r\nfour\r\n"
    code, out, _ = dunnock("chat", "--system", "S", *FLAGS, stdin=lines)
    assert (code, out) == (0, "bbbb\n" * 3)
    assert turns == [
        [["S", "x" * 70], 0],
        [["S", "x" * 70, "bbbb", "two"], 64],
        [["S", "/three"], 0],
    ]


def test_a_long_conversation_drops_its_oldest_exchanges_and_says_so(turns):
    lines = "".join(f"turn {number}\n" for number in range(9)).encode()
    code, out, err = dunnock("chat", "--system", "S", "--max-model-len", 120, *FLAGS, stdin=lines)
    assert (code, out) == (0, "bbbb\n" * 9) and "outgrown the context of 120 tokens" in err
    last = turns[-1][0]
    assert last[0] == "S" and last[1].startswith("turn") and "turn 0" not in last


def test_a_piped_line_that_cannot_fit_is_an_error():
    code, out, err = dunnock("chat", *FLAGS, stdin=b"one\n" + b"x" * 600 + b"\nthree\n")
    assert (code, out) == (1, "bbbb\n") and "at most 512" in err


def test_ctrl_c_ends_a_piped_conversation(turns):
    assert dunnock("chat", *FLAGS, stdin=b"interrupt\nlast\n")[:2] == (130, "b\n")


def test_piped_lines_are_data_and_need_no_terminal_library():
    command = [sys.executable, "-X", "importtime", "-m", "dunnock", *arguments("chat", *FLAGS)]
    lines = b"/clear\n/bye\n/system x\n/nonsense\n"
    done = subprocess.run(command, input=lines, capture_output=True, check=True)
    assert done.stdout.split() == [b"bbbb"] * 4
    assert b"numpy" in done.stderr and b"prompt_toolkit" not in done.stderr
