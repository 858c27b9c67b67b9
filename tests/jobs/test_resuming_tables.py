"""A table's output after a kill, a power cut, an edit, or with another command."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dunnock.engine.batcher import Batcher
from dunnock.jobs.labelling import labeller, output
from tests.cli import commands
from tests.contexts import tiny_folder
from tests.jobs.batches import at_call, ended, start
from tests.jobs.tables import EXACT, YES_OR_NO, cells, files, label

TABLE = "Id,Review\n" + "".join(f'{number},"é\n{number}"\n' for number in range(12))
ASKED = ("--regex", "[a-z]{4}", "--temperature", 1, "--seed", 1)
OUT, JOURNAL = Path("out.csv"), Path("out.csv.resume")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def whole():
    assert label(TABLE, *ASKED).code == 0
    return files()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize(("number", "write"), [("SIGKILL", 9), ("SIGINT", 8), ("SIGTERM", 9)])
def test_after_a_signal(whole, number, write):
    OUT.unlink(), JOURNAL.unlink()
    first = at_call("dunnock.jobs.labelling.output", "write_all", write)
    words = ("in.csv", "-o", OUT, "--prompt", "{Review}", *EXACT, *ASKED)
    with ended(start("batch", *words, first=first, stdout=subprocess.PIPE)) as process:
        assert process.stdout.readline() == "paused\n"
        assert "another process is writing" in label(TABLE, *ASKED).err
        process.send_signal(getattr(signal, number))
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert len(cells()) == 4
    assert f"already has {(write - 1) // 2} of 12 rows" in label(TABLE, *ASKED).err
    assert files() == whole


@pytest.mark.parametrize(
    ("table", "journal", "zeros"),
    [(0, 0, 0), (0, 30, 0), (2, 75, 0), (35, 100, 0), (70, 999, 9), (999, 150, 9), (-1, -1, 0)],
)
def test_either_file_may_end_anywhere(whole, table, journal, zeros):
    OUT.write_bytes(whole[OUT.name][:table] + b"\0" * zeros)
    JOURNAL.write_bytes(whole[JOURNAL.name][:journal] + b"\0" * zeros)
    done = label(TABLE, *ASKED)
    assert (done.code, files()) == (0, whole), done.err


def test_a_finished_table_costs_no_answers_even_if_it_is_deleted(whole, monkeypatch):
    monkeypatch.delattr(Batcher, "step")
    assert "already has 12 of 12 rows" in label(TABLE, *ASKED, "--threads", 1).err
    OUT.unlink()
    assert (label(TABLE, *ASKED).code, files()) == (0, whole)


def test_another_job_is_refused_until_the_output_is_deleted(whole, monkeypatch):
    def refusal(*flags, table=TABLE, **options):
        done = label(table, *flags, **options)
        assert (done.code, files() | {"in.csv": TABLE.encode()}) == (1, whole)
        return done.err

    assert "another prompt" in refusal(*ASKED, prompt="{Review}?")
    assert "another prompt" in refusal(*ASKED, "--system", "Hi")
    assert "other flags" in refusal(*ASKED, "--seed", 2)
    assert "other flags" in refusal(*YES_OR_NO)
    assert "another input" in refusal(*ASKED, table=TABLE.replace("11", "1"))
    assert "another input" in refusal(*ASKED, "--encoding", "latin-1")
    monkeypatch.setattr(commands, "tiny_folder", lambda: tiny_folder(seed=1))
    assert "another model" in refusal(*ASKED)
    OUT.unlink()
    assert label(TABLE, *YES_OR_NO).err == "dunnock: 12 of 12 rows succeeded, and 0 failed\n"


@pytest.mark.parametrize(
    ("path", "edit", "why"),
    [
        (OUT, lambda data: data.replace(b"\n5", b"\n50"), "has been edited"),
        (OUT, lambda data: data + b"Total\r\n", "has been edited"),
        (JOURNAL, lambda data: b"", "already exists"),
        (JOURNAL, lambda data: b"my notes", "is in the way"),
        (JOURNAL, lambda data: data.replace(b"journal 1", b"journal 2"), "a later release"),
    ],
)
def test_what_is_not_ours_is_left_alone(whole, path, edit, why):
    path.write_bytes(edit(path.read_bytes()))
    before, done = files(), label(TABLE, *ASKED)
    assert (done.code, why in done.err, files()) == (1, True, before), done.err


def test_the_engines_death_is_no_rows_failure(whole, monkeypatch):
    OUT.unlink(), JOURNAL.unlink()
    with monkeypatch.context() as broken:
        broken.delattr(Batcher, "step")
        assert "the engine has stopped" in label(TABLE, *ASKED).err
    assert (label(TABLE, *ASKED).code, files()) == (0, whole)


def test_an_input_that_changes_meanwhile_is_reported(monkeypatch):
    def write_and_edit(*arguments, write=output.write_all):
        Path("in.csv").write_text(TABLE + "12,a\n", "utf-8")
        write(*arguments)

    monkeypatch.setattr(output, "write_all", write_and_edit)
    done = label(TABLE, *ASKED)
    assert (done.code, "changed while it was being read" in done.err) == (1, True)


def test_only_a_window_of_rows_is_read_ahead():
    question = labeller.Question(labeller.SamplingParams(choices=["a", "b"]), None, {})
    rows = (labeller.Row(number, "a") for number in range(10**6))
    model = labeller.Labeller(tiny_folder(), question, {"backend": "reference"})
    next(model.answers(rows))
    model.close()
    assert next(rows).line < 1000
