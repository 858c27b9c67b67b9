"""Random LoRA adapters in PEFT's format, and the models that they stand for, without PyTorch."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from dunnock import LLM, SamplingParams
from tests.logits import TOKENS

_NOT_LINEAR = re.compile(
    r"embed|wte|wpe|experts|block_sparse_moe\.\w+_linear|router|\.gate\.|lm_head|classifier|pooler"
)
_CONV1D = re.compile(r"\.c_(attn|proj|fc)$")  # GPT-2 stores these as [inputs, outputs]
PREFIX = "base_model.model."


def linear_shapes(base, targets=None):
    """(outputs, inputs) of each module that the pattern finds; by default, of the usual ones."""
    shapes = {}
    for name, weight in load_file(Path(base) / "model.safetensors").items():
        module = name.removesuffix(".weight")
        is_wanted = re.search(targets, module) if targets else not _NOT_LINEAR.search(name)
        if weight.ndim == 2 and module != name and is_wanted:
            shapes[module] = weight.shape[::-1] if _CONV1D.search(module) else weight.shape
    return shapes


def tiny_adapter(folder, base, seed=0, targets=None, ranks=None, more=None, **config):
    """Write an adapter for the model in the folder `base`, and return its own folder.

    `ranks` gives a module's rank, `more` has further tensors, and `config` is PEFT's.
    """
    folder, random, tensors = Path(folder), np.random.default_rng(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **config}
    config.setdefault("base_model_name_or_path", str(base))
    for module, (outputs, inputs) in sorted(linear_shapes(base, targets).items()):
        rank, name = ranks(module) if ranks else config["r"], PREFIX + module
        tensors[f"{name}.lora_A.weight"] = random.normal(0, inputs**-0.5, (rank, inputs))
        tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (outputs, rank))
        if config.get("use_dora"):
            tensors[f"{name}.lora_magnitude_vector"] = random.uniform(0.5, 1.5, outputs)
    tensors |= {PREFIX + name: values for name, values in (more or {}).items()}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_adapter(folder, tensors)
    return folder


def adapter_tensors(folder):
    return load_file(Path(folder) / "adapter_model.safetensors")


def save_adapter(folder, tensors):
    floats = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    save_file(floats, Path(folder) / "adapter_model.safetensors")


def merged_model(folder, base, adapter, scale=None):
    """A copy of `base` with the adapter added to its weights, as the papers define that.

    `scale` gives a module's factor, which is by default alpha over the rank.
    """
    config = json.loads((Path(adapter) / "adapter_config.json").read_text())
    weights, own = load_file(Path(base) / "model.safetensors"), adapter_tensors(adapter)
    for name in [name for name in own if name.endswith(".lora_A.weight")]:
        stem = name.removesuffix(".lora_A.weight")
        module = stem.removeprefix(PREFIX)
        factor = scale(module) if scale else config["lora_alpha"] / config["r"]
        turn = np.transpose if _CONV1D.search(module) else np.asarray
        delta = own[f"{stem}.lora_B.weight"].astype(np.float64) @ own[name]
        matrix = turn(weights[f"{module}.weight"]) + factor * delta
        if (magnitude := own.get(f"{stem}.lora_magnitude_vector")) is not None:
            matrix *= (magnitude / np.linalg.norm(matrix, axis=1))[:, None]
        weights[f"{module}.weight"] = np.ascontiguousarray(turn(matrix), np.float32)
        if (bias := own.get(f"{stem}.base_layer.bias")) is not None:
            weights[f"{module}.bias"] = bias
        if (bias := own.get(f"{stem}.lora_B.bias")) is not None:
            weights[f"{module}.bias"] = weights[f"{module}.bias"] + np.float32(factor) * bias
    shutil.copytree(base, folder)
    save_file(weights, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)


def logprobs(source, adapter=None, **options):
    """Those of a prompt's tokens, from the model alone or with the adapter."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with LLM(source, adapters=adapter and {"a": adapter}, **options) as llm:
        [answer] = llm.generate([TOKENS], params, adapter=adapter and "a")
    return np.array([each.logprob for each in answer.prompt_logprobs[1:]])
