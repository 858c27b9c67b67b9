"""Finding where a chat template puts each image of a conversation."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from dunnock.errors import InvalidRequest
from dunnock.text.chat.image_parts import GivenImage
from dunnock.text.chat.image_prompt import Markup
from dunnock.text.chat.messages import Parts
from dunnock.text.tokenizer.vocabulary import Json


def between_images(
    text_of: Callable[[Json], str], given: Json, images: list[GivenImage], markup: Markup
) -> tuple[list[str], list[GivenImage]]:
    """The rendered text around the images' markers, and the images in the order of those.

    Many templates drop or refuse an image in some roles. There it goes in as text instead.
    """
    if len(images) > 1:  # Gemma 4 writes an answer's own parts after the results of its calls
        with suppress(InvalidRequest):
            text = _unescaped(text_of(_as_text(given, but=())), images)
            if all(image.sign in text for image in images):
                images = sorted(images, key=lambda image: text.index(image.sign))
    failure = InvalidRequest("the chat template leaves out or repeats an image", param="messages")
    for roles in (None, ("user",), ()):
        try:
            text = text_of(given if roles is None else _as_text(given, but=roles))
        except InvalidRequest as error:
            failure = error
            continue
        if len(texts := with_markers(text, images, markup).split(markup.marker)) == len(images) + 1:
            return texts, images
    raise failure


def with_markers(text: str, images: list[GivenImage], markup: Markup) -> str:
    """Write out the images that the template has rendered as text."""
    text = _unescaped(text, images)
    for image in images:
        text = text.replace(image.sign, markup.written)
    return text


def _unescaped(text: str, images: list[GivenImage]) -> str:
    for image in images:
        text = text.replace(json.dumps(image.sign)[1:-1], image.sign)
    return text


def _as_text(given: Json, but: Sequence[str]) -> Json:
    """The variables, with each image as a text part, except in the messages of some roles."""
    messages = [
        message | {"content": Parts(part | {"type": "text"} for part in message["content"])}
        if message["role"] not in but and isinstance(message["content"], Parts)
        else message
        for message in given["messages"]
    ]
    return given | {"messages": messages}
