import dataclasses
import subprocess
import sys

import pytest

from dunnock import ModelConfig, errors, machine
from dunnock.llm.sizing import build_context
from tests.contexts import load, tiny_folder


@pytest.mark.parametrize("setting", ["n_ctx", "n_batch", "n_seq_max", "kv_type"])
@pytest.mark.parametrize("value", [0, -1, 2**31 - 1, 10**30, 1.5, True, "q4_0"])
def test_absurd_settings_are_refused(setting, value, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 64 << 30)
    model = load()
    with pytest.raises(errors.ContextBuilderError):
        getattr(model.context(), f"with_{setting}")(value).build()


@pytest.mark.parametrize("sampler", [{"temperature": -1}, {"logit_bias": {320: 1}}])
def test_a_bad_sampler_is_refused(sampler):
    with pytest.raises(errors.ContextBuilderError):
        load().context().with_sampler(**sampler).build()


def test_defaults(monkeypatch):
    context = load().context().build()
    assert (context.n_ctx, context.max_batch_len, context.n_seq_max) == (512, 512, 16)
    assert context.kv_type == "f16"
    assert load(precision="f32").context().build().kv_type == "f32"
    monkeypatch.setattr(machine, "available_memory", lambda: 200 * 256)  # 256 bytes a token
    assert load().context().build().n_ctx == 100


def test_states_count_against_memory(monkeypatch, caplog):
    model = load(kind="windowed")
    slot = 2 * (19 * 32) * (2 * 2 * 32 * 2)  # layers, a ring of pages for window and step, a token
    monkeypatch.setattr(machine, "available_memory", lambda: 20 * slot)
    context = model.context().build()
    assert (context.n_ctx, context.n_seq_max) == (4096, 5)
    assert build_context(model, 16, None, "auto").n_seq_max == 5
    assert "max_concurrent is lowered from 16 to 5" in caplog.text
    with pytest.raises(errors.ContextBuilderError, match="states of 21 sequences"):
        model.context().with_n_seq_max(21).build()


@pytest.mark.parametrize(
    "config",
    [{"backend": "tpu"}, {"precision": "f8"}, {"threads": 0}, {"max_model_len": 0.5}],
)
def test_a_bad_config_is_refused(config):
    with pytest.raises(errors.InvalidRequest, match=next(iter(config))):
        ModelConfig(**config).load(tiny_folder())


def test_these_backends_have_one_device(model):
    with pytest.raises(errors.InvalidRequest, match="cuda"):
        dataclasses.replace(model.config, device="cuda").load(tiny_folder())


def test_a_source_must_be_a_path(tmp_path):
    for source in (None, tmp_path / "missing.gguf"):
        with pytest.raises(errors.InvalidPath):
            ModelConfig(backend="reference").load_gguf(source)


def test_a_model_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        load().max_model_len = 10**6


def test_public_names_load_on_first_use():
    code = "import dunnock.cli, sys; print(*{'numpy', 'llvmlite', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
