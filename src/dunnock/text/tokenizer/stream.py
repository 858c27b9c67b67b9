"""Turning an answer's tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Sequence
from itertools import compress

from dunnock.text.tokenizer.tokenizer import Tokenizer


class TextStream:
    """One answer's text. What `push` and `flush` return joins to the whole, less any stop string.

    The text continues `prompt`, so a first token keeps its leading space unless the prompt has no
    text. A stop string counts only if it ends after the first `min_tokens` tokens. Special
    tokens have no text, except those in `shown`, but a stop string that spells one out matches it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        *,
        min_tokens: int = 0,
        shown: Collection[int] = (),
    ) -> None:
        self.stopped = False
        self.stop_string = ""  # the one that has stopped it
        self._tokenizer = tokenizer
        self._shown = shown
        self._stops = tuple(stop)
        self._initials = {text[0] for text in stop}
        self._until_stops = min_tokens  # how many more tokens must come before a stop string counts
        self._held = ""  # the end of the text, while it may yet become a stop string
        named = {name for text in stop for name in tokenizer._marker_pattern.findall(text)}
        self._hidden = {tokenizer._markers[name]["id"] for name in named}.difference(shown)
        self._is_visible: list[bool] = []  # for each held character, if any token is hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of token ids may end inside a character, which the answer then completes.
        self._decoder.decode(b"".join(map(tokenizer.token_to_bytes, prompt[-3:])))
        strips = tokenizer._detokenizer.strips_space
        self._at_start = strips and not any(map(tokenizer.token_to_bytes, reversed(prompt)))

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now safe to show."""
        return self.release(self.decode(token), token in self._hidden)

    def decode(self, token: int) -> str:
        """Add a token whose text no stop string may match, and return its whole characters."""
        is_hidden = token in self._hidden
        data = self._tokenizer.token_to_bytes(token, token in self._shown or is_hidden)
        if self._at_start and data and not is_hidden:
            data, self._at_start = data.removeprefix(b" "), False
        self._until_stops -= 1
        return self._decoder.decode(data)

    def flush(self) -> str:
        """End the answer or one of its messages, and return the text that was held back."""
        if self.stopped:
            return ""
        text = self.release(self._decoder.decode(b"", final=True))
        text += self._visible(self._held)
        self._held = ""
        return text

    def release(self, new: str, is_hidden: bool = False) -> str:
        """Add decoded text, and return the text that is now safe to show."""
        if self.stopped:
            return ""
        if not self._stops:
            return new
        if self._hidden:
            self._is_visible += [not is_hidden] * len(new)
        old, text = len(self._held), self._held + new
        if self._until_stops < 0:
            found = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops]
            if matches := [each for each in zip(found, self._stops, strict=True) if each[0] >= 0]:
                start, self.stop_string = min(matches)
                self.stopped, self._held = True, ""
                return self._visible(text[:start])
        safe = next((i for i in range(len(text)) if self._may_stop(text, i)), len(text))
        self._held = text[safe:]
        return self._visible(text[:safe])

    def _visible(self, released: str) -> str:
        if not self._hidden:
            return released
        text = "".join(compress(released, self._is_visible))
        del self._is_visible[: len(released)]
        return text

    def _may_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        tail = text[start:]
        return any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops)
