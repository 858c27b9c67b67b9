"""What a folder says about pooling, in GGUF's terms."""

import logging

from dunnock.formats.checkpoint import FolderCheckpoint
from dunnock.models.classifier import Dense
from dunnock.models.ops import Heads
from dunnock.models.registry import Reading
from dunnock.pooling.files import read_recipe
from dunnock.pooling.recipe import Recipe
from dunnock.text.tokenizer.tokenizer import read_tokenizer

_POOLING_TYPES: dict[tuple[str, ...], int] = {("MEAN",): 1, ("CLS",): 2, ("LAST",): 3}
_RANK = 4


def export_pooling(checkpoint: FolderCheckpoint, reading: Reading) -> None:
    """Add to `reading` what GGUF can hold, and warn of the defaults that it cannot."""
    network, settings = reading.network, reading.settings
    causal = all(heads.causal for heads in network.parts(Heads))
    generates, types = network.head is not None, network.token_types
    bare = Recipe(
        width=network.width,
        causal=causal,
        generates=generates,
        token_types=types,
        classifier=network.classifier,
    )
    recipe = read_recipe(checkpoint, read_tokenizer(checkpoint, network.vocabulary), bare)
    if recipe.verdict and network.family == "qwen3":
        settings.exported["pooling_type"] = _RANK
        settings.ours_alone.add("pooling_type")  # it wants the two rows as a classifier
    elif recipe.verdict or recipe.token_layers or recipe.classifier is not network.classifier:
        settings.inexpressible.append("its sentence-transformers modules")
    elif network.classifier:
        settings.exported["pooling_type"] = _RANK
    elif recipe.methods in _POOLING_TYPES:
        settings.exported["pooling_type"] = _POOLING_TYPES[recipe.methods]
    elif recipe.methods:
        settings.inexpressible.append(f"pooling by {' and '.join(recipe.methods)}")
    elif causal and not generates:
        settings.inexpressible.append("a model with no head")
    if recipe.layers:
        _export_dense(recipe, reading)
    lost = {
        "prompts": any(recipe.prompts.values())
        or recipe.text_template
        or not recipe.include_prompt,
        "length limit": (recipe.max_length or network.max_length) < network.max_length,
        "unnormalized vectors": recipe.methods and not recipe.normalizes,
        "number of dimensions": recipe.dimensions,
        "activation of scores": recipe.activation,
    }
    if names := ", ".join(name for name, is_lost in lost.items() if is_lost):
        logging.getLogger(__name__).warning(
            "GGUF has no place for these defaults of %s: %s", checkpoint.name, names
        )


def _export_dense(recipe: Recipe, reading: Reading) -> None:
    """llama.cpp runs just EmbeddingGemma's pair, which widens a vector and narrows it again."""
    match [layer for layer in recipe.layers if layer != "identity"]:
        case [Dense(first, None, "identity"), Dense(second, None, "identity")] if (
            reading.network.family == "gemma-embedding" and second.shape == first.T.shape
        ):
            for stem, weight in (("dense_2", first), ("dense_3", second)):
                reading.weights.export_array(f"{stem}.weight", weight)
                keys = f"{stem}_feat_out", f"{stem}_feat_in"
                reading.settings.exported |= zip(keys, weight.shape, strict=True)
        case _:
            reading.settings.inexpressible.append("its modules after pooling")
