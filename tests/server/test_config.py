import pytest

from dunnock.errors import InvalidRequest
from dunnock.server.config import model_entries
from dunnock.server.models import ModelEntry, load_models
from tests.tiny import tiny_model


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
        ([], "", "name a model"),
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


def test_a_bad_value_names_its_model(config, folder):
    entries = model_entries([f"tiny={folder}"], {}, config('[tiny]\nmax_model_len = "64"'))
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
