import json
import os
import subprocess
import sys

import pytest

from dunnock import LLM, SamplingParams
from tests.cli.commands import arguments, dunnock
from tests.contexts import tiny_folder

SHORT = ("--max-tokens", 6, "--seed", 1)
PARAMS = SamplingParams(max_tokens=6, seed=1)


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_folder(), backend="reference") as llm:
        yield llm


def test_it_answers_as_the_library_does(llm):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    chatted, raw = llm.chat(messages, PARAMS).text, llm.generate("Hi", PARAMS)[0].text
    assert dunnock("run", "Hi", "--system", "Be brief", *SHORT) == (0, chatted + "\n", "")
    assert dunnock("run", "Hi", "--raw", *SHORT) == (0, raw + "\n", "")


@pytest.mark.parametrize("stdin", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_a_piped_prompt_is_read_however_it_was_saved(llm, stdin):
    result = json.loads(dunnock("run", "--raw", "--json", *SHORT, stdin=stdin).out)
    assert result["prompt_token_ids"] == llm.tokenizer.encode("a\nb")


def test_json_has_a_line_for_each_answer():
    flags = ("--n", 2, "--logprobs", 1, "--prompt-logprobs", 0, "--logit-bias", "70=100")
    answers = list(map(json.loads, dunnock("run", "Hi", "--json", *flags, *SHORT).out.splitlines()))
    assert [answer["token_ids"] for answer in answers] == [[70] * 6] * 2
    assert len(answers[1]["logprobs"][0]["top"]) == 1 and answers[1]["prompt_logprobs"][0] is None


def test_control_characters_reach_a_pipe_but_not_a_terminal(llm):
    flags = ("--max-tokens", 1, "--logit-bias", f"{llm.tokenizer.encode(chr(27))[0]}=100")
    assert dunnock("run", "Hi", *flags).out == "\x1b\n"
    assert dunnock("run", "Hi", *flags, terminal=True).out == "\N{SYMBOL FOR ESCAPE}\n"


def test_a_full_context_is_reported():
    result = dunnock("run", "Hi", "--raw", "--ignore-eos", "--kv-cache-tokens", 9)
    assert "lowered from 512 to 9" in result.err and "full at 9 tokens" in result.err


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"", "prompt is empty"),
        ([], b"\xff\xfeH\0", "not UTF-8"),
        (["\udcff"], b"", "Unicode"),
        (["Hi", "--temperature", "nan"], b"", "temperature"),
        (["Hi", "--logit-bias", "5"], b"", "ID=BIAS"),
        (["Hi", "--logit-bias", "5=1", "--logit-bias", "5=2"], b"", "twice"),
        (["Hi", "--n", 2], b"", "--json"),
        (["Hi", "--raw", "--system", "x"], b"", "--system"),
        (["Hi", "--precision", "f8"], b"", "precision"),
        (["Hi", "--max-model-len", 4], b"", "at most 4"),
    ],
)
def test_a_mistake_gets_one_line(flags, stdin, message):
    code, out, err = dunnock("run", *flags, stdin=stdin)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


def test_a_closed_pipe_ends_it_quietly():
    command = [sys.executable, "-m", "dunnock", *arguments("run", "Hi", "--ignore-eos")]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b"" and done.returncode == 141


def test_version():
    shown = subprocess.check_output([sys.executable, "-m", "dunnock", "--version"], text=True)
    assert shown.startswith("dunnock 0.")


def test_a_plain_run_imports_nothing_slow_that_it_does_not_need():
    command = [sys.executable, "-X", "importtime", "-m", "dunnock", "run", tiny_folder(), "Hi"]
    done = subprocess.run([*command, "--max-tokens", "1"], capture_output=True, check=True)
    imported = {line.rpartition(b"|")[2].strip().decode() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"asyncio", "gguf", "huggingface_hub", "pydantic", "rich", "PIL"}
