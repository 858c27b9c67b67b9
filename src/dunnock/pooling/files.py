"""What a checkpoint says about pooling."""

import re
from dataclasses import replace
from pathlib import PurePath

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.checkpoint import Checkpoint, FolderCheckpoint, GgufCheckpoint
from dunnock.models.loading.values import Values
from dunnock.pooling.modules import read_activation, read_modules, values_of
from dunnock.pooling.recipe import Recipe
from dunnock.text.tokenizer.framing import chat_source, pair_template
from dunnock.text.tokenizer.tokenizer import Tokenizer, network_tokens

_GGUF_METHODS = {0: (), 1: ("MEAN",), 2: ("CLS",), 3: ("LAST",), 4: ()}
_GGUF_RANK = 4
_NO_LIMIT = 1 << 24  # transformers writes a huge number where a tokenizer has none
# The prompt that Qwen3-Reranker was trained on. Its first releases have it in no file.
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def read_recipe(checkpoint: Checkpoint, tokenizer: Tokenizer, network: Recipe) -> Recipe:
    """Adds the checkpoint's settings to `network`, which has only what the backend knows."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _from_gguf(checkpoint, tokenizer, network)
    return _from_folder(checkpoint, tokenizer, network)


def _from_gguf(checkpoint: GgufCheckpoint, tokenizer: Tokenizer, recipe: Recipe) -> Recipe:
    family = checkpoint.metadata.get("general.architecture")
    key, prompt_key = f"{family}.pooling_type", "tokenizer.chat_template.rerank"
    values = Values(checkpoint.name, {key: checkpoint.metadata.get(key)})
    kind = values.count(key, 0, least=0)
    if kind not in _GGUF_METHODS:
        raise values.unsupported(key)
    recipe = replace(recipe, methods=_GGUF_METHODS[kind])
    if recipe.classifier is not None:
        if isinstance(prompt := checkpoint.metadata.get(prompt_key), str):
            prompt = prompt.replace(_QWEN3_INSTRUCTION, "{instruction}")
            return replace(recipe, pair_template=pair_template(prompt, _QWEN3_INSTRUCTION))
        return recipe
    name = f"{checkpoint.metadata.get('general.name')} {PurePath(checkpoint.name).name}"
    if family == "qwen3" and recipe.generates and (kind == _GGUF_RANK or _is_reranker(name)):
        return _qwen3_reranker(checkpoint, tokenizer, recipe)
    if kind == _GGUF_RANK:
        raise BadModel(f"{checkpoint.name} is marked as a reranker, but has no head to score with")
    return recipe


def _from_folder(checkpoint: FolderCheckpoint, tokenizer: Tokenizer, recipe: Recipe) -> Recipe:
    config = values_of(checkpoint, "config.json")
    recipe = replace(recipe, matryoshka=_matryoshka(config))
    older = config.get("sbert_ce_default_activation_function")
    if declared := config.table("sentence_transformers").get("activation_fn", older):
        recipe = replace(recipe, activation=read_activation(checkpoint, declared))
    if "ForProcessRewardModel" in str(config.get("architectures")):
        tag = tokenizer.encode("<extra_0>", add_special=False)  # as Qwen's were trained
        recipe = replace(recipe, step_tag_id=tag[0] if len(tag) == 1 else None)

    modules = checkpoint.text("modules.json")
    if modules is None and recipe.generates:
        names = checkpoint.name, str(checkpoint.folder.resolve())
        is_reranker = config.get("model_type") == "qwen3" and any(map(_is_reranker, names))
        return _qwen3_reranker(checkpoint, tokenizer, recipe) if is_reranker else recipe
    recipe = _with_tokenizer_settings(values_of(checkpoint, "tokenizer_config.json"), recipe)
    if modules is None:
        return recipe
    recipe = read_modules(checkpoint, modules, recipe)
    recipe = _with_input_settings(
        values_of(checkpoint, "sentence_bert_config.json"), tokenizer, recipe
    )
    recipe = _with_model_settings(checkpoint, recipe)
    if not all(token < network_tokens(tokenizer) for token in recipe.verdict):
        raise BadModel(f"{checkpoint.name}: LogitScore names a token outside the vocabulary")
    return recipe


def _is_reranker(source: str) -> bool:
    """Nothing but its name tells Qwen3-Reranker's first releases from a language model."""
    return bool(
        re.search(r"reranker[^/\\]*([/\\]snapshots[/\\]\w+)?[/\\]*$", source, re.IGNORECASE)
    )


def _qwen3_reranker(checkpoint: Checkpoint, tokenizer: Tokenizer, recipe: Recipe) -> Recipe:
    yes, no = (tokenizer.encode(word, add_special=False) for word in ("yes", "no"))
    if len(yes) != 1 or len(no) != 1:
        raise UnsupportedModel(f"{checkpoint.name} is a reranker with no tokens for yes and no")
    template = pair_template(_QWEN3_PROMPT, _QWEN3_INSTRUCTION)
    return replace(recipe, verdict=(*yes, *no), pair_template=template)


def _matryoshka(config: Values) -> tuple[int, ...] | None:
    sizes = config.get("matryoshka_dimensions")
    if sizes is None:
        return () if config.flag("is_matryoshka") else None
    if not isinstance(sizes, list) or not all(type(size) is int and size > 0 for size in sizes):
        raise config.bad("matryoshka_dimensions", "a list of sizes")
    return tuple(sizes)


def _with_tokenizer_settings(settings: Values, recipe: Recipe) -> Recipe:
    limit = settings.get("model_max_length")
    has_limit = type(limit) in (int, float) and 1 <= limit < _NO_LIMIT
    has_types = "token_type_ids" in str(settings.get("model_input_names", "token_type_ids"))
    return replace(
        recipe,
        max_length=int(limit) if has_limit else None,
        cuts_start=settings.choice("truncation_side", ("left", "right"), "right") == "left",
        token_types=recipe.token_types if has_types else 1,
    )


def _with_input_settings(settings: Values, tokenizer: Tokenizer, recipe: Recipe) -> Recipe:
    """The Transformer module's file. The tokenizer has already read `do_lower_case`."""
    settings.refuse_unread(
        ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
    )
    limit = recipe.max_length
    if "max_seq_length" in settings:
        limit = settings.count("max_seq_length")
    processing = settings.table("processing_kwargs")
    options = processing.get("chat_template") or {}
    if not isinstance(options, dict) or any(processing.get(key) for key in ("common", "text")):
        raise settings.unsupported("processing_kwargs")
    recipe = replace(recipe, max_length=limit, template_options=options)
    if "message" not in settings.table("modality_config"):
        return recipe
    template = chat_source(tokenizer, str(options.get("chat_template", "default")))
    if template is None:
        raise settings.unsupported("processing_kwargs", ": there is no such chat template")
    return replace(recipe, text_template=template, pair_template=template)


def _with_model_settings(checkpoint: FolderCheckpoint, recipe: Recipe) -> Recipe:
    settings = values_of(checkpoint, "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in settings.table("prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.bad("prompts", "an object of strings")
    default = settings.get("default_prompt_name")
    if default is not None and (not isinstance(default, str) or default not in prompts):
        raise settings.bad("default_prompt_name", "the name of a prompt")
    declared = settings.get("activation_fn")
    return replace(
        recipe,
        prompts=prompts,
        default_prompt=None if default is None else prompts[default],
        activation=read_activation(checkpoint, declared) if declared else recipe.activation,
        dimensions=settings.count("truncate_dim") if "truncate_dim" in settings else None,
    )
