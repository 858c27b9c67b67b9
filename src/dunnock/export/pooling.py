"""What a folder says about pooling, in GGUF's terms."""

import logging

from dunnock.export.hyperparameters import POOLING_TYPES, RANK, Keys
from dunnock.export.limits import cannot_describe
from dunnock.export.tensors import Tensors
from dunnock.formats.checkpoint import FolderCheckpoint
from dunnock.formats.tensor import Tensor
from dunnock.models.classifier import Dense
from dunnock.models.network import Network
from dunnock.pooling.files import read_recipe
from dunnock.pooling.recipe import Recipe
from dunnock.text.tokenizer.tokenizer import read_tokenizer


def translate_pooling(checkpoint: FolderCheckpoint, network: Network) -> tuple[Keys, Tensors]:
    """The keys and tensors for pooling. Warns of the defaults that GGUF has no place for."""
    tokenizer = read_tokenizer(checkpoint, network.vocabulary)
    recipe = read_recipe(checkpoint, tokenizer, Recipe.of(network))
    keys: Keys = {}
    if recipe.verdict and network.family == "qwen3":
        keys["pooling_type"] = RANK
    elif recipe.verdict or recipe.token_layers or recipe.classifier is not network.classifier:
        raise cannot_describe(checkpoint.name, "its sentence-transformers modules")
    elif network.classifier:
        keys["pooling_type"] = RANK
    elif (methods := " and ".join(recipe.methods)) in POOLING_TYPES:
        keys["pooling_type"] = POOLING_TYPES[methods]
    elif methods:
        raise cannot_describe(checkpoint.name, f"pooling by {methods}")
    elif recipe.causal and not recipe.generates:
        raise cannot_describe(checkpoint.name, "a model with no head")

    tensors = {}
    # llama.cpp runs only EmbeddingGemma's two layers, which widen a vector and narrow it again.
    match [layer for layer in recipe.layers if layer != "identity"]:
        case [Dense(first, None, "identity"), Dense(second, None, "identity")] if (
            network.family == "gemma-embedding" and second.shape == first.T.shape
        ):
            for stem, weight in (("dense_2", first), ("dense_3", second)):
                tensors[f"{stem}.weight"] = Tensor.of(f"{stem}.weight", weight)
                keys[f"{stem}_feat_out"], keys[f"{stem}_feat_in"] = weight.shape
        case _ if recipe.layers:
            raise cannot_describe(checkpoint.name, "its modules after pooling")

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
    return keys, tensors
