"""Reading arguments that are nearly JSON, as Gemma and Python write them."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from dunnock.text.tokenizer.vocabulary import Json

T = TypeVar("T")

GEMMA_QUOTE = '<|"|>'
_JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings
_SPACE = re.compile(r"\s*")
_KEY = re.compile(r"""[^\s:=,(){}\[\]"']+""")
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_WORDS = {"True": True, "False": False, "None": None}


def decode(text: str) -> Any:
    return _JSON.decode(text)


class Scanner:
    """Each method moves past what it reads, or raises ValueError."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def takes(self, word: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(word, self._at)
        self._at += len(word) * found
        return found

    def expect(self, word: str) -> None:
        if not self.takes(word):
            raise ValueError(f"expected {word}")

    def is_at_end(self) -> bool:
        self._match(_SPACE)
        return self._at == len(self._text)

    def end(self) -> None:
        if not self.is_at_end():
            raise ValueError("expected the end")

    def key(self) -> str:
        text = self._string()
        return self._match(_KEY) if text is None else text

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self.takes("["):
            return self.listed(self.value, "]")
        if self.takes("{"):
            return self.pairs(":", "}")
        for word, meaning in _WORDS.items():
            if self.takes(word):
                return meaning
        return self.json()

    def json(self) -> Any:
        self._match(_SPACE)
        value, self._at = _JSON.raw_decode(self._text, self._at)
        return value

    def listed(self, item: Callable[[], T], closer: str) -> list[T]:
        items = []
        while not self.takes(closer):
            items.append(item())
            if not self.takes(","):
                self.expect(closer)
                break
        return items

    def pairs(self, sign: str, closer: str) -> Json:
        def pair() -> tuple[str, Any]:
            key = self.key()
            self.expect(sign)
            return key, self.value()

        return dict(self.listed(pair, closer))

    def _string(self) -> str | None:
        if self.takes(GEMMA_QUOTE):
            start, end = self._at, self._text.index(GEMMA_QUOTE, self._at)
            self._at = end + len(GEMMA_QUOTE)
            return self._text[start:end]
        if not self._text.startswith(("'", '"'), self._at):
            return None
        literal = self._match(_PYTHON_STRING)
        try:
            text: str = decode(literal)
        except ValueError:
            try:
                text = ast.literal_eval(literal.replace("\n", "\\n"))
            except SyntaxError as error:
                raise ValueError(error) from None
        return text

    def _match(self, pattern: re.Pattern[str]) -> str:
        if (match := pattern.match(self._text, self._at)) is None:
            raise ValueError(f"expected {pattern.pattern}")
        self._at = match.end()
        return match[0]
