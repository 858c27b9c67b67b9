"""`dunnock list` and `dunnock rm`, on a cache that the Hub's own library has filled."""

import json
import os
import re

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from dunnock.library.finding import entry_named, found_models, matching
from tests import gguf_files
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.library.stores import add_to_ollama, folder_files, tiny_gguf
from tests.pooling.folders import embedder
from tests.tiny import tiny_model


def listed(*flags):
    result = typed("list", "--json", *flags)
    assert result.code == 0, result.err
    return {row["name"]: row for row in json.loads(result.out)}


def pulled(*names):
    for name in names:
        assert typed("pull", name).code == 0


@pytest.fixture
def types(own_hub):
    """A repository of GGUF files, of which two are in the cache."""
    files = {f"tiny-{kind}.gguf": tiny_gguf(kind) for kind in ("Q8_0", "Q4_0", "F16")}
    own_hub.publish(files | {"mmproj-F16.gguf": b"GGUF"})
    pulled("org/repo:Q8_0", "org/repo:Q4_0")
    hf_hub_download("org/repo", "mmproj-F16.gguf")


def test_an_empty_machine_says_how_to_get_a_model(own_hub):
    result = typed("list")
    assert (result.code, result.out) == (0, "") and "dunnock pull" in result.err


def test_all_three_places_are_listed_without_asking_the_hub(own_hub, types, store, tmp_path):
    add_to_ollama(store, "tiny/1b", model=tiny_gguf("F16"))
    add_to_ollama(store, "big/cloud")
    embedder((root := tmp_path / "models") / "vectors")
    (deep := root / "lm studio" / "repo").mkdir(parents=True)
    (deep / "a.GGUF").write_bytes(tiny_gguf())
    (root / "cut.gguf").write_bytes(tiny_gguf()[:-9])
    gguf_files.write(root / "odd.gguf", {"general.architecture": "rwkv7"})
    (root / "notes.txt").write_text("no model")
    requests, rows = own_hub.requests, listed("--models-dir", root)
    assert own_hub.requests == requests
    assert {
        name: (row["store"], row["type"], row["tasks"][:1])
        for name, row in rows.items()
        if not row["problem"]
    } == {
        "lm studio/repo/a": ("folder", "F32", ["generate"]),
        "vectors": ("folder", "F32", ["embed"]),
        "org/repo:Q8_0": ("hub", "Q8_0", ["generate"]),
        "org/repo:Q4_0": ("hub", "Q4_0", ["generate"]),
        "tiny:1b": ("ollama", "F16", ["generate"]),
    }
    assert rows["org/repo:Q4_0"]["size"] == len(tiny_gguf("Q4_0")) + len(b"GGUF")  # its mmproj
    assert rows["cut"]["size"] == len(tiny_gguf()) - 9
    causes = {"cut": "cut off", "odd": "rwkv7", "big:cloud": "cloud"}
    assert all(cause in rows[name]["problem"] for name, cause in causes.items()) and len(rows) == 8
    table = typed("list", "--models-dir", root).out
    assert re.search(r"^tiny:1b +[\d.]+ kB +F16 +generate +Ollama +yes$", table, re.MULTILINE)
    assert re.search(r"^cut .* no: cut is cut off", table, re.MULTILINE)


def test_a_description_follows_its_file(own_hub, tmp_path):
    for kind in ("Q8_0", "F16", "F16"):
        (tmp_path / "a.gguf").write_bytes(tiny_gguf(kind))
        assert listed("--models-dir", tmp_path)["a"]["type"] == kind


def test_a_models_own_folder_and_split_files_are_one_model_each(own_hub, tmp_path):
    assert list(listed("--models-dir", tiny_model(tmp_path / "mine"))) == ["mine"]
    (root := tmp_path / "split").mkdir()
    gguf_files.write_split(root, "big", {}, {}, 3)
    assert list(listed("--models-dir", root)) == ["big"]
    assert "needs a folder" in typed("list", "--models-dir", tmp_path / "typo").err


def test_a_model_keeps_its_name_when_its_branch_moves_on(own_hub, tmp_path):
    own_hub.publish({"a-Q4_0.gguf": tiny_gguf("Q4_0"), "a-Q8_0.gguf": tiny_gguf("Q8_0")})
    pulled("org/repo:Q4_0", "org/repo:Q8_0")
    own_hub.publish({"a-Q8_0.gguf": tiny_gguf("Q8_0", seed=1), "b-Q8_0.gguf": tiny_gguf("F16")})
    own_hub.publish(folder_files(tiny_folder()), "v2")
    pulled("org/repo:a-Q8_0.gguf", "org/repo@v2")
    (tmp_path / "hub/models--org--repo/refs/.DS_Store").write_bytes(b"\0\xff")
    assert set(listed()) == {"org/repo:a-Q8_0.gguf", "org/repo@v2", "org/repo:Q4_0"}
    for name in listed().keys() - {"org/repo:Q4_0"}:
        assert typed("run", name, "Hi", "--backend=reference", "--max-tokens=1").code == 0, name
    assert typed("rm", "org/repo:a-Q8_0.gguf", "org/repo@v2", "-y").code == 0
    assert set(listed()) == {"org/repo:Q4_0"}  # and no older copy of the first has come to light


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("tiny_q4_0.gguf", "org/repo:q4_0"),
        ("tiny-Q4_0-imat.gguf", "org/repo:Q4_0"),
        ("tiny-UD-Q4_K_XL.gguf", "org/repo:UD-Q4_K_XL"),
        ("tiny.gguf", "org/repo:tiny.gguf"),
    ],
)
def test_a_gguf_is_listed_by_its_type_and_found_by_any_name_that_pulls_it(own_hub, file, name):
    own_hub.publish({file: tiny_gguf("Q4_0"), "other.F32.gguf": tiny_gguf()})
    pulled(f"hf.co/org/repo:{file}", "org/repo:F32")
    assert set(listed()) == {name, "org/repo:F32"}
    assert entry_named(f"hf.co/org/repo:{file}", found_models([])).name == name


def test_no_two_listed_names_mean_one_to_a_client(own_hub, store, tmp_path):
    add_to_ollama(store, "tiny/latest", model=tiny_gguf())
    tiny_model(tmp_path / "models" / "tiny")
    (tmp_path / "models" / "tiny.gguf").write_bytes(tiny_gguf())
    rows = listed("--models-dir", tmp_path / "models")
    assert {name: row["store"] for name, row in rows.items()} == dict.fromkeys(
        ("tiny", "tiny.gguf"), "folder"
    )


def test_rm_keeps_what_it_does_not_list_and_takes_ollamas_name_for_no_repository(
    own_hub, store, tmp_path
):
    own_hub.publish(
        {"a-Q8_0.gguf": tiny_gguf("Q8_0"), "b-Q8_0.gguf": tiny_gguf(), "own.nemo": b"1"}
    )
    kept = [
        hf_hub_download("org/repo", name) for name in ("own.nemo", "a-Q8_0.gguf", "b-Q8_0.gguf")
    ]
    add_to_ollama(store, "hf.co/org/repo/latest", model=tiny_gguf())
    assert "ollama rm" in typed("rm", "hf.co/org/repo:latest", "-y").err
    assert typed("rm", "org/repo:a-Q8_0.gguf", "org/repo:b-Q8_0.gguf", "-y").code == 0
    assert list(map(os.path.exists, kept)) == [True, False, False]
    assert not scan_cache_dir(tmp_path / "hub").warnings


def test_rm_asks_first(types):
    for answer in (b"", b"n\n", b"\n"):
        result = typed("rm", "org/repo:Q4_0", stdin=answer)
        assert result.code == 1 and re.search(
            r"Remove org/repo:Q4_0 \([\d.]+ kB\).*--yes", result.err
        )
    assert len(listed()) == 2
    assert typed("rm", "hf.co/org/repo:q4_0", stdin=b"Y\r\n").code == 0
    assert list(listed()) == ["org/repo:Q8_0"]


def test_rm_frees_one_file_and_leaves_a_sound_cache(types, own_hub, tmp_path):
    before = scan_cache_dir(tmp_path / "hub").size_on_disk
    assert typed("rm", "org/repo:Q4_0", "--yes").code == 0
    after = scan_cache_dir(tmp_path / "hub")
    assert (before - after.size_on_disk, after.warnings) == (len(tiny_gguf("Q4_0")), [])
    assert not any(
        path.stat().st_size == len(tiny_gguf("Q4_0")) for path in (tmp_path / "hub").rglob("*")
    )
    pulled("org/repo:Q4_0")
    assert typed("rm", "org/repo:Q4_0", "org/repo:Q8_0", "-y").code == 0
    assert list((tmp_path / "hub").glob("models--*")) == []


def test_rm_takes_a_whole_repository_but_not_its_twin_with_the_same_commit(types, tmp_path):
    pulled("repo:Q8_0")
    assert typed("rm", "org/repo", "-y").code == 0
    assert list(listed()) == ["repo:Q8_0"]


def test_rm_touches_nothing_but_the_hubs_cache(types, store, tmp_path):
    add_to_ollama(store, "tiny/latest", model=tiny_gguf())
    (path := tmp_path / "a.gguf").write_bytes(tiny_gguf())
    assert "ollama rm" in typed("rm", "tiny", "-y").err
    for name in (path, "org/repo:F16", "org/repo@v9", "..", "org/.."):
        assert "has no model" in typed("rm", "org/repo:Q4_0", name, "-y").err
    assert len(listed()) == 3 and path.exists()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("a/b:latest", "a/b"), ("A/B", "a/b"), ("tiny", "tiny:latest"), ("x.gguf", "x"),
        ("hf.co/c/d", "c/d:Q8_0"), ("e/f", None), ("big", None), ("./x", None), ("", None),
    ],
)  # fmt: skip
def test_a_name_is_matched_as_clients_write_it(given, meant):
    names = ["a/b", "a/b:F16", "tiny:latest", "big:7b", "x", "c/d:Q8_0", "e/f:Q8_0", "e/f:F16"]
    assert matching(given, names) == meant
