import json
import shutil

import numpy as np
import pytest
from huggingface_hub import scan_cache_dir
from safetensors.numpy import save

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError, UnsupportedModel
from dunnock.formats.checkpoint import locate, open_checkpoint
from tests import gguf_files, mock_hub

WEIGHTS = save({"w": np.ones(2, "f4")})
NEEDED = {
    "config.json": b'{"version": 1}',
    "generation_config.json": b"{}",
    "tokenizer.json": b"{ }",
    "chat_template.jinja": b"template",
    "modules.json": b"[]",
    "1_Pooling/config.json": b"{  }",
    "2_Dense/model.safetensors": b"dense",
    "model.safetensors": WEIGHTS,
}
UNNEEDED = dict.fromkeys(
    ["README.md", "vocab.json", "modeling.py", "consolidated.safetensors", "onnx/config.json"], b"x"
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def ggufs(hub, tmp_path):
    """Each file holds its own stem under the key `stem`."""
    stems = ["m-Q4_K_M", "m-UD-Q4_K_M", "m-Q4_K", "m.f16", "m-BF16", "mmproj-m-F16", "m-IQ4_NL"]
    stems += ["a-Q6_K", "b-Q6_K", "m-Q5_0-imat"]
    paths = [gguf_files.write(tmp_path / f"{stem}.gguf", {"stem": stem}) for stem in stems]
    files = {path.name: path.read_bytes() for path in paths}
    tensors = {"a": np.ones(8), "b": np.ones(8)}
    for path in gguf_files.write_split(tmp_path, "m-Q8_0", {"stem": "m-Q8_0"}, tensors, 2):
        files[f"Q8_0/{path.name}"] = path.read_bytes()
    files["config.json"] = b"{}"
    hub.publish(files)
    return files


def version(source="org/repo"):
    return open_checkpoint(source).json("config.json")["version"]


def test_downloads_only_what_is_needed_then_never_asks_again(hub):
    hub.publish(NEEDED | UNNEEDED)
    assert open_checkpoint("org/repo", weights=False).text("chat_template.jinja") == "template"
    assert sorted(hub.downloads) == sorted(name for name in NEEDED if "safetensors" not in name)
    assert list(open_checkpoint("org/repo").tensors) == ["w"]
    assert sorted(hub.downloads) == sorted(NEEDED)
    hub.requests = 0
    assert version() == 1
    assert hub.requests == 0


def test_shards_come_from_the_index(hub):
    index = json.dumps({"weight_map": {"w": "part-1.safetensors"}}).encode()
    needed = {"model.safetensors.index.json": index, "part-1.safetensors": WEIGHTS}
    hub.publish(needed | {"part-2.safetensors": b"x"})
    assert list(open_checkpoint("org/repo").tensors) == ["w"]
    assert sorted(hub.downloads) == sorted(needed)


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_a_half_finished_download_is_not_cached(hub, name):
    hub.publish(NEEDED)
    path = open_checkpoint("org/repo").folder / name
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    hub.failing = {name}
    with pytest.raises(ModelLoaderError, match=f"needs {name}"):
        version()
    hub.failing, hub.downloads = set(), []
    assert version() == 1
    assert hub.downloads == [name]


def test_only_a_finished_refresh_replaces_a_model(hub):
    hub.publish(NEEDED)
    assert version() == 1
    hub.publish(NEEDED | {"config.json": b'{"version": 2}', "tokenizer.json": b"new"})
    hub.failing = {"tokenizer.json"}
    with pytest.raises(ModelLoaderError, match=r"tokenizer\.json"):
        locate("org/repo", refresh=True)
    assert version() == 1
    hub.failing = set()
    locate("org/repo", refresh=True)
    assert version() == 2
    assert hub.downloads.count("model.safetensors") == 1


def test_a_refresh_without_the_hub_says_so(hub, caplog):
    hub.publish(NEEDED)
    folder = locate("org/repo")
    hub.refusal = 503, "Down"
    assert locate("org/repo", refresh=True) == folder
    assert "keeping the cached copy" in caplog.text


def test_a_cache_that_another_program_filled(hub):
    hub.publish(NEEDED)
    folder = open_checkpoint("org/repo").folder
    shutil.rmtree(folder.parents[1] / ".dunnock")
    (folder / "chat_template.jinja").unlink()
    hub.refusal = 503, "Down"
    assert version() == 1
    hub.refusal = None
    hub.publish(NEEDED | {"config.json": b'{"version": 2}'})
    assert open_checkpoint("org/repo").text("chat_template.jinja") == "template"
    assert version() == 1


def test_revisions(hub):
    hub.publish(NEEDED)
    commit = hub.publish(NEEDED | {"config.json": b'{"version": 2}'}, "refs/pr/2")
    sources = ["org/repo", "org/repo@refs/pr/2", f"org/repo@{commit}"]
    assert list(map(version, sources)) == [1, 2, 2]
    hub.requests = 0
    assert list(map(version, sources)) == [1, 2, 2]
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("suffix", "stem"),
    [
        ("", "m-Q4_K_M"),
        (":Q4_K_M", "m-Q4_K_M"),
        (":q4_k_m", "m-Q4_K_M"),
        (":ud-q4_k_m", "m-UD-Q4_K_M"),
        (":Q4_K", "m-Q4_K"),
        (":F16", "m.f16"),
        (":Q5_0", "m-Q5_0-imat"),
        (":b-Q6_K.gguf", "b-Q6_K"),
        (":M-bf16.GGUF", "m-BF16"),
        ("@main:IQ4_NL", "m-IQ4_NL"),
        (":IQ4_NL@main", "m-IQ4_NL"),
    ],
)
def test_one_gguf_is_chosen(hub, ggufs, suffix, stem):
    assert open_checkpoint(f"org/repo{suffix}").metadata["stem"] == stem
    assert hub.downloads == [f"{stem}.gguf"]
    hub.requests = 0
    assert open_checkpoint(f"org/repo{suffix}").metadata["stem"] == stem
    assert hub.requests == 0


@pytest.mark.parametrize("selector", ["q8_0", "m-Q8_0-00002-of-00002.gguf"])
def test_a_split_gguf(hub, ggufs, selector):
    assert open_checkpoint(f"org/repo:{selector}", weights=False).metadata["stem"] == "m-Q8_0"
    assert len(hub.downloads) == 1
    assert sorted(open_checkpoint(f"org/repo:{selector}").tensors) == ["a", "b"]
    assert len(hub.downloads) == 2


def test_a_cached_gguf_outlives_the_download_of_another_from_a_newer_commit(hub, ggufs):
    open_checkpoint("org/repo:F16")
    hub.publish(ggufs | {"README.md": b"new"})
    open_checkpoint("org/repo:BF16")
    hub.requests = 0
    assert open_checkpoint("org/repo:F16").metadata["stem"] == "m.f16"
    assert open_checkpoint("org/repo:BF16").metadata["stem"] == "m-BF16"
    assert hub.requests == 0


def test_a_shard_that_the_repository_lacks(hub, ggufs):
    hub.publish({name: data for name, data in ggufs.items() if "00002-of" not in name})
    with pytest.raises(BadModel, match=r"00002-of-00002\.gguf is missing"):
        open_checkpoint("org/repo:Q8_0")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/repo:Q6_K", r"several GGUF files .* a-Q6_K\.gguf, b-Q6_K\.gguf$"),
        ("org/repo:Q4_NL", r"no GGUF file for 'Q4_NL'.*m-Q4_K_M\.gguf"),
        ("org/repo@v9", "no revision 'v9'"),
        ("org/repo@../v9", "not a file, a folder or a Hub id"),
        ("org/other", "org/other is no file or folder here, and the Hub does not serve it"),
    ],
)
def test_no_such_model(hub, ggufs, source, cause):
    with pytest.raises(InvalidPath, match=cause):
        open_checkpoint(source)
    assert not hub.downloads


@pytest.mark.parametrize(
    ("source", "stem"),
    [
        ("repo", "m-Q4_K_M"),
        ("hf.co/org/repo:F16", "m.f16"),
        ("hf.co/org/repo:latest", "m-Q4_K_M"),
        ("hf://org/repo", "m-Q4_K_M"),
        ("HuggingFace.co/org/repo/", "m-Q4_K_M"),
        ("https://huggingface.co/repo", "m-Q4_K_M"),
        ("https://www.huggingface.co/org/repo?library=llama-cpp#usage", "m-Q4_K_M"),
        ("https://huggingface.co/org/repo?show_file_info=m-BF16.gguf", "m-BF16"),
        ("https://huggingface.co/org/repo/discussions/3", "m-Q4_K_M"),
        ("https://huggingface.co/org/repo/tree/main", "m-Q4_K_M"),
        ("https://huggingface.co/org/repo/tree/main/images", "m-Q4_K_M"),
        ("https://huggingface.co/org/repo/tree/main/Q8_0", "m-Q8_0"),
        ("https://huggingface.co/org/repo/blob/main/README.md", "m-Q4_K_M"),
        ("https://huggingface.co/org/repo/blob/main/m-BF16.gguf", "m-BF16"),
        ("https://huggingface.co/org/repo/resolve/main/m-BF16.gguf?download=true", "m-BF16"),
        ("https://huggingface.co/org/repo/blob/refs%2Fpr%2F2/new.gguf", "m-IQ4_NL"),
        ("https://huggingface.co/org/repo/tree/refs/pr/2", "m-IQ4_NL"),
    ],
)
def test_ids_and_addresses_as_people_write_them(hub, ggufs, source, stem):
    hub.publish({"new.gguf": ggufs["m-IQ4_NL.gguf"]}, "refs/pr/2")
    assert open_checkpoint(source).metadata["stem"] == stem


HELPERS = "mtp-m-Q8_0 dflash-m-Q8_0 eagle3-m-Q8_0 dspark-m-Q8_0 imatrix m.imatrix mmproj-Q8_0"


@pytest.mark.parametrize(
    ("stems", "tag", "chosen"),
    [
        (f"m-Q8_0 {HELPERS}", ":Q8_0", "m-Q8_0"),
        (f"m-IQ2_S {HELPERS}", "", "m-IQ2_S"),
        (f"m-F16 m-mtp-Q8_0 MTP/m-Q8_0-MTP {HELPERS}", ":Q8_0", None),
        ("m-Q8_0 m-Q8_0-MTP m-imatrix-Q8_0", ":Q8_0", "m-Q8_0"),
        ("m-mtp-Q8_0 m-mtp-F16", ":Q8_0", "m-mtp-Q8_0"),  # whole models that have such a head
        ("m-Q8_0 m-Q4_K_M-imatrix", ":Q4_K_M", "m-Q4_K_M-imatrix"),
        ("m-q8_0 m-q8_0-00001-of-00002 m-q8_0-00002-of-00002", ":Q8_0", "m-q8_0"),
        ("m-q5_0 parts/m-q5_0-00001-of-00002 parts/m-q5_0-00002-of-00002", "", "m-q5_0"),
        ("Q8_0/m-00001-of-00002 Q8_0/m-00002-of-00002 Q4_0/m", ":Q8_0", "Q8_0/m-00001-of-00002"),
        ("m-Q8_0 imatrix-Q8_0", ":Q8_0", "m-Q8_0"),
        ("m-Q8_0 m-MXFP4-imatrix", ":MXFP4", "m-MXFP4-imatrix"),
        ("m-nomtp-Q8_0 m-Q4_0", ":Q8_0", "m-nomtp-Q8_0"),
        ("MTP-7B-Q4_K_M", "", "MTP-7B-Q4_K_M"),
        ("m-Q6_K m-DFlash-Q8_0 m-Q8_0-mtp m-Q8_0-MTP", "", "m-Q6_K"),
        ("m-F16 m-Q8_0", "", "m-Q8_0"),
        ("m-F16 m-PTQ1_0 m-PQ2_0 m-mmproj-Q8_0", "", "m-PQ2_0"),  # as Bonsai 2's
        ("m-F32 m-F16", "", "m-F16"),
        ("m-IQ2_S m-IQ3_S", "", None),
    ],
)
def test_the_model_is_told_from_the_files_beside_it(hub, stems, tag, chosen):
    hub.publish({f"{stem}.gguf": stem.encode() for stem in stems.split()})
    if chosen:
        assert locate(f"org/repo{tag}").read_text() == chosen
    else:
        with pytest.raises(InvalidPath, match="name one as org/repo:FILE"):
            locate(f"org/repo{tag}")


PICKLED = {"config.json": b'{"version": 1}', "pytorch_model.bin": b"x"}


def test_pickles_are_refused_with_a_way_out_and_leave_a_sound_cache(hub, tmp_path):
    main = hub.publish(PICKLED)
    for author, parent in (("a-stranger", main), ("SFconvertbot", "0" * 40)):
        commit = hub.publish(PICKLED | {"model.safetensors": WEIGHTS}, author)
        hub.pulls.append((author, commit, parent))
    (tmp_path / "cache/models--org--repo/.dunnock").mkdir(parents=True)  # as 0.1.0 left it
    with pytest.raises(UnsupportedModel, match=r"only in a pickle.*refs/pr.*save_pretrained"):
        open_checkpoint("org/repo")
    assert not hub.downloads and not scan_cache_dir(tmp_path / "cache").warnings


def test_pickles_give_way_to_the_hubs_own_conversion(hub, tmp_path):
    main = hub.publish(PICKLED)
    commit = hub.publish(PICKLED | {"model.safetensors": WEIGHTS}, "refs/pr/1")
    hub.pulls.append(("SFconvertbot", commit, main))
    assert list(open_checkpoint("org/repo").tensors) == ["w"]
    assert sorted(hub.downloads) == ["config.json", "model.safetensors"]
    hub.requests = 0
    assert (version(), hub.requests) == (1, 0)
    cache = scan_cache_dir(tmp_path / "cache")
    assert not cache.warnings and [repo.refs for repo in cache.repos] == [{}]

    hub.publish(PICKLED | {"README.md": b"newer than the conversion"})
    assert locate("org/repo", refresh=True).name == commit
    hub.publish(NEEDED | {"config.json": b'{"version": 2}'})
    locate("org/repo", refresh=True)
    assert version() == 2


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((403, "GatedRepo"), "gated"), ((503, "Down"), "could not be fetched.*503")],
)
def test_the_hub_refuses(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(ModelLoaderError, match=cause):
        open_checkpoint("org/repo")
