"""Whole processes in hard surroundings."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dunnock
from dunnock import LLM, SamplingParams
from dunnock.backends.cpu import pool
from tests.contexts import feed, load, new_context, tiny_folder
from tests.tiny import tiny_model

ANSWER = """
from dunnock import LLM, SamplingParams
def answer():
    with LLM(sys.argv[1]) as llm:
        print(llm.generate("Once", SamplingParams(max_tokens=8, temperature=0))[0].token_ids)
"""
# Slows one function down and counts its calls. The thread of the first one takes a Ctrl-C, as any
# thread may, which does not wake a main thread that is waiting.
INTERRUPTED = """
import os, pkgutil, signal, threading, time
from dunnock.backends.cpu import executor
from dunnock.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
executor._PART_WORK = 1  # so that a tiny model's step has many parts, as a large one's does
owner, _, name = sys.argv.pop(1).rpartition(".")
owner = pkgutil.resolve_name(owner)
function, once = getattr(owner, name), threading.Lock()
def slowly(*arguments):
    os.write(1, b".")
    time.sleep(0.5)
    if once.acquire(blocking=False):
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    return function(*arguments)
setattr(owner, name, slowly)
main()
"""


def python(program, *arguments, folder=None, **environment):
    command = [sys.executable, "-c", f"import sys\n{program}", *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.fixture(scope="module")
def answer():
    with LLM(tiny_folder()) as llm:
        return f"{llm.generate('Once', SamplingParams(max_tokens=8, temperature=0))[0].token_ids}\n"


def test_an_install_and_a_model_are_only_read(tmp_path, answer):
    shutil.copytree(Path(dunnock.__file__).parent, tmp_path / "dunnock")
    shutil.copytree(tiny_folder(), tmp_path / "model")
    paths = [tmp_path, *tmp_path.rglob("*")]

    def allow(writing):
        for path in paths:
            path.chmod(0o755 if writing else 0o555)

    allow(writing=False)
    try:
        # Root may write anywhere, so look for changes too. Python's own caching is optional.
        times = [path.stat().st_mtime_ns for path in paths]
        program = f"{ANSWER}answer()\nprint(sys.modules['dunnock'].__path__[0])"
        done = python(
            program, "model", folder=tmp_path, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1
        )
        assert (done.stdout, done.stderr) == (f"{answer}{tmp_path / 'dunnock'}\n", "")
        assert [path.stat().st_mtime_ns for path in paths] == times
    finally:
        allow(writing=True)


@pytest.mark.heavy
@pytest.mark.parametrize("first", ["total", "answer"])
def test_a_host_program_may_use_numba_before_after_and_meanwhile(tmp_path, answer, first):
    program = f"""{ANSWER}
from concurrent.futures import ThreadPoolExecutor
def total():
    import numba
    @numba.njit(parallel=True)
    def add(count):
        result = 0
        for index in numba.prange(count):
            result += index
        return result
    assert add(1000) == 499500
if {first!r} == "answer":
    answer()
with ThreadPoolExecutor(1) as threads:
    meanwhile = threads.submit(answer)
    total()
    meanwhile.result()
total()
answer()
"""
    done = python(program, tiny_folder(), DUNNOCK_CACHE_DIR=tmp_path)
    assert (done.returncode, done.stdout) == (0, answer * (2 + (first == "answer"))), done.stderr


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot send itself Ctrl-C there")
@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("run", "weights.PackedMatrix.pack"),
        ("run", "jit.compiler.optimized"),
        ("run", "pool.ThreadPool.replay"),
        ("embed", "pool.ThreadPool.replay"),
        ("bench", "pool.ThreadPool.replay"),
        ("batch", "pool.ThreadPool.replay"),
        ("serve", "pool.ThreadPool.replay"),
    ],
)
def test_ctrl_c_ends_a_command_without_finishing_the_work_under_way(tmp_path, command, function):
    model = tiny_model(tmp_path / "model", num_hidden_layers=8)  # about 60 tensors and stages
    (tmp_path / "texts.txt").write_text("A bird sings\n")
    request = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    (tmp_path / "requests.jsonl").write_text(json.dumps(request | {"body": {"prompt": "A bird"}}))
    rest = {
        "run": ["Hello"],
        "embed": [tmp_path / "texts.txt", "-o", tmp_path / "vectors.npy"],
        "bench": ["--prompt", 8],
        "batch": [tmp_path / "requests.jsonl", "-o", tmp_path / "replies.jsonl"],
        "serve": ["--port", 0],
    }[command]
    cold = {"DUNNOCK_CACHE_DIR": tmp_path / "cache"} if "compiler" in function else {}
    done = python(INTERRUPTED, f"dunnock.backends.cpu.{function}", command, model, *rest, **cold)
    assert done.returncode == 128 + signal.SIGINT
    assert 0 < done.stdout.count(".") <= 12 and "Traceback" not in done.stderr


def test_ctrl_c_on_any_line_of_a_step_leaves_the_cpu_backend_sound():
    model = load("cpu")
    wanted = feed(new_context(model), [5, 6, 7])

    def is_interrupted(context, lines):
        def trace(frame, event, _):
            nonlocal lines
            if frame.f_code.co_name not in ("forward", "bind", "_prepare"):
                return None
            is_ours = "cpu" in Path(frame.f_code.co_filename).parts
            if is_ours and event == "line" and not (lines := lines - 1):
                signal.raise_signal(signal.SIGINT)
            return trace

        previous = sys.gettrace()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(trace)
        try:
            feed(context, [5, 6, 7])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
            signal.signal(signal.SIGINT, handler)
        return False

    for line in range(1, 100):
        context, shared = new_context(model), pool.shared_pool()
        shared._scratch_size = 0  # as when a larger model needs more
        if not is_interrupted(context, line):
            break
        assert (feed(context, [5, 6, 7]) == wanted).all()
        assert shared._board[pool.Board.SCRATCH] == shared._scratch.ctypes.data
    assert 10 < line < 99
