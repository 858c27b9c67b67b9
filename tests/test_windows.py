"""The commands as a Windows user runs them, on Windows' own Python under Wine.

Wine shows the whole file system as one drive, so a path needs no translation.
"""

import json
import re
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest

from dunnock import LLM, SamplingParams
from tests.contexts import tiny_folder
from tests.jobs.batches import request, results, write
from tests.other_pythons import OtherPython
from tests.server.serving import PATIENCE, TEXT
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy

GREEDY = SamplingParams(max_tokens=12, temperature=0)
HOLD_OPEN = "import sys; file = open(sys.argv[1], 'rb'); print(flush=True); sys.stdin.read()"
HOLD_MODEL = "import sys, dunnock; m = dunnock.LLM(sys.argv[1]); print(flush=True); input()"
HOLD_OUTPUT = """
import sys, pathlib
from dunnock.jobs.batch_output import open_output
with open_output(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""
# Wine cannot look into a pipe of Linux, so Windows' Python makes one of its own.
PIPING = """
import subprocess, sys
sys.exit(subprocess.run([sys.executable, *sys.argv[2:]], input=sys.argv[1].encode()).returncode)
"""
# Prints the bytes that are committed from the start of a large cache, as its use grows.
COMMITTED = """
import ctypes, sys
from dunnock import ModelConfig
from tests.contexts import feed, new_context

context = new_context(ModelConfig().load(sys.argv[1]), n_ctx=1 << 21, n_batch=512)
start = context.sequences.executor._memory.paged.memory.ctypes.data
for count in (1, 9000):
    feed(context, [5] * count)
    region = (ctypes.c_uint64 * 6)()  # MEMORY_BASIC_INFORMATION
    ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(start), region, ctypes.c_size_t(48))
    print(region[3])
"""


@pytest.fixture(scope="module")
def windows():
    return OtherPython("windows-python")


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_folder()) as llm:
        yield llm


def command(name, *rest):
    return "-m", "dunnock", name, tiny_folder(), *rest


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()


def test_run_notices_unused_piped_text_and_reads_it_as_a_file(windows):
    flags = "Hi", "--max-tokens", 1
    for more, stdin, notices in (((), "report", 1), ((), "", 0), (("--file", "-"), "report", 0)):
        code, _, err = windows.run("-c", PIPING, stdin, *command("run", *flags, *more))
        assert (code, err.count("--file -")) == (0, notices)


def test_run_gives_the_same_answer_and_pipes_every_script(windows, llm):
    flags = "--raw", "--max-tokens", 12, "--temperature", 0
    answer = json.loads(windows.output(*command("run", *flags, "--json"), stdin="Привет, 世界"))
    assert answer["token_ids"] == llm.generate("Привет, 世界", GREEDY)[0].token_ids
    assert windows.output(*command("run", "Hi", "--choices", "Привет, 世界")) == "Привет, 世界\n"
    code, _, err = windows.run("-m", "dunnock", "info", "модели/нет.gguf")
    assert code == 1 and "модели/нет.gguf" in err


def test_serve(windows, llm):
    with running(windows.start(*command("serve", "--port", 0))) as server:
        url = next(filter(None, (re.search(r" at (http\S+)", line) for line in server.stderr)))[1]
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
            body = {"prompt": ["Once", "Hello"], "max_tokens": 12, "temperature": 0}
            texts = [choice["text"] for choice in http.post(TEXT, json=body).json()["choices"]]
            assert texts == [answer.text for answer in llm.generate(body["prompt"], GREEDY)]
            assert http.post(TEXT, json=body | {"stream": True}).text.endswith("[DONE]\n\n")
            assert "<title>" in http.get("/").text


def test_embed_keeps_its_work_if_the_output_is_open_elsewhere(windows, llm, tmp_path):
    (source := tmp_path / "texts.txt").write_bytes("A bird\r\nПтица\r\n".encode())
    embed = command("embed", source, "-o", out := tmp_path / "out.npy")
    out.write_text("old")
    with running(windows.start("-c", HOLD_OPEN, out)) as reader:
        reader.stdout.readline()
        code, _, err = windows.run(*embed)
    assert code == 1 and "another program has it open" in err and out.read_text() == "old"
    wanted = llm.embed(["A bird", "Птица"])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy.partial"), wanted, atol=1e-6)
    assert "already has 2 rows" in windows.run(*embed)[2]
    np.testing.assert_allclose(np.load(out), wanted, atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "texts.txt"]


def test_batch_resumes_and_its_lock_keeps_out_writers_alone(windows, tmp_path):
    source = write(tmp_path / "in.jsonl", map(request, "abc"))
    batch = command("batch", source, "-o", out := tmp_path / "out.jsonl")
    windows.output(*batch)
    out.write_bytes(out.read_bytes()[:-20])
    with running(windows.start("-c", HOLD_OUTPUT, out)) as writer:
        writer.stdout.readline()
        assert "another process is writing" in windows.run(*batch)[2]
        reading = "import sys; print(open(sys.argv[1]).read(6))"
        assert windows.output("-c", reading, out) == '{"id":\n'
    windows.output(*batch)
    assert sorted(each["custom_id"] for each in results(out)) == list("abc")


def test_a_loaded_model_can_be_replaced(windows, tmp_path):
    quantize = command("quantize", out := tmp_path / "model.gguf")
    windows.output(*quantize)
    with running(windows.start("-c", HOLD_MODEL, out)) as holder:
        holder.stdout.readline()
        windows.output(*quantize, "--type", "Q4_0")


def test_a_kv_cache_is_committed_as_it_fills(windows, tmp_path):
    folder = tiny_model(tmp_path, max_position_embeddings=16384)
    first, later = map(int, windows.output("-c", COMMITTED, folder).split())
    assert first < 9000 * 256 < later < 8 << 20  # of 512 MiB, at 256 bytes a token


def test_the_quick_tests_of_pages_states_and_pipes_pass(windows):
    tests = "core/test_dumps.py", "engine/test_states.py", "cli/test_run.py"
    assert " passed" in windows.pytest("-m", "not heavy", *(f"tests/{name}" for name in tests))
