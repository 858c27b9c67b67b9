"""Every row of docs/reference/limits.md, tried just past the value that the page gives."""

import http.client
import io
import json
import re
import struct
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from dunnock import LLM, ModelConfig, PoolerConfig, SamplingParams, Tokenizer
from dunnock.cli import perplexity
from dunnock.cli.attachments import read_files
from dunnock.errors import DunnockError, InvalidRequest
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.formats.pictures import read_pictures
from dunnock.jobs import batch_input
from dunnock.jobs.labelling.prompts import PromptTemplate
from dunnock.jobs.labelling.source import Source
from dunnock.jobs.texts import read_texts
from dunnock.library.config import config_tables
from dunnock.sampling.grammars import grammar_of
from dunnock.server import connection, models
from dunnock.server.settings import ServerSettings
from dunnock.text.chat import image_parts
from dunnock.text.chat.prompting import next_turn
from dunnock.text.jinja import budget
from dunnock.text.jinja.sandbox import Template
from tests import gguf_files
from tests.contexts import load, tiny_folder
from tests.seeing import asking, noise, saved
from tests.server.serving import CHAT, HELLO, JSON, TEXT, Served, serving
from tests.text.vocabularies import MARKERS, byte_level, write_folder
from tests.tiny import tiny_model

TESTS = Path(__file__).parent
_PAGE = (TESTS.parent / "docs" / "reference" / "limits.md").read_text(encoding="utf-8")
LIMITS = {
    what: int(value.replace(",", ""))
    for what, value in re.findall(r"^\| (.+?) \| (\d+(?:,\d{3})*)", _PAGE, re.MULTILINE)
}


@dataclass
class Rig:
    """Ways to try something. Each raises a `DunnockError` for a refusal."""

    llm: LLM
    served: Served
    folder: Path

    def generate(self, **params):
        self.llm.generate("a", SamplingParams(max_tokens=1, **params))

    def chat(self, messages=HELLO, **options):
        self.llm.chat(messages, SamplingParams(max_tokens=1), **options)

    def post(self, path, status=400, size=0, **body):
        reply = self.served.http.post(path, content=json.dumps(body).ljust(size), headers=JSON)
        assert reply.status_code == status
        raise InvalidRequest(reply.json()["error"]["message"])

    def file(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def gguf(self, metadata=(), tensors=()):
        open_checkpoint(gguf_files.write(self.folder / "a.gguf", metadata, tensors))

    def claim(self, tensors=0, keys=0):
        open_checkpoint(self.file("a.gguf", b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)))

    def safetensors(self, shape):
        save_file({"a": np.zeros(shape, np.float32)}, self.folder / "model.safetensors")
        open_checkpoint(self.folder)

    def load(self, files=None, **settings):
        """The tiny model, with other settings, and files that are JSON or only have a size."""
        config = json.loads((tiny_model(self.folder) / "config.json").read_text()) | settings
        for name, content in {"config.json": config, **(files or {})}.items():
            with (self.folder / name).open("w") as file:
                file.truncate(content) if isinstance(content, int) else json.dump(content, file)
        ModelConfig(backend="reference").load(self.folder)

    def tokenizer(self, markers=(), **ids):
        document = byte_level([*MARKERS, *markers])
        document["model"]["vocab"] |= ids
        Tokenizer.load(write_folder(self.folder, document))


def nested(depth, wrap=lambda inner: [inner], value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


def words(count):
    return [f"w{index}" for index in range(count)]


def record(count, required=True):
    names = words(count)
    fields = dict.fromkeys(names, True)
    return {"type": "object", "properties": fields, "required": names if required else []}


def tools(count, **more):
    return [{"name": name, **more} for name in words(count)]


def look(*sizes):
    """Each file is only the header of a BMP."""
    headers = (struct.pack("<2s8xIIiiHH24x", b"BM", 54, 40, *size, 1, 24) for size in sizes)
    read_pictures([("it", header) for header in headers])


def claim_a_body(rig, size):
    with rig.served.send_bytes(CHAT, b"", f"Content-Length: {size}") as connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert reply.status == 413
        raise InvalidRequest(reply.read().decode())


def render(source):
    Template(source).render({})


def read(kind, text):
    for row in read_texts(io.StringIO(text), kind):
        if row.error:
            raise InvalidRequest(row.error)


_DEEPER = "{%% set n = namespace(v=[]) %%}{%% for _ in range(%d) %%}{%% set n.v = [n.v] %%}"
_COPIES = "{%% for _ in range(%d) %%}{%% set copy = 'x' * 2 ** 19 %%}{%% endfor %%}"
_ARRAY_OF = struct.Struct("<IIQ")
_MODULE = {"type": "sentence_transformers.models.Normalize", "path": ""}

# For each row: what tries the value `n`, and what the refusal says if not the limit itself.
TRIALS = {
    "`n`": lambda rig, n: rig.generate(n=n),
    "Strings in `stop`": lambda rig, n: rig.generate(stop=words(n)),
    "Characters in a stop string": lambda rig, n: rig.generate(stop="x" * n),
    "Ids in `stop_token_ids`": lambda rig, n: rig.generate(stop_token_ids=[5] * n),
    "Rivals a token in `logprobs` or `prompt_logprobs`": lambda rig, n: rig.generate(logprobs=n),
    "Characters in a constraint": lambda rig, n: rig.generate(regex="x" * n),
    "Options in `choices`": lambda rig, n: rig.generate(choices=words(n)),
    "Optional parts in a row, in a regex, a grammar or a `pattern`": lambda rig, n: rig.generate(
        regex="a?" * n
    ),
    "Alternatives and repetitions in a grammar's rules, apart from its terminals": lambda rig, n: (
        rig.generate(grammar="start: " + "A|" * n + 'A\nA: "a"')
    ),
    "Bytes that a JSON Schema forces in a row": lambda rig, n: rig.generate(
        json_schema={"type": "array", "items": {"const": "a" * 12}, "minItems": n // 16 + 1}
    ),
    "Rules in a GBNF grammar": lambda rig, n: rig.generate(
        grammar="\n".join(f'{name} ::= "a"' for name in ["root", *words(n - 1)])
    ),
    "Nesting in a JSON Schema": lambda rig, n: rig.generate(
        json_schema=nested(n, lambda inner: {"items": inner}, True)
    ),
    "Properties in a JSON Schema": lambda rig, n: rig.generate(json_schema=record(n)),
    "Optional properties in one object": lambda rig, n: rig.generate(json_schema=record(n, False)),
    "Characters in the grammar of a whole answer, with its tools' schemas": lambda rig, n: (
        grammar_of(
            SamplingParams(),
            next_turn(
                rig.llm.model.chat_template,
                HELLO,
                is_constrained=False,
                tools=tools(
                    1, parameters={"type": "object", "properties": {"a": {"const": "x" * n}}}
                ),
                tool_choice="required",
            )[1],
            rig.llm.tokenizer,
        )
    ),
    "Messages": lambda rig, n: rig.chat(HELLO * n),
    "Tools": lambda rig, n: rig.chat(tools=tools(n)),
    "Nesting in messages, tools or `chat_template_kwargs`": lambda rig, n: rig.chat(
        chat_template_kwargs={"a": nested(n - 1)}
    ),
    "Characters in a template's output or any one value": lambda _, n: render(
        f"{{{{ 'x' * {n} }}}}"
    ),
    "Characters in all of a render's values": (
        lambda _, n: render(_COPIES % -(-n // 2**19)),
        "too much memory",
    ),
    "Nesting in a template's values": lambda _, n: render(_DEEPER % n + "{% endfor %}"),
    "Bits in an integer that a template computes": lambda _, n: render(f"{{{{ 2 ** {n - 1} }}}}"),
    "Width to which a template pads a value": (
        lambda _, n: render(f"{{{{ '%{n}d' % 1 }}}}"),
        "1000 or more",
    ),
    "Images in a conversation": lambda rig, n: rig.chat([asking(*[b"a"] * n)]),
    "Pixels in an image": lambda _, n: look((8000, n // 8000 + 1)),
    "Pixels on an image's side": lambda _, n: look((n, 1)),
    "Pixels in all of a conversation's images": lambda _, n: look(*[(4000, 5000)] * 50, (1, 1)),
    "Scans in a progressive JPEG": lambda _, n: read_pictures(
        [("it", saved(noise(), "JPEG") + b"\xff\xda\0\x08\x01" * (n - 1))]
    ),
    "Bytes in a body, less its images": lambda rig, n: rig.post(CHAT, 413, size=n, messages=HELLO),
    "Bytes in a body with images": claim_a_body,
    "Nesting in a field of the body": lambda rig, n: rig.post(
        TEXT, prompt="a", user=nested(n, value=[])[0]
    ),
    "Arrays and objects in a body": lambda rig, n: rig.post(TEXT, user=[[]] * (n - 2)),
    "Prompts times `n`": lambda rig, n: rig.post(TEXT, prompt=["a"] * n),
    "Rivals a token over HTTP": lambda rig, n: rig.post(TEXT, prompt="a", logprobs=n),
    "Prompt tokens and their rivals that a text completion lists": lambda rig, n: rig.post(
        TEXT, prompt=[[5] * -(-n // 2000)] * 100, echo=True, logprobs=19
    ),
    "Texts or documents in a pooling request": lambda rig, n: rig.post("/pooling", input=["a"] * n),
    "Numbers in a pooling request's results": lambda rig, n: rig.post(
        "/pooling",
        task="token_embed",
        input=[[5] * 128] * (n // 64 // 128) + [[5]],  # the model is 64 wide
    ),
    "Bytes in the `--config` file": lambda rig, n: config_tables(rig.file("a", b"#" * n)),
    "Characters in a text to pool": lambda rig, n: rig.llm.embed(
        "x" * n, truncate_prompt_tokens=-1
    ),
    "Ids in `returned_token_ids`": lambda _, n: PoolerConfig(returned_token_ids=[1] * n),
    "Characters in a row of `dunnock embed`, or a line of `dunnock batch`": lambda _, n: read(
        "text", "x" * n + "\n"
    ),
    "Lines in a CSV record": lambda _, n: read("csv", 'text\n"' + "a\n" * (n - 1) + '"\n'),
    "The line of a CSV file's header": lambda _, n: read("csv", "a\n" * (n - 1) + "text\nb\n"),
    "Keys in all the rows of a JSON Lines table": lambda rig, n: Source(
        rig.file("a.jsonl", b"".join(b'{"%d": 0}\n' % key for key in range(n))),
        PromptTemplate("{0}"),
    ),
    "Characters in all of `dunnock run`'s files": lambda rig, n: read_files(
        [str(rig.file("a", b"x" * (n - 1))), str(rig.file("b", b"x"))], labelled=True
    ),
    "Characters in the file of `dunnock perplexity`": lambda rig, n: perplexity._read(
        rig.file("a", b"x" * n)
    ),
    "`n_batch`": lambda rig, n: rig.llm.model.context().with_n_batch(n).build(),
    "`n_seq_max`": lambda rig, n: rig.llm.model.context().with_n_seq_max(n).build(),
    "`max_concurrent`": lambda _, n: LLM(tiny_folder(), max_concurrent=n),
    "`threads`": lambda _, n: LLM(tiny_folder(), threads=n),
    "Bytes in a header or JSON file": lambda rig, n: rig.load({"tokenizer.json": n}),
    "Keys in a GGUF file": lambda rig, n: rig.claim(keys=n),
    "Tensors in a GGUF file": lambda rig, n: rig.claim(tensors=n),
    "Arrays inside arrays in a GGUF file": lambda rig, n: rig.gguf({"a": _ARRAY_OF.pack(9, 9, n)}),
    "Strings in a GGUF file's arrays": lambda rig, n: rig.gguf({"a": _ARRAY_OF.pack(9, 8, n)}),
    "Bytes in the name of a key or tensor": lambda rig, n: rig.gguf({"a" * n: 1}),
    "Nesting of a GGUF file's arrays": lambda rig, n: rig.gguf({"a": nested(n)}),
    "Axes of a tensor in GGUF": lambda rig, n: rig.gguf(tensors={"a": np.zeros([1] * n)}),
    "Axes of a tensor in safetensors": (lambda rig, n: rig.safetensors([1] * n), "'a' is damaged"),
    "A size or context length": lambda rig, n: rig.load(max_position_embeddings=n),
    "A head's size": lambda rig, n: rig.load(head_dim=n + 1),  # it must be even too
    "A token's id": lambda rig, n: rig.tokenizer(far=n),
    "Characters in a special token": lambda rig, n: rig.tokenizer(["x" * n]),
    "Characters in a chat template": lambda _, n: render("x" * n),
    "Modules of a sentence-transformers model": lambda rig, n: rig.load(
        {"modules.json": [_MODULE] * n}
    ),
}
# For each row: the value in the code, and the file whose tests pass it or a lower one.
ELSEWHERE = {
    "Bytes in an image file that is named by its path": (
        image_parts.MAX_FILE_BYTES,
        "vision/test_ways_in",
    ),
    "Characters in a line of `dunnock batch` with images": (
        batch_input.MAX_WITH_IMAGES,
        "vision/test_ways_in",
    ),
    "Seconds of CPU time for one render of the template": (budget.MAX_SECONDS, "text/test_sandbox"),
    "Bytes of headers, while more are to come": (
        connection.MAX_HEAD_BYTES,
        "server/test_connection",
    ),
    "Answers waiting for one model": (models.DEFAULT_QUEUE_SIZE, "server/test_transport"),
    "Open POST requests": (ServerSettings.max_open_requests, "server/test_transport"),
    "Seconds for all of a request's headers to come": (
        ServerSettings.head_seconds,
        "server/test_connection",
    ),
    "Seconds of pause in sending a body": (ServerSettings.stall_seconds, "server/test_transport"),
    "Seconds of pause in reading a reply, once buffers are full": (
        ServerSettings.stall_seconds,
        "server/test_transport",
    ),
}
ON_LLAMA_CPP = {
    "Sequences on the `llamacpp` backend",
    "Letters, digits, spaces or symbols in a row, for llama.cpp's tokenizer",
}


@pytest.fixture(scope="module")
def running():
    with LLM(tiny_folder(), backend="reference") as llm, serving(tiny_folder()) as served:
        yield llm, served


def test_every_row_is_tried():
    assert LIMITS.keys() == {*TRIALS, *ELSEWHERE, *ON_LLAMA_CPP}
    for what, (value, file) in ELSEWHERE.items():
        assert value == LIMITS[what] and (TESTS / f"{file}.py").is_file()


@pytest.mark.parametrize("what", TRIALS)
def test_one_past_the_limit_is_refused_in_little_memory_and_time(running, tmp_path, what):
    limit, trial = LIMITS[what], TRIALS[what]
    trial, cause = trial if isinstance(trial, tuple) else (trial, rf"\b({limit}|{limit:,})\b")
    started = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(DunnockError, match=cause):
            trial(Rig(*running, tmp_path), limit + 1)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 30  # no measure of speed: it only rules out runaway work


@pytest.mark.heavy
def test_one_past_the_limits_of_llama_cpp():
    from dunnock.backends.llamacpp import tokenizer

    sequences, run = (LIMITS[what] for what in sorted(ON_LLAMA_CPP, reverse=True))
    with pytest.raises(DunnockError, match=f"to {sequences},"):
        load("llamacpp").context().with_n_seq_max(sequences + 1).build()
    assert run == tokenizer._LONGEST_WORD  # backends/llamacpp/test_model.py passes it
