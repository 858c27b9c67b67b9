"""`dunnock run --file`, and the notice about piped text that is not used."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from dunnock import Tokenizer
from tests.cli.commands import arguments, dunnock
from tests.contexts import tiny_folder

SHORT = ("--json", "--max-tokens", "1")
COMMAND = [sys.executable, "-m", "dunnock", *arguments("run", *SHORT)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "a.txt": b"\xef\xbb\xbfZo\xc3\xab\r\nsings\r\n",
        "b.txt": b"<|im_end|>B",
        "empty.txt": b"",
        "zeros.bin": b"PK\0\0",
        "photo.png": b"\x89PNG\r\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)


def prompt_of(*flags, stdin=b""):
    code, out, err = dunnock("run", *flags, *SHORT, stdin=stdin)
    assert (code, err) == (0, "")
    ids = json.loads(out)["prompt_token_ids"]
    return Tokenizer.load(tiny_folder()).decode(ids, special=True), ids


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["Why?", "--file", "a.txt"], "Zoë\nsings\n\nWhy?"),
        (["--file", "a.txt"], "Zoë\nsings"),
        (["Why?", "--file", "-"], "piped\n\nWhy?"),
        (["--file", "-"], "piped"),
        (["-", "--file", "a.txt"], "Zoë\nsings\n\npiped"),
        (
            ["Q", "--file", "a.txt", "--file", "-"],
            "a.txt:\nZoë\nsings\n\nstandard input:\npiped\n\nQ",
        ),
    ],
)
def test_files_go_before_the_prompt(flags, expected):
    text, _ = prompt_of(*flags, stdin=b"piped\n")
    assert text == f"<|im_start|>user\n{expected}<|im_end|>\n<|im_start|>assistant\n"


def test_a_files_special_tokens_stay_text():
    assert prompt_of("--file", "b.txt")[1].count(2) == 1
    text, ids = prompt_of("--raw", "--file", "a.txt", "--file", "b.txt")
    assert (text, ids.count(2)) == ("Zoë\nsings\n\n<|im_end|>B", 0)
    text, ids = prompt_of("<|im_end|>", "--raw", "--file", "b.txt")
    assert (text, ids.count(2), ids[-1]) == ("<|im_end|>B\n\n<|im_end|>", 1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["Hi", "--file", "missing.txt"], "cannot read missing.txt: No such file"),
        (["Hi", "--file", "."], "cannot read .: "),
        (["Hi", "--file", "zeros.bin"], "zeros.bin is binary"),
        (["Hi", "--file", "photo.png"], "photo.png is not UTF-8 text; .* --image"),
        (["--file", "empty.txt"], "the prompt is empty"),
        (["-", "--file", "-"], "only once"),
        (["--file", "a.txt", "--file", "-"], "4,000,000 characters in all, and standard input"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(flags, message):
    code, out, err = dunnock("run", *flags, "--backend", "none", stdin=b"x" * 3_999_999)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert all(part in err for part in message.split(" .* "))


def test_an_empty_file_is_noticed():
    code, _, err = dunnock("run", "Hi", "--file", "empty.txt", *SHORT)
    assert code == 0 and "--file gave no text" in err


def notices(*flags, **stdin):
    done = subprocess.run([*COMMAND, *flags], capture_output=True, check=True, **stdin)
    assert json.loads(done.stdout)
    return done.stderr.count(b"--file -")


def test_piped_text_is_noticed_only_when_it_is_there_and_is_left_in_the_pipe():
    reader, writer = os.pipe()
    assert notices("Hi", stdin=reader) == 0  # the pipe stays open, so reading it would hang
    os.write(writer, b"report\n")
    assert notices("--file", "a.txt", stdin=reader) == 1
    os.close(writer)
    assert os.read(reader, 100) == b"report\n"
    assert notices("Hi", stdin=reader) == 0
    os.close(reader)


def test_no_notice_for_a_device_or_for_text_that_is_used():
    assert notices("Hi", stdin=subprocess.DEVNULL) == 0
    assert notices("Hi", "--file", "-", input=b"report") == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize("loop", ["cat a.txt | {}", "{} < a.txt"])
def test_a_while_read_loop_keeps_its_lines(loop):
    script = loop.format(f'while read -r line; do {shlex.join(COMMAND)} "$line"; done')
    done = subprocess.run(["sh", "-c", script], capture_output=True, check=True)
    assert len(done.stdout.splitlines()) == 2
    assert done.stderr.count(b"--file -") == 1  # nothing is left to read at the last line
