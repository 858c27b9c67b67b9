import gc
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest

from dunnock.errors import InvalidRequest, SchedulerError
from dunnock.jobs.batch import open_job
from dunnock.jobs.batch_output import Output, model_key, open_output, request_key
from dunnock.jobs.lines import MAX_ROW_CHARACTERS
from dunnock.jobs.responder import Reply, Responder, RouteCall
from tests.cli.commands import dunnock
from tests.contexts import tiny_folder
from tests.jobs.batches import at_call, by_id, ended, request, results, start, steady, write
from tests.server.serving import CHAT, HELLO, PATIENCE, TEXT, Steps, serving

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
FOUR = [request(name) for name in "abcd"]
# Holds a job at its fifth new result, while other requests are under way.
PAUSING = at_call("dunnock.jobs.batch_output.Output", "add", 5)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", FOUR)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def batch(source, out, *flags):
    # Timing decides which requests share a step, and an f16 cache would magnify the last bit.
    return dunnock("batch", source, "-o", out, "--kv-type", "f32", *flags)


def test_results_are_the_servers(source, out):
    requests = [
        request("chat", CHAT, messages=HELLO, max_tokens=4, seed=1, logprobs=True),
        request("text", TEXT, prompt=["a", "b"], max_tokens=2, temperature=0),
        request("embed", "/v1/embeddings", input=["one", "two"]),
        request("score", "/score", text_1="a", text_2=["b", "c"]),
        request("rerank", "/v1/rerank", query="a", documents=["b", "c"]),
        request("tokens", "/tokenize", prompt="héllo\u2028"),
        request("refused", TEXT, prompt="a", top_p=7),
    ]
    done = batch(write(source, requests), out)
    assert done.code == 0
    assert done.err.endswith("dunnock: 6 of 7 requests succeeded, and 1 failed\n")
    found = {each["custom_id"]: each for each in results(out)}
    with serving({str(tiny_folder()): tiny_folder()}, {"kv_type": "f32"}) as served:
        for each in requests:
            reply, result = (
                served.http.post(each["url"], json=each["body"]),
                found[each["custom_id"]],
            )
            assert list(result) == ["id", "custom_id", "response", "error"]
            assert list(result["response"]) == ["status_code", "request_id", "body"]
            assert result["response"]["status_code"] == reply.status_code
            assert steady(result["response"]["body"]) == steady(reply.json())
            assert (result["error"] is None) == (reply.status_code == 200)


def test_a_bad_line_gets_an_error_and_stops_nothing(source, out):
    bad = [
        ("{not json", None, "invalid_json_line"),
        ("{not json", None, "invalid_json_line"),
        ("[1]", None, "invalid_json_line"),
        ("[" * 100_000, None, "invalid_json_line"),
        ({"url": TEXT, "body": {}}, None, "invalid_custom_id"),
        (request(7), None, "invalid_custom_id"),
        (request("a"), None, "duplicate_custom_id"),
        (request("b", prompt="other"), None, "duplicate_custom_id"),
        (request("get") | {"method": "GET"}, "get", "invalid_method"),
        (request("no url") | {"url": None}, "no url", "invalid_url"),
        (request("no body") | {"body": "{}"}, "no body", "invalid_request"),
        (request("extra") | {"headers": {}}, "extra", "invalid_request"),
        ('{"custom_id": "twice", "body": {"n": 1, "n": 2}}', "twice", "invalid_json_line"),
        ('{"custom_id": "latin", "body": {"prompt": "caf\udce9"}}', "latin", "invalid_json_line"),
        (request("long", prompt="a" * MAX_ROW_CHARACTERS), "long", "line_too_long"),
    ]
    refused = {
        "stream": request("stream", prompt="a", stream=True),
        "route": request("route", "/v1/images"),
        "nan": request("nan", prompt="a", top_p=float("nan")),
        "\ud800": request("\ud800", prompt="\ud800"),
    }
    write(source, [*FOUR[:2], *(line for line, _, _ in bad), *refused.values(), *FOUR[2:]])
    assert batch(source, out).code == 0
    faults = [each for each in results(out) if each["response"] is None]
    assert [(each["custom_id"], each["error"]["code"]) for each in faults] == [b[1:] for b in bad]
    assert faults[6]["error"]["message"] == "line 9: custom_id 'a' is taken by line 1"
    statuses = {e["custom_id"]: e["response"]["status_code"] for e in results(out) if e["response"]}
    assert statuses == dict.fromkeys("abcd", 200) | dict.fromkeys(refused, 400) | {"route": 404}
    before = out.read_bytes()
    assert "4 of 23 requests succeeded" in batch(source, out).err
    assert out.read_bytes() == before


def test_it_says_why_when_every_request_fails(source, out):
    write(source, [request(name, prompt="a", top_p=7) for name in "ab"])
    for _ in ("answering", "resuming"):
        told = batch(source, out).err
        assert "the first failure: top_p must be" in told
        assert "0 of 2 requests succeeded" in told


def test_how_the_files_were_saved_changes_nothing(source, out, tmp_path):
    batch(source, out)
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b" \r\n\r\n").strip())
    batch(source, tmp_path / "again.jsonl")
    assert by_id(tmp_path / "again.jsonl") == by_id(out)
    out.write_bytes(b"\xef\xbb\xbf" + out.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert "already has 4 of 4" in batch(source, out).err


def test_a_file_cut_at_any_byte_resumes(source, out):
    def run():
        with open_job(source) as job, open_output(out) as file:
            output = Output(file, out, "0" * 12)
            job.resume(output)
            job.run(output, echo)

    write(source, [FOUR[0], "bad", FOUR[1]])
    run()
    whole = out.read_bytes()
    for size in range(len(whole)):
        out.write_bytes(whole[:size] + b"\0" * (size % 2))
        run()
        assert out.read_bytes() == whole


def echo(requests):
    return (Reply(each.key, "id", 200, "{}") for each in requests)


def test_new_lines_and_deleted_results_are_answered(source, out):
    batch(source, out)
    kept = b"".join(out.read_bytes().splitlines(keepends=True)[1:])
    out.write_bytes(kept)
    assert batch(write(source, [request("e"), *FOUR[::-1]]), out).code == 0
    assert out.read_bytes().startswith(kept)
    assert sorted(each["custom_id"] for each in results(out)) == list("abcde")


def test_the_output_of_another_job_is_left_alone(source, out, tmp_path):
    batch(source, out)
    ours = out.read_bytes()
    other = write(tmp_path / "other.jsonl", [request(name, prompt="Bye") for name in "abcd"])
    for content, given, flags, why in [
        (ours + b'{"id":', other, (), "answers no request in"),
        (ours, source, ("--precision", "q8_0"), "another model"),
        (ours, source, ("--pooler-config", '{"pooling_type": "MEAN"}'), "another model"),
        (ours * 2, source, (), "a second time"),
        (ours.replace(b"batch_req_1_", b"batch_req_2_"), source, (), "later release"),
        (ours + b"a note\n" + ours, source, (), "line 5 of"),
        (ours + b'{"a": 1}', source, (), "not a result"),
        (b"my only copy", source, (), "not a result"),
        (b'{"id": "batch_req_123", "custom_id": "a"}\n', source, (), "not a result"),
    ]:
        out.write_bytes(content)
        done = batch(given, out, *flags)
        assert (done.code, out.read_bytes()) == (1, content)
        assert why in done.err


def test_version_1_of_the_ids_never_changes():
    assert model_key(b"", None) == "e3b0c44298fc"  # SHA-256 of nothing
    assert model_key(b"m", '{"b":1, "a":2}') == "d08a288ee606"
    assert request_key("é", 2) == "3061a50077de5b0d41cc7c86786b4143"


def test_files_that_cannot_be_a_job(source, out, tmp_path):
    assert "is the input too" in batch(source, source).err
    assert "must be a file" in batch(source, tmp_path).err
    assert "must be a file" in batch(tmp_path, out).err
    assert "No such file" in batch(tmp_path / "none", out).err
    assert "--replicas needs --ray" in batch(source, out, "--replicas", 2).err
    source.write_text(json.dumps(FOUR, indent=2))
    assert "has no request" in batch(source, out).err
    assert not out.exists()
    assert (batch(write(source, []), out).code, out.read_bytes()) == (0, b"")


@pytest.mark.parametrize("lines", [FOUR[:2], FOUR[::-1]])
def test_an_input_that_changes_in_mid_job_is_noticed(source, out, lines):
    with open_job(source) as job, open_output(out) as file:
        write(source, lines)
        with pytest.raises(InvalidRequest, match="changed while"):
            job.run(Output(file, out, "0"), echo)


def test_the_scheduler_is_kept_full_and_little_is_read_ahead():
    read, busy = [], []
    body = json.dumps({"prompt": "a", "max_tokens": 8, "ignore_eos": True})
    requests = (read.append(key) or RouteCall(key, TEXT, body) for key in range(10**6))
    options = {"backend": "reference", "max_concurrent": 8}
    with closing(Responder("tiny", str(tiny_folder()), options)) as responder:
        responder._llm.engine.batcher.on_step = lambda report: busy.append(report.tokens)
        with closing(responder.replies(requests)) as replies:
            for count, _ in zip(range(40), replies, strict=False):
                assert len(read) <= count + 128
    assert max(busy) >= 8


def test_a_dead_engine_is_not_blamed_on_the_requests():
    body = json.dumps({"prompt": "a"})
    with closing(Responder("tiny", str(tiny_folder()), {"backend": "reference"})) as responder:
        with Steps(responder._llm) as steps:
            steps.fault = SystemExit()
        with pytest.raises(SchedulerError, match=r"^the engine has stopped: SystemExit"):
            list(responder.replies([RouteCall(0, TEXT, body)]))


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_lines(source, out):
    def held(count):
        write(source, (request(f"{key}") for key in range(count)))
        out.unlink(missing_ok=True)
        samples = []

        def sampling(requests):
            yield from echo(requests)
            gc.collect()  # which also empties the interpreter's free lists
            samples.append(tracemalloc.get_traced_memory()[0])

        tracemalloc.start()
        for _ in ("run", "resume"):
            with open_job(source) as job, open_output(out) as file:
                output = Output(file, out, "0")
                job.resume(output)
                job.run(output, sampling)
                assert job.done == count
        tracemalloc.stop()
        return max(samples)

    assert held(2000) < held(200) + 30_000  # a list of the lines' numbers would take 70,000


@pytest.mark.heavy
@posix
def test_every_way_to_stop_resumes(source, out):
    slow = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
    names = [f"r{key}" for key in range(40)]
    write(source, (request(name, **slow) for name in names))

    def paused():
        process = start("batch", source, "-o", out, first=PAUSING, stdout=subprocess.PIPE)
        assert process.stdout.readline() == "paused\n"
        return process

    with ended(paused()):
        second = batch(source, out)
    assert "another process is writing" in second.err
    with ended(paused()) as process:
        process.send_signal(signal.SIGINT)
        told = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 130
        assert told.splitlines()[-1].endswith("at 8 of 40 results; the same command resumes")
    room = (out.stat().st_size + 3000,) * 2
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, {room})"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with ended(start("batch", source, "-o", out, first=full, env=environment)) as process:
        told = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 1
        assert told.endswith(f"dunnock: error: cannot write to {out}: File too large\n")
    before = out.read_bytes()
    assert len(results(out)) < 40
    assert batch(source, out).code == 0
    assert out.read_bytes().startswith(before)
    assert sorted(each["custom_id"] for each in results(out)) == sorted(names)
    assert not any(each["error"] for each in results(out))
