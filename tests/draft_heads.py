"""Small random draft heads, laid out as in the published folders. None of this needs PyTorch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from dunnock.llm.drafting import build_speculation
from tests.seeing import change_json
from tests.tiny import tiny_model

KINDS = ["qwen35", "qwen35moe", "gemma4", "gemma4moe"]


def with_head(folder, kind, **config):
    """A model's folder, and the options with which it finds its head."""
    tiny_model(folder, kind, **config)
    if kind.startswith("qwen"):
        return add_qwen_head(folder), {}
    return folder, {"draft_model": assistant(folder.with_name(f"{folder.name}-assistant"), folder)}


def add_qwen_head(folder):
    """Its layer has the model's last one's tensors, each with its values shuffled."""
    tensors, random = load_file(path := folder / "model.safetensors"), np.random.default_rng(1)
    width = next(len(each) for name, each in tensors.items() if name.endswith("model.norm.weight"))
    head = {
        f"layers.0.{name.split('layers.3.')[1]}": random.permuted(tensors[name], axis=None)
        for name in sorted(tensors)
        if "layers.3." in name
    }
    head["fc.weight"] = random.normal(0, (2 * width) ** -0.5, (width, 2 * width))
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = random.normal(0, 0.2, width)
    _save(tensors | {f"mtp.{name}": each.astype("f4") for name, each in head.items()}, path)
    change_json(folder / "config.json", lambda old: {"mtp_num_hidden_layers": 1})
    return folder


def make_predictable(folder):
    """Weaken a Qwen's layers, so that a token mostly decides the next, and tell its head so."""
    tensors = load_file(path := folder / "model.safetensors")
    for name in tensors:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensors[name] = tensors[name] * np.float32(0.01)
    tensors["mtp.fc.weight"] = np.eye(64, 128, dtype="f4")
    tensors["mtp.pre_fc_norm_embedding.weight"] = np.zeros(64, "f4")
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"]
    _save(tensors, path)
    return folder


def assistant(folder, target, width=32, *, clusters=False):
    """The head for the Gemma 4 in the folder `target`."""
    theirs = json.loads((target / "config.json").read_text())
    theirs = theirs.get("text_config", theirs)
    own = {"hidden_size": width, "num_kv_shared_layers": 4, "use_double_wide_mlp": False}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    own |= {"final_logit_softcapping": None, "vocab_size": theirs["vocab_size"]}
    own |= {k: theirs[k] for k in ("attention_k_eq_v", "num_global_key_value_heads") if k in theirs}
    tensors = load_file(path := tiny_model(folder, "gemma4", 1, **own) / "model.safetensors")
    random, wide = np.random.default_rng(1), theirs["hidden_size"]
    shapes = {"pre_projection": (width, 2 * wide), "post_projection": (wide, width)}
    if clusters:
        shapes["masked_embedding.centroids"] = (16, width)
        tensors["masked_embedding.token_ordering"] = random.permutation(own["vocab_size"])
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(0, shape[1] ** -0.5, shape).astype("f4")
    _save(tensors, path)
    config = {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
    config |= {"text_config": json.loads((folder / "config.json").read_text())}
    del config["text_config"]["architectures"]
    config |= {"backbone_hidden_size": wide, "use_ordered_embeddings": clusters}
    config |= {"num_centroids": 16, "centroid_intermediate_top_k": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _save(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})


def watch_head(scheduler, answers, draft_model=None):
    """Run a scheduler's head for three rounds at each step, and record what it gives.

    A random head is never right. So the step gets the tokens of `answers` instead, with every
    seventh one wrong. Returns a list that gains a job's tokens, guess and rows of logits each time.
    """
    speculation = build_speculation(scheduler.context, "mtp", draft_model)
    scheduler._batcher.policy.speculation = speculation
    head, seen, logits = speculation.head, [], []
    draft, forward = head.draft, head.steps.forward

    def recording(chunks, *arguments, **options):
        result = forward(chunks, *arguments, **options)
        wanted = enumerate(chunk for chunk in chunks if chunk.outputs)
        logits.extend((chunk.seq_id, result.logits.part(i, i + 1).copy()) for i, chunk in wanted)
        return result

    def scripted(counts, price):
        logits.clear()
        guesses, drafts = draft({job: min(3, count) for job, count in counts.items()}), {}
        for job, guess in guesses.items():
            seen.append((list(job.tokens), guess, [x for i, x in logits if i == job.seq_id]))
            right = next(each for each in answers if each[: len(job.tokens)] == job.tokens)
            wrong = [token if i % 7 else token ^ 1 for i, token in enumerate(right)]
            drafts[job] = wrong[len(job.tokens) :][: min(4, counts[job])]
        return drafts

    head.draft, head.steps.forward = scripted, recording
    return seen
