"""Small random models that transformers itself builds and saves."""

import shutil

from tests.tiny import tiny_model

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def made(folder, class_name, **settings):
    """Save a `class_name` in `folder` with tests.tiny's tokenizer, and return the model."""
    import torch
    import transformers

    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        else:
            weight.data = torch.randn_like(weight) * weight.shape[-1] ** -0.5
    model.save_pretrained(folder)
    for path in tiny_model(folder / "tiny").glob("tokenizer*"):
        shutil.copy(path, folder)
    shutil.rmtree(folder / "tiny")
    return model.requires_grad_(False)
