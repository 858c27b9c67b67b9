"""From the options `speculate` and `draft_model` to a drafter."""

import logging
from dataclasses import replace

from dunnock.checks import ceil_div, one_of
from dunnock.core.builder import default_kv_tokens
from dunnock.core.context import Context
from dunnock.core.draft_heads import HeadSteps
from dunnock.core.loaded import LoadedModel
from dunnock.core.model import ModelConfig, Source
from dunnock.core.paged import PagedModel, require_memory
from dunnock.core.paged_sequences import PagedSequences
from dunnock.engine.draft_head import HeadDrafter
from dunnock.engine.draft_model import CATCH_UP_TOKENS, ModelDrafter
from dunnock.engine.drafts import Drafter, NgramDrafter
from dunnock.engine.speculation import Speculation
from dunnock.errors import InvalidRequest, ModelLoaderError
from dunnock.llm.finding_heads import Target, find_head
from dunnock.models.draft_heads.qwen35 import WINDOW

_log = logging.getLogger(__name__)
_COMPARED_TOKENS = 2000  # a sample is enough, since a missed difference only wastes drafts


def checked_speculate(speculate: object, draft_model: Source | None) -> str:
    speculate = "off" if speculate is None or speculate is False else speculate
    one_of("speculate", speculate, ("auto", "mtp", "ngram", "off"), InvalidRequest)
    if draft_model is not None and speculate not in ("auto", "mtp"):
        raise InvalidRequest(f"draft_model cannot go with speculate={speculate!r}: give only one")
    return str(speculate)


def build_speculation(
    context: Context, speculate: str, draft_model: Source | None
) -> Speculation | None:
    model, is_asked = context.model, speculate in ("mtp", "ngram") or draft_model is not None
    # On other backends a batch's shape changes the logits' last bits. Drafts are sized by timings,
    # so even a lone request would then differ from run to run.
    if not is_asked and (speculate == "off" or model.config.backend != "cpu"):
        return None
    if speculate == "mtp" and not isinstance(model, PagedModel):
        raise InvalidRequest(
            f"the {model.config.backend} backend cannot run a draft head: "
            'use backend="cpu", or speculate="ngram" (--speculate ngram)',
            param="speculate",
        )
    if obstacle := _obstacle(model):
        if is_asked:
            _log.warning("speculation is off, because %s %s", model.name, obstacle)
        return None
    drafter: Drafter | None = _head_drafter(context, speculate, draft_model)
    if drafter is None and draft_model is not None:
        drafter = _model_drafter(context, draft_model)
    if drafter is None:
        return Speculation(NgramDrafter())
    if speculate == "mtp":
        return Speculation(drafter, insists=True)
    return Speculation(NgramDrafter(), drafter)


def head_prompt_tokens(speculate: str) -> int:
    """How much of a prompt's end a draft head reads. Each such token takes one layer longer."""
    return WINDOW if speculate == "mtp" else 256


def _head_drafter(
    context: Context, speculate: str, draft_model: Source | None
) -> HeadDrafter | None:
    model, sequences = context.model, context.sequences
    if not (isinstance(model, PagedModel) and isinstance(sequences, PagedSequences)):
        return None
    target = Target(model.name, model.config, model.network, model.files, model.own_head)
    files = list(model.files)
    try:
        if (found := find_head(target, speculate, draft_model)) is None:
            return None
        head, files = found[0], [*files, *found[1]]
        if model.config.backend != "torch":  # which reports a full device itself
            require_memory(sum(t.nbytes for each in head.networks for t in each.tensors))
        steps = HeadSteps(head, sequences)
    except ModelLoaderError as error:
        if speculate == "mtp" or draft_model is not None:
            raise
        _log.warning("the draft head is not used: %s", error)
        return None
    finally:
        for file in files:
            file.close()
    return HeadDrafter(head, steps, model.vocabulary, head_prompt_tokens(speculate))


def _obstacle(model: LoadedModel) -> str | None:
    if not model.generates:
        return "does not generate text"
    if not model.capabilities.takes_back_drafts:
        return f"has recurrent layers, in which {model.config.backend} cannot take back a draft"
    return None


def _model_drafter(context: Context, source: Source) -> ModelDrafter:
    target = context.model
    model = replace(ModelConfig(**vars(target.config)), max_model_len=None, mmproj=None).load(
        source
    )
    if obstacle := _obstacle(model) or _difference(model, target):
        raise InvalidRequest(f"the draft model {model.name} {obstacle}", param="draft_model")
    # The target's cache may grow to half of the memory that is free now.
    tokens = min(context.n_ctx, max(1, default_kv_tokens(model, context.kv_type, 0) // 2))
    builder = model.context().with_n_seq_max(context.n_seq_max).with_kv_type(context.kv_type)
    builder = builder.with_n_batch(CATCH_UP_TOKENS)
    return ModelDrafter(builder.with_n_ctx(tokens).build(), target.vocabulary)


def _difference(model: LoadedModel, target: LoadedModel) -> str | None:
    size = min(model.vocabulary, target.vocabulary)
    for token in range(0, size, ceil_div(size, _COMPARED_TOKENS)):
        # Special tokens count as empty: a base model and its tuned twin name them differently.
        own, its = (each.tokenizer.token_to_bytes(token) for each in (model, target))
        if own and its and own != its:
            return (
                f"has another vocabulary than {target.name}: token {token} is {own!r}, not {its!r}"
            )
    return None
