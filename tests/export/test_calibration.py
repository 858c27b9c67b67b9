import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import Tokenizer
from dunnock.errors import BadModel, InvalidRequest
from dunnock.export.calibration import running
from dunnock.export.calibration.rounding import Rounder
from dunnock.export.calibration.text import sample
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.registry import build_network
from tests import logits
from tests.cli.commands import typed
from tests.tiny import tiny_model

MODELS = logits.PORTABLE | logits.OURS_ALONE


def words(seed, count):
    random = np.random.default_rng(seed)
    return " ".join(
        random.choice(
            ["the", "small", "bird", "sings", "in", "a", "hedge", "and", "eats", "12", "seeds"],
            count,
        )
    )


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(words(0, 2000))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_the_two_passes_are_the_source_and_the_written_file(tmp_path, monkeypatch, text, out, name):
    folder, seen, round_head = tiny_model(tmp_path, **MODELS[name]), [], Rounder.round_head

    def spy(self, name, x, **options):
        seen.append(x)
        round_head(self, name, x, **options)

    monkeypatch.setattr(Rounder, "round_head", spy)
    write_gguf(folder, out, "Q4_0", calibration=text, calibration_tokens=160)
    length = build_network(open_checkpoint(folder)).max_length
    tokens = sample(text.read_text(), Tokenizer.load(folder), 160, length)[0].tolist()
    # A tied table is rounded last, so the second pass has the source's embeddings.
    is_tied = "output.weight" not in open_checkpoint(out).tensors
    for hidden, source in [*zip(seen[0], (folder, out), strict=True)][: 2 - is_tied]:
        network = build_network(open_checkpoint(source))
        actual = hidden[: len(tokens)] @ network.head.weight.floats().T
        actual += 0 if network.head.bias is None else network.head.bias
        expected = logits.from_dunnock(source, tokens)
        np.testing.assert_allclose(network.finish_logits(actual), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen35", "gemma4", "gpt2"])
def test_calibration_helps_on_other_text(tmp_path, text, out, family):
    folder = tiny_model(tmp_path, family)
    tokens = Tokenizer.load(folder).encode(words(1, 200))[:128]
    expected, divergences = logits.from_dunnock(folder, tokens), []
    for options in ({}, {"calibration": text, "calibration_tokens": 2048}):
        write_gguf(folder, out, "IQ4_NL", pure=True, **options)
        divergences.append(logits.mean_kl(expected, logits.from_dunnock(out, tokens)))
    assert divergences[1] < 0.7 * divergences[0]


def test_an_encoder_is_calibrated_too(tmp_path, text, out):
    from dunnock import LLM

    folder, vectors = tiny_model(tmp_path, "bert"), []
    for name, options in {"exact": None, "plain": {}, "fitted": {"calibration": text}}.items():
        path = tmp_path / f"{name}.gguf"
        write_gguf(folder, path, "F32" if options is None else "IQ4_NL", **(options or {}))
        with LLM(path, backend="reference") as llm:
            vectors.append(np.asarray(llm.encode([words(1, 9)], task="token_embed")[0]))
    assert (vectors[2] - vectors[0]).std() < (vectors[1] - vectors[0]).std()


def test_neither_the_format_nor_the_threads_change_the_file(tmp_path, text, out):
    folder = tiny_model(tmp_path, "granitemoe", hidden_size=256)
    options = {"calibration": text, "calibration_tokens": 1024}
    write_gguf(folder, tmp_path / "f32.gguf", "F32")
    write_gguf(
        tmp_path / "f32.gguf", again := tmp_path / "again.gguf", "Q4_K", threads=1, **options
    )
    write_gguf(folder, out, "Q4_K", threads=3, **options)
    assert out.read_bytes() == again.read_bytes()


def test_experts_that_no_token_chooses_are_still_written(tmp_path, text, out, caplog):
    folder = tiny_model(tmp_path, "granitemoe", num_local_experts=48, num_experts_per_tok=1)
    text.write_text("z" * 80)
    write_gguf(folder, out, "Q8_0", calibration=text)
    write_gguf(folder, exact := tmp_path / "f32.gguf", "F32")
    for name in ("blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"):
        actual, expected = (open_checkpoint(path).tensors[name].floats() for path in (out, exact))
        assert (actual - expected).std(axis=(1, 2)).max() < 0.02 * expected.std()
    assert "has only 80 tokens" in caplog.text


def test_the_sample_spans_a_long_text(tmp_path):
    tokenizer = Tokenizer.load(tiny_model(tmp_path))
    sequences = sample("".join(letter * 50_000 for letter in "wxyz"), tokenizer, 2048, 4096)
    assert [tokenizer.decode(each.tolist()) for each in sequences] == [c * 512 for c in "wxyz"]


def test_memory_does_not_grow_with_depth(tmp_path, text, out):
    peaks = []
    for depth in (2, 2, 12):  # the first run also compiles kernels
        folder = tiny_model(tmp_path / str(depth), hidden_size=256, num_hidden_layers=depth)
        tracemalloc.start()
        try:
            write_gguf(folder, out, "Q4_0", calibration=text, calibration_tokens=512, threads=1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_too_little_memory_is_refused_with_a_count_that_fits(tmp_path, monkeypatch, text, out):
    monkeypatch.setattr(running, "memory_with_swap", lambda: 4_000_000)
    with pytest.raises(InvalidRequest, match=r"use --calibration-tokens \d+"):
        write_gguf(tiny_model(tmp_path), out, "Q4_0", calibration=text)


def test_a_weight_that_is_not_finite_is_named(tmp_path, text, out):
    tensors = load_file((folder := tiny_model(tmp_path / "model")) / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BadModel, match=r"up_proj.*not finite"):
        write_gguf(folder, out, "Q4_0", calibration=text, calibration_tokens=64, threads=2)
    assert set(tmp_path.iterdir()) == {folder, text}


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", "", "is empty"),
        (b"\xff\xfe\x00", "", "not UTF-8"),
        (b"Too short.", "", "at least 64"),
        (None, "", "cannot read"),
        (b"text", "--type F16", "does not apply to F16"),
        (b"text", "--imatrix other.gguf", "not both"),
        (b"text", "--calibration-tokens 3", "at least 64"),
        (b"text", "--threads 0", "threads"),
    ],
)
def test_bad_arguments(tmp_path, out, content, flags, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    folder = tiny_model(tmp_path / "model")
    done = typed("quantize", folder, out, "--calibration", tmp_path / "text", *flags.split())
    assert done.code and cause in done.err and not out.exists()


def test_the_text_is_never_overwritten(tmp_path, text):
    with pytest.raises(InvalidRequest, match="is the file for --calibration"):
        write_gguf(tiny_model(tmp_path), text, "Q4_0", calibration=text)
    with pytest.raises(InvalidRequest, match="needs --calibration"):
        write_gguf(tmp_path, tmp_path / "out.gguf", "Q4_0", calibration_tokens=512)
