"""A prompt in which some runs of tokens stand for images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dunnock.formats.pictures import Picture, Size
from dunnock.warning import warn

# Some files leave these unflagged, and a message must not spell them either.
IMAGE_MARKERS = (
    *("<image>", "<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image|>", "<|image>", "<image|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<fake_token_around_image>", "<|image_start|>", "<|image_end|>"),
)


class Markup(NamedTuple):
    """The special tokens of a model's images."""

    marker: str  # a chat template writes it once for each image
    placeholder: str  # stands for each of an image's embeddings
    written: str  # all that the model's own template writes for an image


class View(NamedTuple):
    """A part of a picture, which is first resized to each of `sizes` in turn."""

    sizes: tuple[Size, ...]
    size: Size
    left: int = 0
    top: int = 0

    @staticmethod
    def whole(*sizes: Size) -> "View":
        return View(sizes, sizes[-1])


@dataclass(frozen=True, eq=False)
class Crop:
    """What the vision tower takes at once: a whole picture, or a tile of one."""

    picture: Picture
    view: View
    grid: Size  # in tokens
    digest: bytes  # covers the file, the view and the tower
    is_block: bool  # its tokens see one another, so no step may end among them

    @property
    def tokens(self) -> int:
        return self.grid.width * self.grid.height


class Span(NamedTuple):
    """A crop's place in a prompt."""

    start: int
    crop: Crop

    @property
    def stop(self) -> int:
        return self.start + self.crop.tokens


class Sight(Protocol):
    """What a chat template needs to know of a model that can see."""

    @property
    def markup(self) -> Markup: ...

    def pieces(self, picture: Picture, *, is_low: bool) -> list[str | Crop]:
        """What takes the place of the picture's marker."""


class ImagePrompt(list[int]):
    """Token ids that carry their images. A slice or a sum of them is a plain list again."""

    def __init__(self, tokens: Iterable[int], spans: Iterable[Span]) -> None:
        super().__init__(tokens)
        self.spans = tuple(spans)


def spans_of(prompt: object) -> tuple[Span, ...]:
    return prompt.spans if isinstance(prompt, ImagePrompt) else ()


def with_start(head: list[int], prompt: list[int], cut: int) -> list[int]:
    """`head` in place of the prompt's first `cut` tokens. A crop that this would split goes too."""
    spans = spans_of(prompt)
    cut = max([cut, *(span.stop for span in spans if span.start < cut)])
    moved = [Span(start + len(head) - cut, crop) for start, crop in spans if start >= cut]
    if len(moved) < len(spans):
        warn("truncation leaves out an image, or a part of one", "messages")
    return ImagePrompt(head + prompt[cut:], moved) if moved else head + prompt[cut:]


def expanded(ids: list[int], marker: int, placeholder: int, crops: Sequence[Crop]) -> ImagePrompt:
    """`ids`, with the next crop's placeholders for each `marker`, or after it if they differ."""
    tokens: list[int] = []
    spans: list[Span] = []
    for token in ids:
        if token != marker or marker != placeholder:
            tokens.append(token)
        if token == marker:
            spans.append(Span(len(tokens), crops[len(spans)]))
            tokens += [placeholder] * spans[-1].crop.tokens
    return ImagePrompt(tokens, spans)
