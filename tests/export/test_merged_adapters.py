"""`quantize --adapter`"""

import numpy as np
import pytest

from tests import logits
from tests.adapters import merged_model, tiny_adapter
from tests.cli.commands import typed
from tests.tiny import tiny_model


@pytest.fixture
def base(tmp_path):
    return tiny_model(tmp_path / "base")


def quantized(out, source, *flags):
    done = typed("quantize", source, out, *flags)
    assert done.code == 0, done.err
    return out


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("from_gguf", [False, True])
def test_llama_cpp_gives_the_logits_of_pefts_merge(tmp_path, base, options, from_gguf):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    model.save_pretrained(adapter := tmp_path / "adapter")
    with torch.no_grad():
        expected = model.merge_and_unload()(torch.tensor([logits.TOKENS])).logits[0].numpy()
    source = quantized(tmp_path / "base.gguf", base, "--type", "F32") if from_gguf else base
    out = quantized(tmp_path / "out.gguf", source, "--type", "F32", "--adapter", adapter)
    np.testing.assert_allclose(logits.from_llama_cpp(out), expected, atol=2e-3)
    assert abs(logits.from_dunnock(base) - expected).max() > 0.1


def test_an_adapters_folder_stands_for_its_base_with_it(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    both = quantized(tmp_path / "both.gguf", base, "--adapter", adapter).read_bytes()
    assert quantized(tmp_path / "alone.gguf", adapter).read_bytes() == both
    assert quantized(tmp_path / "base.gguf", base).read_bytes() != both


def test_calibration_aims_at_the_merged_model(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    expected = logits.from_dunnock(merged_model(tmp_path / "merged", base, adapter))
    (text := tmp_path / "text.txt").write_text("A small brown bird sings in the hedge. " * 40)
    out = quantized(tmp_path / "out.gguf", base, "--adapter", adapter, "--calibration", text)
    unadapted = logits.mean_kl(expected, logits.from_dunnock(base))
    assert logits.mean_kl(expected, logits.from_dunnock(out)) < unadapted / 100


def test_the_adapter_is_never_overwritten(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    done = typed("quantize", base, adapter / "adapter_model.safetensors", "--adapter", adapter)
    assert done.code == 1 and "is the adapter being read" in done.err
