"""A model's sight. Nothing of its tower is read, or even imported, before its first image."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.core.fingerprint import files_digest
from dunnock.core.loaded import LoadOptions
from dunnock.errors import InvalidRequest, ModelLoaderError
from dunnock.formats.checkpoint import Checkpoint, open_checkpoint
from dunnock.formats.files import File
from dunnock.formats.mmproj import fetch_for_images, find_mmproj, may_hold_tower, on_hub
from dunnock.formats.pictures import Picture
from dunnock.models.network import Network
from dunnock.text.chat.image_prompt import Crop, Markup, View
from dunnock.warning import warn

if TYPE_CHECKING:
    from dunnock.models.vision.reader import TowerSource
    from dunnock.models.vision.tower import Tower

# Qwen's own limit is 16,384, at which one photo takes a small CPU a quarter of an hour.
USUAL_IMAGE_TOKENS = 4096
_BLOCK_TOKENS = 384  # an `LLM` has steps of at least 512, and its streams need some of them


@dataclass(frozen=True)
class Vision:
    """Implements `Sight`."""

    tower: "Tower"
    digest: bytes  # of all that decides a crop's embeddings, beside the model's own files
    options: LoadOptions
    files: list[File]

    @property
    def markup(self) -> Markup:
        return self.tower.markup

    def pieces(self, picture: Picture, *, is_low: bool) -> list[str | Crop]:
        tower, asked = self.tower, self.options.max_image_tokens
        most = min(tower.most_tokens, asked or tower.most_tokens)
        pieces = self._pieces(picture, min(most, tower.low_tokens) if is_low else most)
        tokens = sum(piece.tokens for piece in pieces if isinstance(piece, Crop))
        if asked and tokens > asked:
            warn(f"max_image_tokens is {asked}, but this model needs {tokens}", "messages")
        if tower.is_block and tokens > _BLOCK_TOKENS:
            warn(f"an image is scaled down to {_BLOCK_TOKENS} tokens, to fit a step", "messages")
            return self._pieces(picture, _BLOCK_TOKENS)
        if tokens > USUAL_IMAGE_TOKENS and not asked and self.options.precision != "f32":
            why = f"an image is scaled down to {USUAL_IMAGE_TOKENS} tokens"
            warn(f"{why}; --max-image-tokens sets another limit", "messages")
            return self._pieces(picture, USUAL_IMAGE_TOKENS)
        return pieces

    def _pieces(self, picture: Picture, most: int) -> list[str | Crop]:
        def crop(view: View) -> Crop:
            digest = hashlib.sha256(self.digest + picture.digest + repr(view).encode()).digest()
            return Crop(picture, view, self.tower.grid(view.size), digest, self.tower.is_block)

        pieces = self.tower.tiling(picture.size, most)
        return [piece if isinstance(piece, str) else crop(piece) for piece in pieces]


def find_tower(model: Checkpoint, mmproj: str | None) -> "tuple[TowerSource, Checkpoint] | None":
    """The model's tower: the one that `mmproj` names, one beside it, or its own."""
    own = model if may_hold_tower(model) else None
    return _tower_in(_open_mmproj(model.name, model.path, mmproj) or own)


def _open_mmproj(source: str, path: Path, mmproj: str | None) -> Checkpoint | None:
    if mmproj:
        return open_checkpoint(mmproj)
    beside = None if path.is_dir() else find_mmproj(source, path)
    return replace(open_checkpoint(beside), name=beside.name) if beside else None


def _tower_in(checkpoint: Checkpoint | None) -> "tuple[TowerSource, Checkpoint] | None":
    from dunnock.models.vision.registry import read_source

    return (found, checkpoint) if checkpoint and (found := read_source(checkpoint)) else None


def usable_tower(checkpoint: Checkpoint, network: Network, options: LoadOptions) -> "Tower | None":
    """The tower that an image would find on this machine now, with its weights yet unread."""
    from dunnock.models.vision.registry import build_tower

    with suppress(ModelLoaderError):
        if found := find_tower(checkpoint, options.mmproj):
            return build_tower(found[0], network, options.precision)
    return None


def without_folders(message: str, paths: Iterable[Path]) -> str:
    """A client may read the message, and must not learn where these files are."""
    for path in paths:
        message = message.replace(f"{path.parent}{os.sep}", "") if path.parent.name else message
    return message


class LazyVision:
    """Calling it gives the model's `Vision`, or refuses the request that needs one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: Network,
        options: LoadOptions,
        check: Callable[[Network], None],
    ) -> None:
        """`check` may refuse each of the tower's networks."""
        self._source, self._path = checkpoint.name, checkpoint.path
        self._network, self._options, self._check = network, options, check
        self._has_own = may_hold_tower(checkpoint)
        self._lock = threading.Lock()
        self._vision: Vision | None = None
        if options.mmproj is not None:  # a mistyped name should not wait for an image
            self._vision = self._read()

    def __call__(self) -> Vision:
        with self._lock:
            try:
                self._vision = self._vision or self._read()
            except ModelLoaderError as error:
                why = without_folders(str(error), [self._path, self._path.parent])
                raise InvalidRequest(f"the model cannot see: {why}", param="messages") from None
            return self._vision

    def _read(self) -> Vision:
        from PIL import __version__ as pillow

        from dunnock.models.vision.registry import build_tower

        options = self._options
        if options.mmproj is None:
            fetch_for_images(on_hub(self._source), self._path)
        holder = _open_mmproj(self._source, self._path, options.mmproj)
        if holder is None and self._has_own:  # the model's header was too large to keep
            holder = replace(open_checkpoint(self._path), name=self._source)
        if (found := _tower_in(holder)) is None:
            raise InvalidRequest(self._why_blind(), param="messages")
        source, checkpoint = found
        tower = build_tower(source, self._network, options.precision)
        for network in tower.networks:
            self._check(network)
        files = files_digest([] if checkpoint.path == self._path else checkpoint.files)
        digest = hashlib.sha256(files + f"{source.keys} {pillow}".encode()).digest()
        for file in checkpoint.files:
            file.close()
        return Vision(tower, digest, options, list(checkpoint.files))

    def _why_blind(self) -> str:
        if self._path.is_dir():
            return "this model reads only text; leave the images out, or choose one that can see"
        way_out = "leave the images out, or name its mmproj file with --mmproj"
        return f"this model reads only text, because no mmproj file is beside it; {way_out}"
