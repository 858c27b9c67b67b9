"""`dunnock chat` through a real pseudo-terminal."""

import stat
import sys

import pytest

from tests.cli.terminals import ENDLESS, chatting, screen
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")

UP, LEFT, ALT_ENTER, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x1b\r", "\x03", "\x04", "\x12"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny_model(folder, max_position_embeddings=32768, num_hidden_layers=1)


def test_a_message_may_have_many_lines_and_be_edited(model, tmp_path):
    with chatting(model, tmp_path) as terminal:
        terminal.say(pasted("  one\r\ttwo\r\n/bye\r"))
        terminal.say(f"a{ALT_ENTER}b\\\rc")
        terminal.say(f"Zë{LEFT}o")
        terminal.say(pasted("C:\\birds\\"))
        terminal.say(f"{CTRL_R}Zo\r")
        assert terminal.leave(CTRL_D) == 0
    expected = ["  one\n\ttwo\n/bye", "a\nb\nc", "Zoë", "C:\\birds\\", "Zoë"]
    assert [each[-1] for each in terminal.sent()] == expected


def test_commands(model, tmp_path):
    with chatting(model, tmp_path, "--system", "S") as terminal:
        assert "/image FILE" in terminal.say("/help", "--no-history")
        terminal.say("one")
        terminal.say("/system Be brief.", "is set")
        terminal.say("/system", "is: Be brief")
        terminal.say("/sytsem x", "/sytsem is not a command")
        terminal.say("/clear all", "takes nothing after it")
        terminal.say("/image missing.png", "cannot be read")
        terminal.say(" /tmp")
        terminal.type("/cl\t")
        terminal.expect("ear")
        terminal.say("", "forgotten")
        terminal.say("/etc/hosts is what?")
        terminal.say("/reset", "forgotten")
        terminal.say("/system -", "removed")
        terminal.say("two")
        assert terminal.leave("/bye\r") == 0
    assert terminal.sent() == [
        ["S", "one"],
        ["Be brief.", "one", "answer", "/tmp"],
        ["Be brief.", "/etc/hosts is what?"],
        ["two"],
    ]


def test_neither_ctrl_c_nor_a_mistake_loses_the_conversation(model, tmp_path):
    import termios

    with chatting(model, tmp_path) as terminal:
        terminal.type(f"never sent{CTRL_C}")
        terminal.expect("Ctrl-D leaves")
        terminal.prompt()
        terminal.type(f"{ENDLESS}\r")
        terminal.expect("more more")
        terminal.type(CTRL_C)
        terminal.expect("stopped")
        terminal.prompt()
        terminal.say(pasted("Q\r" * 17000), "at most 32768")
        terminal.say("last")
        assert terminal.leave("/exit\r") == 0
        assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO
    _, [first, stopped, last] = terminal.sent()
    assert (first, last) == (ENDLESS, "last") and stopped.startswith("more more")


def test_a_paste_during_an_answer_waits_unseen_and_whole(model, tmp_path):
    with chatting(model, tmp_path, "--max-tokens", "400") as terminal:
        terminal.type(f"{ENDLESS}\r")
        before = terminal.expect("more")
        assert before.rfind("\x1b[?2004h") > before.rfind("\x1b[?2004l")
        terminal.type(pasted("one\rtwo"))
        assert "one" not in terminal.expect(r"\x1b\[\?2004l")
        terminal.say("")
    assert terminal.sent()[-1][-1] == "one\ntwo"


def test_history_is_private_lasts_between_runs_and_can_be_off(model, tmp_path):
    with chatting(model, tmp_path) as terminal:
        terminal.say(pasted("one\rtwo"))
    [path] = tmp_path.rglob("chat_history")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    saved = path.read_bytes()
    with chatting(model, tmp_path, "--no-history") as terminal:
        terminal.say(f"{UP}secret")
    assert terminal.sent() == [["secret"]] and path.read_bytes() == saved
    with chatting(model, tmp_path) as terminal:
        terminal.type(UP)
        terminal.expect("two")
        terminal.say("")
    assert terminal.sent() == [["one\ntwo"]]


@pytest.mark.skipif(sys.platform != "linux", reason="the data folder is set as on Linux")
def test_a_history_that_cannot_be_saved_is_only_a_notice(model, tmp_path):
    (tmp_path / "data").touch()
    with chatting(model, tmp_path) as terminal:
        terminal.say("one")
    assert b"cannot be saved" in terminal.output


ANSWER = "# Title\n\n**Bold** \x1b]0;x\x07 \x9b2J\n" + "".join(f"- item {n}\n" for n in range(15))


def test_an_answer_taller_than_the_screen_is_markdown_and_holds_no_escape(model, tmp_path):
    with chatting(model, tmp_path, answer=ANSWER) as terminal:
        terminal.type("Hi\r")
        terminal.expect(r"\x1b\[\?2004l\x1b\[\?2004h")
        shown = terminal.expect("item 14")
    assert "\x1b[1mBold" in shown
    assert screen(shown) == ["Title", "", "Bold ␛]0;x␇ �2J", *(f"• item {n}" for n in range(15))]


def test_a_constrained_or_redirected_answer_is_as_the_model_wrote_it(model, tmp_path):
    with chatting(model, tmp_path, "--choices", "**yes**") as terminal:
        terminal.say("Hi", r"\*\*yes\*\*")
    path = tmp_path / "answers.txt"
    with path.open("w") as file, chatting(model, tmp_path, answer="**a**", stdout=file) as terminal:
        assert terminal.leave(f"Hi\r{CTRL_D}") == 0
    assert path.read_text() == "**a**\n"
