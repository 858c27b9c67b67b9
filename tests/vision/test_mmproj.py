"""Writing, finding and checking a GGUF's vision tower."""

import json
import shutil

import numpy as np
import pytest

from dunnock import LLM, ModelConfig, SamplingParams
from dunnock.errors import BadModel, DunnockError, InvalidPath, InvalidRequest
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.formats.mmproj import choose_mmproj
from tests.cli.commands import typed
from tests.library.stores import add_to_ollama, folder_files, rewritten
from tests.seeing import asking, change_json, png, tiny_seer

PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=3)


def top(source, **options):
    with LLM(source, backend="reference", **options) as llm:
        return dict(llm.chat([asking(png(), "What?")], PARAMS).logprobs[0].top)


@pytest.fixture
def written(seer, tmp_path):
    return write_gguf(seer(), tmp_path / "tiny-F32.gguf", "F32")


@pytest.mark.parametrize("kind", ["idefics3", "qwen", "gemma3"])
def test_quantize_writes_a_tower_that_is_found_again(seer, kind, tmp_path):
    result = typed("quantize", seer(kind), tmp_path / "a.gguf", "--type", "f32")
    assert result.code == 0 and "mmproj-a.gguf" in result.err
    assert top(tmp_path / "a.gguf") == pytest.approx(top(seer(kind)), abs=1e-4)
    _, smaller = write_gguf(tmp_path / "a.gguf", tmp_path / "b-Q4_0.gguf", "Q4_0")
    assert {tensor.kind for tensor in open_checkpoint(smaller).tensors.values()} == {"F32", "Q8_0"}
    expected = top(seer(kind))
    actual = top(tmp_path / "a.gguf", mmproj=smaller)
    assert max(actual.values()) == pytest.approx(max(expected.values()), abs=0.05)


def test_quantize_never_writes_over_the_tower_that_it_reads(written):
    with pytest.raises(InvalidRequest, match="part of the model being read"):
        write_gguf(written[0], written[1], "Q8_0")


def test_a_model_is_written_even_if_its_tower_cannot_be(tmp_path, caplog):
    folder = tiny_seer(tmp_path / "model")
    change_json(folder / "preprocessor_config.json", lambda old: {"do_resize": False})
    assert write_gguf(folder, tmp_path / "a.gguf", "F16") == [tmp_path / "a.gguf"]
    assert "No mmproj file is written" in caplog.text and "do_resize" in caplog.text


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16"),
        ("gemma-3-4b-it-Q4_K_M mmproj-model-f16", "mmproj-model-f16"),
        ("Smol-Q4_K_M mmproj-Smol-f16 mmproj-Smol-Q8_0", "mmproj-Smol-Q8_0"),
        ("Smol-f16 mmproj-Smol-f16 mmproj-Smol-Q8_0", "mmproj-Smol-f16"),
        ("A.Q4_0 B.Q4_0 B.mmproj-Q8_0 A.mmproj-f16", "A.mmproj-f16"),
        ("renamed mmproj-Smol-Q8_0", "mmproj-Smol-Q8_0"),
        ("SmolLM2-Q8_0 SmolVLM-Q8_0 mmproj-SmolVLM-Q8_0", None),
        ("Qwen-4B-tuned-Q8_0 Qwen-4B-Q8_0 mmproj-Qwen-4B-Q8_0", None),
        ("Big-Q8_0-00001-of-00002 Other mmproj-Big-F16", "mmproj-Big-F16"),
        ("alone", None),
    ],
)
def test_the_first_model_gets_its_own_mmproj(files, chosen):
    names = [f"{name}.gguf" for name in files.split()]
    assert choose_mmproj(names[0], names) == (chosen and f"{chosen}.gguf")


def test_the_hubs_mmproj_is_downloaded_by_the_first_image_or_by_pull(written, own_hub):
    names = "Q8_0/tiny-Q8_0.gguf", "mmproj-F16.gguf"
    own_hub.publish({name: path.read_bytes() for name, path in zip(names, written, strict=True)})
    with LLM("org/repo", backend="reference") as llm:
        llm.chat([asking("Hi")], PARAMS)
        assert not list(llm.model.files[0].path.parents[1].glob("mmproj*"))
    assert top("org/repo") == top(written[0])
    assert typed("rm", "org/repo", "--yes").code == 0
    path = typed("pull", "org/repo").out.strip()
    assert top(path) == top(written[0])


def test_a_folder_on_the_hub_gets_its_processor_settings(own_hub, tmp_path):
    folder = tiny_seer(tmp_path / "model")
    change_json(folder / "preprocessor_config.json", lambda old: {"image_mean": [0.1, 0.2, 0.3]})
    own_hub.publish(folder_files(folder))
    assert top("org/repo") == top(folder)


def test_ollamas_projector_is_found(written, store):
    add_to_ollama(store, "seer/latest", model=written[0].read_bytes())
    with pytest.raises(InvalidRequest, match="--mmproj"):
        top("seer")
    layers = {"model": written[0].read_bytes(), "projector": written[1].read_bytes()}
    add_to_ollama(store, "seer/latest", **layers)
    assert top("seer") == top(written[0])


def test_a_wrong_mmproj_is_refused_at_the_start(written, seer, tmp_path):
    load = ModelConfig(backend="reference", mmproj=written[1]).load
    with pytest.raises(BadModel, match=r"is for a llama model.*this is a gemma3 model"):
        load(seer("gemma3"))
    with pytest.raises(BadModel, match="is no mmproj file"):
        LLM(written[0], mmproj=written[0])
    with pytest.raises(InvalidPath):
        LLM(written[0], mmproj=tmp_path / "missing.gguf")
    assert "is for one model" in typed("serve", "--mmproj", written[1]).err


def test_an_older_file_with_its_mlp_swapped(written, tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "#").replace("ffn_down", "ffn_up").replace("#", "ffn_down")

    rewritten(written[1], older := tmp_path / "older.gguf", name=swapped)
    assert top(written[0], mmproj=older) == top(written[0])


@pytest.mark.parametrize("kind", ["idefics3", "qwen", "gemma3"])
def test_any_setting_of_a_tower_works_or_is_refused_clearly(seer, kind, tmp_path):
    folder, random = shutil.copytree(seer(kind), tmp_path / "model"), np.random.default_rng(0)
    config = json.loads((folder / "config.json").read_text())
    values = [0, 1, 3, -1, 2.5, "x", None, [], {}, True, 1 << 24, 1 << 40]
    for key in config["vision_config"]:
        for index in random.choice(len(values), 4, replace=False):
            vision = config["vision_config"] | {key: values[index]}
            (folder / "config.json").write_text(json.dumps(config | {"vision_config": vision}))
            try:
                assert len(top(folder)) == 3
            except DunnockError as error:
                assert isinstance(error, InvalidRequest), (key, values[index])


def test_a_message_about_a_damaged_mmproj_names_no_folder(written):
    with LLM(written[0], backend="reference") as llm:
        whole = written[1].read_bytes()
        written[1].write_bytes(whole[:-100])
        with pytest.raises(InvalidRequest, match=r"see: mmproj-tiny-F32\.gguf is cut off"):
            llm.chat([asking(png())])
        written[1].write_bytes(whole)
        llm.model.chat_template.encode([asking(png())])
        written[1].unlink()
        with pytest.raises(DunnockError, match=r"failed: mmproj-tiny-F32\.gguf is not a file"):
            llm.chat([asking(png())])
