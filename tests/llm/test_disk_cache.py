"""The prefix cache on disk, through `LLM`. A new `LLM` on the same folder stands for a restart."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import LLM, SamplingParams
from dunnock.backends.cpu.jit.isa import supported
from dunnock.core.cache_folder import CacheFolder
from dunnock.errors import InvalidRequest
from tests.cli.commands import dunnock
from tests.contexts import before_each_pass, random_tokens, tiny_folder
from tests.server.serving import until

SCORED = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=3)
PROMPT = random_tokens(300)
FOUND = 288  # its full pages


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def answer(cache, prompt=PROMPT, kind="plain", source=None, **options):
    with LLM(source or tiny_folder(kind=kind), prefix_cache_dir=cache, **options) as llm:
        [completion] = llm.generate([prompt], SCORED)
        with llm.engine.context.lock:
            llm.engine.context.sequences.audit()
    return completion


def entries(cache):
    """The oldest first."""
    return sorted((cache / "prefixes").iterdir(), key=lambda path: path.stat().st_mtime_ns)


def size(cache):
    return sum(path.stat().st_size for path in entries(cache))


@pytest.mark.parametrize(
    ("kind", "kv_type"),
    [
        ("plain", "f16"),
        ("wide", "q8_0"),
        ("hybrid", "q4_0"),
        ("windowed", "f16"),
        ("hybrid", "f32"),
    ],
)
def test_a_hit_computes_only_the_rest_and_gives_the_same_bits(cache, kind, kv_type):
    options = {"kv_type": kv_type, "speculate": "off"}
    afresh = answer(None, kind=kind, **options)
    assert answer(cache, kind=kind, **options).cached_tokens == 0
    with LLM(tiny_folder(kind=kind), prefix_cache_dir=cache, **options) as llm:
        steps = []
        before_each_pass(llm.engine.context, steps.append)
        [hit] = llm.generate([PROMPT], SCORED)
        assert llm.stats().cache_hit_tokens == hit.cached_tokens == FOUND
    assert hit.logprobs == afresh.logprobs
    assert sum(len(step.tokens) for step in steps) == len(PROMPT) - FOUND + 5


def test_the_reference_backend_finds_its_own_entries_only(cache):
    answer(cache)
    first, second = (answer(cache, backend="reference") for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, FOUND)
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_conversation_grows_over_restarts(cache, kind):
    prompt, found = PROMPT, 0
    for turn in range(3):
        completion = answer(cache, prompt, kind)
        assert completion.cached_tokens >= found
        assert completion.logprobs == answer(None, prompt, kind).logprobs
        found = len(prompt) // 32 * 32
        prompt = [*prompt, *completion.token_ids, *random_tokens(90, turn + 1)]


def test_a_fine_tune_that_differs_in_one_weight_never_matches(cache, tmp_path):
    answer(cache, source=(folder := shutil.copytree(tiny_folder(), tmp_path / "model")))
    path = folder / "model.safetensors"
    weights, status = load_file(path), path.stat()
    weights["model.layers.0.mlp.up_proj.weight"][5, 7] += 1  # in no row that dumps sample
    save_file(weights, path, metadata={"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with LLM(folder) as tuned, LLM(tiny_folder()) as base:
        assert tuned.model.identity == base.model.identity
    assert answer(cache, source=folder).cached_tokens == 0
    assert answer(cache).cached_tokens == FOUND  # the original, at another path


@pytest.mark.parametrize(
    "options", [{"precision": "q8_0"}, {"precision": "f32"}, {"kv_type": "f32"}], ids=str
)
def test_other_arithmetic_never_matches(cache, options):
    answer(cache)
    assert answer(cache, **options).cached_tokens == 0


@pytest.mark.heavy
def test_another_instruction_set_never_matches(cache, monkeypatch):
    if len(supported()) < 2:
        pytest.skip("this CPU has one instruction set")
    answer(cache)
    monkeypatch.setenv("DUNNOCK_ISA", supported()[1].name)
    assert answer(cache).cached_tokens == 0


def test_threads_and_the_size_of_the_context_do_not_matter(cache):
    afresh = answer(cache)
    hit = answer(cache, threads=1, max_model_len=320, max_concurrent=1, kv_cache_tokens=320)
    assert (hit.cached_tokens, hit.logprobs) == (FOUND, afresh.logprobs)


DAMAGE = {
    "a flipped bit": lambda data, other: bytes([data[0] ^ 1]) + data[1:],
    "cut off": lambda data, other: data[:-20],
    "longer": lambda data, other: data + b"\0",
    "empty": lambda data, other: b"",
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_ends_the_hit_and_is_written_again(cache, damage):
    afresh = answer(cache)
    *_, third, second, _ = paths = entries(cache)  # a prefix's first page counts as its newest
    for path in paths[:-2]:
        path.write_bytes(DAMAGE[damage](third.read_bytes(), second.read_bytes()))
    for found in (64, FOUND):
        hit = answer(cache)
        assert (hit.cached_tokens, hit.logprobs) == (found, afresh.logprobs)


def test_a_hybrid_falls_back_to_an_earlier_snapshot_whichever_entry_is_damaged(cache):
    prompt = [*random_tokens(70), 2, *random_tokens(70, 1)]  # the end token suggests a snapshot
    afresh, found = answer(cache, prompt, "hybrid"), []
    for path in entries(cache):
        path.write_bytes(path.read_bytes()[::-1])
        hit = answer(cache, prompt, "hybrid")
        assert hit.logprobs == afresh.logprobs
        found.append(hit.cached_tokens)
    # Two pages before each snapshot. The last snapshot does without the first.
    assert sorted(found) == [0, 0, 64, 64, 64, 128]


def test_the_least_recently_used_go_first_and_a_prefix_shrinks_from_its_end(cache):
    first, second, third = (random_tokens(300, seed) for seed in range(3))
    answer(cache, first)
    cap = 2.6 * (size(cache) + 9 * 4096)
    (foreign := cache / "prefixes" / "notes.txt").write_text("kept")
    os.utime(foreign, (0, 0))
    for prompt in (second, first, third):
        answer(cache, prompt, prefix_cache_gb=cap / 1e9)
        assert size(cache) <= cap
    found = [answer(cache, prompt).cached_tokens for prompt in (first, second, third)]
    assert found[0] == found[2] == FOUND and 0 < found[1] < FOUND
    assert foreign.read_text() == "kept"


def test_a_prompt_that_is_larger_than_the_cap_keeps_its_start(cache):
    for _ in range(2):
        hit = answer(cache, prefix_cache_gb=50e-6)
    assert 0 < hit.cached_tokens < FOUND and size(cache) <= 50_000


def test_a_full_disk_costs_only_the_cache(cache, monkeypatch, caplog):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    afresh = answer(None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", full)  # the last call before a draft becomes an entry
        assert answer(cache).logprobs == afresh.logprobs
    assert entries(cache) == [] and caplog.text.count("No space left") == 1


def test_running_out_of_memory_in_a_read_is_a_miss(cache, monkeypatch):
    def failing(*arguments):
        raise MemoryError

    afresh = answer(cache)
    monkeypatch.setattr(CacheFolder, "read", failing)
    miss = answer(cache)
    assert (miss.cached_tokens, miss.logprobs) == (0, afresh.logprobs)


def test_the_folder_may_be_removed_while_it_is_in_use(cache):
    with LLM(tiny_folder(), prefix_cache_dir=cache) as llm:
        llm.generate([PROMPT], SCORED)
        until(lambda: len([path for path in (cache / "prefixes").iterdir() if not path.suffix]) > 8)
        shutil.rmtree(cache)
        assert llm.generate([PROMPT], SCORED)[0].cached_tokens == FOUND
    assert answer(cache).cached_tokens == FOUND


def test_a_page_that_is_reused_before_a_slow_disk_takes_it_is_dropped(cache, monkeypatch):
    go, write = threading.Event(), CacheFolder.write
    monkeypatch.setattr(CacheFolder, "write", lambda *given: go.wait() and write(*given))
    other = random_tokens(300, 1)
    with LLM(tiny_folder(), prefix_cache_dir=cache, kv_cache_tokens=320, max_concurrent=1) as llm:
        try:
            afresh = llm.generate([PROMPT], SCORED) + llm.generate([other], SCORED)
        finally:
            go.set()
    hits = [answer(cache, prompt) for prompt in (PROMPT, other)]
    assert [hit.logprobs for hit in hits] == [each.logprobs for each in afresh]
    assert hits[0].cached_tokens < hits[1].cached_tokens == FOUND


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_stream_gets_a_token_for_each_slice_of_a_long_read(cache, monkeypatch, kind):
    afresh = answer(cache, kind=kind)
    monkeypatch.setattr("dunnock.engine.policy.step_seconds", lambda streams: 0)  # a page a step
    with LLM(tiny_folder(kind=kind), prefix_cache_dir=cache, speculate="off") as llm:
        steps = []
        before_each_pass(llm.engine.context, steps.append)
        long = SamplingParams(max_tokens=20, ignore_eos=True)
        _, hit, twin = llm.generate([[5], PROMPT, PROMPT], [long, SCORED, SCORED])
    assert [len(step.tokens) for step in steps[:8]] == [1] * 8
    assert hit.cached_tokens == twin.cached_tokens == FOUND
    assert hit.logprobs == twin.logprobs == afresh.logprobs


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_crowded_engines_that_share_a_small_folder_give_the_same_bits(cache, kind):
    random = np.random.default_rng(0)
    prompts = [
        random_tokens(int(random.integers(40, 260)), seed % 3) + random_tokens(20, 9 + seed)
        for seed in range(12)
    ]
    with LLM(tiny_folder(kind=kind)) as llm:
        expected = [each.logprobs for each in llm.generate(prompts, SCORED)]

    def run(_):
        options = {"prefix_cache_dir": cache, "prefix_cache_gb": 2e-4, "kv_cache_tokens": 400}
        with LLM(tiny_folder(kind=kind), **options) as llm:
            return [each.logprobs for each in llm.generate(prompts, SCORED)]

    with ThreadPoolExecutor(2) as engines:
        assert list(engines.map(run, range(4))) == [expected] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_only_the_owner_can_read_or_list_the_entries(cache):
    (cache / "prefixes").mkdir(0o755, parents=True)
    answer(cache, kind="hybrid")
    assert {path.stat().st_mode & 0o077 for path in cache.rglob("*")} == {0}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prefix_cache_gb": 1}, "needs prefix_cache_dir"),
        ({"prefix_cache_dir": 1}, "a folder's path"),
        ({"prefix_cache_dir": __file__}, "prefix_cache_dir cannot be"),
        *(({"prefix_cache_dir": "a", "prefix_cache_gb": n}, "above 0") for n in (0, "1", np.nan)),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_read(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        LLM("no such model", **options)


def test_dunnock_run_finds_the_prompt_of_an_earlier_run(cache):
    words = "Hello world " * 60, "--max-tokens", 1, "--json", "--prefix-cache-dir", cache
    assert '"cached_tokens": 0' in dunnock("run", *words).out
    assert '"cached_tokens": 0' not in dunnock("run", *words).out


@pytest.mark.heavy
def test_a_prefix_outlasts_a_kill(cache):
    script = (
        "import dunnock; "
        f"llm = dunnock.LLM({str(tiny_folder())!r}, prefix_cache_dir={str(cache)!r}); "
        f"llm.generate([{PROMPT}], dunnock.SamplingParams(max_tokens=1)); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        try:
            until(lambda: sum(not path.suffix for path in cache.glob("prefixes/*")) == 9)
        finally:
            process.kill()
    hit = answer(cache)
    assert (hit.cached_tokens, hit.logprobs) == (FOUND, answer(None).logprobs)


@pytest.mark.heavy
def test_a_backend_that_cannot_store_prefixes_says_so(cache, caplog):
    answer(cache, backend="torch", device="cpu")
    assert "prefix_cache_dir has no effect, because the torch backend" in caplog.text
