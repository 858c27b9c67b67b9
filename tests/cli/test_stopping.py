"""`embed` and `quantize` when they are stopped, or run twice at once."""

import json
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from dunnock import LLM
from dunnock.writing import locked
from tests.cli import commands
from tests.cli.commands import dunnock, typed
from tests.contexts import tiny_folder
from tests.jobs.batches import at_call, ended, request, results, start, write
from tests.pooling.folders import close, embedder
from tests.server.serving import PATIENCE

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
TEXTS = [f"bird {number}" for number in range(40)]
EXACT = ("--precision", "f32")
STOPS = {"SIGINT": 130, "SIGTERM": -15, "SIGKILL": -9}


@pytest.fixture(scope="module")
def vectors():
    with LLM(tiny_folder(), backend="reference", precision="f32") as llm:
        return llm.embed(TEXTS)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.txt", TEXTS)


def paused(place, *arguments):
    process = start(*arguments, first=at_call(*place), stdout=subprocess.PIPE)
    assert process.stdout.readline() == "paused\n"
    return ended(process)


def loaded(path, suffix):
    return np.load(path) if suffix == ".npy" else [row["embedding"] for row in results(path)]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def cut_short(monkeypatch, rows, *arguments):
    """Run `embed` until its disk is full, after so many rows."""
    from dunnock.jobs import vectors

    def write_all(file, offset, data, write_all=vectors.write_all, left=iter(range(rows))):  # noqa: B008
        is_record = offset > 0 and str(file.name).endswith(".resume")
        if is_record and next(left, None) is None:
            raise OSError("the disk is full")
        write_all(file, offset, data)

    with monkeypatch.context() as patch:
        patch.setattr(vectors, "write_all", write_all)
        assert "the same command resumes" in dunnock("embed", *arguments).err


@posix
@pytest.mark.heavy
@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("suffix", [".npy", ".jsonl"])
def test_a_stopped_embed_leaves_its_rows_and_resumes(source, tmp_path, vectors, name, suffix):
    (out := tmp_path / f"out{suffix}").write_text("old")
    arguments = "embed", source, "-o", out, *EXACT
    with paused(("dunnock.jobs.vectors.VectorDraft", "_advance", 12), *arguments) as process:
        assert "another process is writing" in dunnock(*arguments).err
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, out.read_text()) == (STOPS[name], "old")
    close(loaded(out.with_name(f"{out.name}.partial"), suffix), vectors[:12])
    done = dunnock(*arguments)
    assert done.code == 0 and "already has 12 rows" in done.err
    close(loaded(out, suffix), vectors)
    assert names(tmp_path) == ["in.txt", out.name]


@posix
@pytest.mark.parametrize("suffix", [".npy", pytest.param(".jsonl", marks=pytest.mark.heavy)])
def test_a_full_disk_leaves_whole_rows(source, tmp_path, vectors, suffix):
    arguments = "embed", source, "-o", (out := tmp_path / f"out{suffix}"), *EXACT
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with ended(start(*arguments, first=full, env=environment)) as process:
        assert process.communicate(timeout=PATIENCE)[1].endswith("partial: File too large\n")
    kept = loaded(out.with_name(f"{out.name}.partial"), suffix)
    assert len(kept) > 3
    close(kept, vectors[: len(kept)])
    assert f"already has {len(kept)} rows" in dunnock(*arguments).err
    close(loaded(out, suffix), vectors)


@pytest.mark.parametrize("suffix", [".npy", ".jsonl"])
@pytest.mark.parametrize(
    ("change", "kept"),
    [("none", 20), ("row", 5), ("fewer", 8), ("entry", 0), ("torn", 19), ("journal", None)],
)
def test_only_rows_that_still_hold_are_kept(
    source, tmp_path, monkeypatch, vectors, suffix, change, kept
):
    arguments = source, "-o", (out := tmp_path / f"out{suffix}"), *EXACT
    cut_short(monkeypatch, 20, *arguments)
    draft, journal = (out.with_name(f"{out.name}.{end}") for end in ("partial", "resume"))
    order = {"row": [*range(5), 39, *range(6, 40)], "fewer": range(8)}.get(change, range(40))
    write(source, [TEXTS[index] for index in order])
    if change == "entry":
        draft.write_bytes(draft.read_bytes()[:200].ljust(draft.stat().st_size, b"\0"))
    if change == "torn":
        journal.write_bytes(journal.read_bytes()[:-1])
    if change == "journal":  # release 0.1.0 wrote none
        journal.unlink()
    done = dunnock("embed", *arguments, "--threads", 1)
    assert ("starting over" if kept is None else f"already has {kept} rows") in done.err
    close(loaded(out, suffix), vectors[list(order)])


@pytest.mark.parametrize(
    "flags",
    [("--prompt", "q:"), ("--no-normalize",), ("--pooler-config", '{"pooling_type": "MEAN"}')],
)
def test_other_flags_start_over(source, tmp_path, monkeypatch, flags):
    cut_short(monkeypatch, 20, source, "-o", tmp_path / "out.npy", *EXACT)
    assert (
        "starting over" in dunnock("embed", source, "-o", tmp_path / "out.npy", *EXACT, *flags).err
    )
    dunnock("embed", source, "-o", tmp_path / "anew.npy", *EXACT, *flags)
    close(np.load(tmp_path / "out.npy"), np.load(tmp_path / "anew.npy"))


def test_a_model_whose_prompt_has_changed_starts_over(source, tmp_path, monkeypatch):
    folder = embedder(tmp_path / "model")
    monkeypatch.setattr(commands, "tiny_folder", lambda: folder)
    cut_short(monkeypatch, 20, source, "-o", tmp_path / "out.npy")
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    assert "starting over" in dunnock("embed", source, "-o", tmp_path / "out.npy").err


def test_a_finished_draft_that_was_not_renamed_is_kept(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", Mock(side_effect=PermissionError))
        assert dunnock("embed", source, "-o", tmp_path / "out.npy").code == 1
    assert "already has 40 rows" in dunnock("embed", source, "-o", tmp_path / "out.npy").err


def test_in_a_folder_that_takes_no_new_file_the_output_itself_is_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root could write there all the same
    with locked(tmp_path / "out"):
        with pytest.raises(BlockingIOError, match="another process"), locked(tmp_path / "out"):
            pass
        assert names(tmp_path) == ["out"]


def test_a_bad_row_of_the_earlier_run_is_reported_again(tmp_path, monkeypatch):
    source = write(tmp_path / "in.jsonl", ["{", *map(json.dumps, TEXTS)])
    cut_short(monkeypatch, 20, source, "-o", tmp_path / "out.npy")
    done = dunnock("embed", source, "-o", tmp_path / "out.npy")
    assert done.code == 1 and "line 1: the row is not" in done.err and "1 of 41 rows" in done.err


@posix
@pytest.mark.heavy
@pytest.mark.parametrize("name", STOPS)
def test_a_stopped_quantize_leaves_nothing_that_piles_up(tmp_path, name):
    arguments = "quantize", tiny_folder(), tmp_path / "out.gguf"
    program = f"import sys; sys.argv[1:] = {[*map(str, arguments)]}"
    place = at_call("dunnock.export.quantize", "_convert", 3)
    for _ in range(2):
        with ended(start("", first=place + program, stdout=subprocess.PIPE)) as process:
            assert process.stdout.readline() == "paused\n"
            process.send_signal(getattr(signal, name))
            assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (
                "",
                STOPS[name],
            )
        assert names(tmp_path) == ["out.gguf.dunnock-lock", "out.gguf.partial"] * (
            name == "SIGKILL"
        )
    assert typed(*arguments).code == 0 and names(tmp_path) == ["out.gguf"]


# Ctrl-C comes from inside a function, or from a finalizer that runs there.
RAISE = "signal.raise_signal(signal.SIGINT)"


@posix
@pytest.mark.heavy
@pytest.mark.parametrize(
    "place",
    [
        ("asyncio.BaseEventLoop", "create_task", RAISE),
        ("asyncio.BaseEventLoop", "run_until_complete", RAISE),
        ("asyncio.events.Handle", "_run", RAISE),
        ("dunnock.jobs.batch_output.Output", "add", "Finalized()"),
        ("pydantic.fields.FieldInfo", "__init__", RAISE),
    ],
    ids=lambda place: place[1],
)
def test_ctrl_c_anywhere_in_a_batch_ends_it_quietly(tmp_path, place):
    source, out = write(tmp_path / "in.jsonl", map(request, map(str, range(400)))), tmp_path / "out"
    owner, name, action = place
    with ended(start("batch", source, "-o", out, first=at_call(owner, name, 3, action))) as process:
        told = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130
    assert all(line.startswith("dunnock: stopped at") for line in told.splitlines()), told
