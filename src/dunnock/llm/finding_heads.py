"""Finding the draft head that the options `speculate` and `draft_model` mean."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dunnock.core.model import ModelConfig, Source
from dunnock.core.paged import read_network
from dunnock.errors import InvalidRequest, ModelLoaderError
from dunnock.formats.checkpoint import Checkpoint, open_checkpoint
from dunnock.formats.files import File
from dunnock.formats.mmproj import on_hub
from dunnock.models.draft_heads import gemma4, qwen35
from dunnock.models.draft_heads.head import DraftHead, LazyHead
from dunnock.models.network import Network

_FIRST_LAYER = re.compile(r"blk\.0\.|(?!.*mtp\.).*layers\.0\.")


@dataclass(frozen=True)
class Target:
    """The model that wants a head. Its weights need not be loaded."""

    name: str
    config: ModelConfig
    network: Network
    files: Sequence[File]
    own_head: LazyHead | None


def find_head(
    target: Target, speculate: str, draft_model: Source | None
) -> tuple[DraftHead, Sequence[File]] | None:
    """The head, and the other files than the target's that loading it will read."""
    if draft_model is not None:
        found = _head_in(draft_model, target, only_head=speculate == "auto")
        if found is None and speculate == "mtp":
            raise InvalidRequest(
                f"{draft_model} has no draft head: to draft with the whole model, "
                "leave out speculate",
                param="draft_model",
            )
        return found
    if speculate == "auto" and target.config.backend == "cpu" and target.own_head:
        try:
            return target.own_head(), ()
        except ModelLoaderError as error:
            logging.getLogger(__name__).warning("the draft head is not used: %s", error)
    if speculate != "mtp":
        return None
    if target.own_head:
        return target.own_head(), ()
    failures = ""
    for source in _usual_sources(target):
        try:
            if found := _head_in(source, target, only_head=True):
                return found
        except ModelLoaderError as error:
            failures += f" ({error})"
    raise InvalidRequest(
        f'speculate="mtp" needs a draft head, as Qwen3.5 and Gemma 4 have, and none was found for '
        f"{target.name}{failures}: name its file or folder as draft_model (--draft-model), "
        'or use speculate="ngram" (--speculate ngram)',
        param="speculate",
    )


def _head_in(
    source: Source, target: Target, *, only_head: bool
) -> tuple[DraftHead, Sequence[File]] | None:
    """With `only_head`, a whole model that also has a head counts as none."""
    precision = target.config.precision

    def read(checkpoint: Checkpoint) -> DraftHead | None:
        if gemma4.is_assistant(checkpoint):
            return gemma4.read(checkpoint, target.network, precision)
        has_layers = any(_FIRST_LAYER.match(name) for name in checkpoint.tensors)
        own = qwen35.own_head(checkpoint, target.network, precision)
        return own() if own and not (only_head and has_layers) else None

    any_length = replace(target.config, max_model_len=None)  # a draft model keeps its own
    checkpoint = open_checkpoint(
        source, preflight=lambda early: read(early) or read_network(early, any_length)
    )
    try:
        head = read(checkpoint)
    finally:
        for file in checkpoint.files:
            file.close()
    return None if head is None else (head, checkpoint.files)


def _usual_sources(target: Target) -> Iterator[Source]:
    """Where llama.cpp's converter puts a head, and the name under which Google publishes one."""
    path = target.files[0].path
    if path.suffix != ".safetensors":
        for pattern in ("mtp-*.gguf", "*assistant*.gguf"):
            yield from sorted(path.parent.glob(pattern))
    elif target.network.family == "gemma4":
        if hub := on_hub(target.name):
            yield f"{hub.repo}-assistant"
        elif (beside := Path(f"{path.parent}-assistant")).is_dir():
            yield beside
