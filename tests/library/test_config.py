import json

import pytest

from dunnock import LLM, SamplingParams
from dunnock.errors import InvalidRequest
from dunnock.library import config as configs
from dunnock.library.entries import ModelEntry
from dunnock.server.models import load_models
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.tiny import tiny_model


def model_entries(arguments, flags, path=None):
    """As `dunnock serve` reads them, with no --on-demand."""
    return configs.model_entries(
        arguments, flags, configs.config_tables(path), all_tables=bool(path)
    )


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "models.toml").write_bytes(text.encode(encoding))
        return path

    return write


def test_a_model_is_named_by_its_source_or_before_it(tmp_path):
    (path := tmp_path / "lr=3.gguf").touch()
    address = "https://huggingface.co/org/repo/resolve/main/a.gguf?download=true"
    entries = model_entries(["org/repo:Q4_0", "small=a=b.gguf", str(path), address], {})
    assert [(entry.name, entry.source) for entry in entries] == [
        ("org/repo:Q4_0", "org/repo:Q4_0"),
        ("small", "a=b.gguf"),
        (str(path), str(path)),
        (address, address),
    ]


def test_a_table_wins_over_the_flags_and_may_add_a_model(config):
    path = config('[b]\r\nSource = "y"\r\n\r\n[a]\r\nMax-Model-Len = 64\r\n', "utf-8-sig")
    assert model_entries(["a=x"], {"max_model_len": 32, "threads": 1}, path) == [
        ModelEntry("a", "x", {"max_model_len": 64, "threads": 1}, shared={"threads"}),
        ModelEntry(
            "b", "y", {"max_model_len": 32, "threads": 1}, shared={"max_model_len", "threads"}
        ),
    ]
    assert model_entries([], {}, config('["org/repo"]')) == [ModelEntry("org/repo", "org/repo")]


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["a=x", "a=y"], "", "two models are named a"),
        (["a="], "", "NAME=SOURCE"),
        (["a=x"], "[b]\nthreads = 1", r"\[b\] has no source"),
        (["a=x"], '[a]\nsource = "y"', "different sources"),
        ([], "[a]\nsource = 1", "source in quotes"),
        ([], "[a]\nthread = 1", "unknown option thread; the options are source, .*backend"),
        ([], "[a]\nkv-type = 'f16'\nkv_type = 'f32'", "kv_type twice"),
        ([], "[model.gguf]\nthreads = 1", "needs quotes"),
        ([], "threads = 1", "inside a model's table"),
        ([], "[a", "not valid TOML"),
        pytest.param([], "a = " + "[" * 10_000, "not valid TOML", id="deep"),
        pytest.param([], "#" * (2**20 + 1), "over the limit", id="large"),
    ],
)
def test_a_mistake_is_named(config, arguments, text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        model_entries(arguments, {}, config(text))


def test_a_bad_value_names_its_model(config):
    entries = model_entries(["tiny=x"], {}, config('[tiny]\nmax_model_len = "64"'))
    with pytest.raises(InvalidRequest, match="tiny: max_model_len must be a whole number"):
        load_models(entries)


def test_flags_for_all_models_do_not_stop_an_encoder(config, tmp_path, caplog):
    chat = tiny_model(tmp_path / "chat", "qwen3", max_position_embeddings=4096)
    encoder = tiny_model(tmp_path / "encoder", "bert", num_attention_heads=2, num_key_value_heads=2)
    names = [f"chat={chat}", f"encoder={encoder}"]
    flags = {"backend": "reference", "max_model_len": 2048, "kv_cache_tokens": 4096}
    flags |= {"kv_type": "q8_0", "draft_model": str(chat)}
    models = load_models(model_entries(names, flags))
    assert [model.llm.max_model_len for model in models] == [2048, 512]
    assert "encoder keeps its own limit of 512 tokens" in caplog.text
    for entries in (
        model_entries(names[1:], flags),
        model_entries(names, flags, config("[encoder]\nmax_model_len = 2048")),
    ):
        with pytest.raises(InvalidRequest, match="encoder: max_model_len is 2048"):
            load_models(entries)


def ran(*words):
    result = typed("run", *words, "Hello", "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_table_gives_run_a_name_a_system_prompt_and_defaults(config, monkeypatch):
    table = f"[Poet]\nsource = '{tiny_folder()}'\nbackend = 'reference'\nsystem = 'Rhyme.'\n"
    path = config(table + "temperature = 1.5\nseed = 3\nmax_tokens = 7\nmax_model_len = 99")
    with LLM(tiny_folder(), backend="reference") as llm:

        def expected(system, **params):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
            answer = llm.chat(messages, SamplingParams(**{"seed": 3, "max_tokens": 7} | params))
            return {"prompt_token_ids": answer.prompt_token_ids, "text": answer.text}.items()

        assert ran("poet", "--config", path).items() >= expected("Rhyme.", temperature=1.5)
        monkeypatch.setenv("DUNNOCK_CONFIG", str(path))
        flags = "--system", "Shout.", "--temperature", 0, "--max-tokens", 3
        assert ran("Poet", *flags).items() >= expected("Shout.", temperature=0, max_tokens=3)
        chat = typed("chat", "poet", stdin=b"Hello\n")
        assert (chat.out, chat.err) == (
            dict(expected("Rhyme.", temperature=1.5))["text"] + "\n",
            "",
        )


def test_the_users_own_file_gives_serve_names_but_no_further_models(config):
    tables = configs.config_tables(config("[a]\nsource = 'x'\nseed = 1\n[b]\nsource = 'y'"))
    assert configs.model_entries(["a", "c=a"], {}, tables, all_tables=False) == [
        ModelEntry("a", "x", {"seed": 1}),
        ModelEntry("c", "x", {"seed": 1}),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("temperature = -1", "temperature must be"), ("system = 1", "system must be text")],
)
def test_a_bad_default_is_refused_before_the_model_is_looked_for(config, line, cause):
    path = config(f"[a]\nsource = 'nowhere'\n{line}")
    for command in (("run", "a", "Hi"), ("serve", "--on-demand", "--port=0"), ("list",)):
        assert f"a: {cause}" in typed(*command, "--config", path).err


def test_a_file_is_never_taken_for_a_table_of_a_like_name(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = configs.config_tables(config("[tiny]\nsource = 'other'"))
    assert configs.named_entry("tiny.gguf", tables).source == "other"
    (tmp_path / "tiny.gguf").touch()
    assert configs.named_entry("tiny.gguf", tables).source == "tiny.gguf"
