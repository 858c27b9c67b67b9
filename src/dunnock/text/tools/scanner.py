"""Reads values that are nearly JSON from text that is still arriving, and writes them as JSON.

A reading is a generator that yields whenever it needs more text. It raises ValueError at text that
it cannot read. Neither its result nor where it stops depends on how the text was split.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from dunnock.text.json_data import MAX_NESTING

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

GEMMA_QUOTE = '<|"|>'
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_SPACE = re.compile(r"\s*")
_KEY = re.compile(r"""[^\s:=,(){}\[\]<"']*""")
_WORD = re.compile(r"[\w.+-]*")
_PLAIN = re.compile(r"""[^"'<\\]*""")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("nrtbf\\/\"'", "\n\r\t\b\f\\/\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """`text` as it stands in a JSON string. Half of a surrogate pair becomes an escape."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()


def ignore(text: str) -> None:
    """A `Write` for text that nobody wants."""


def as_json(text: str) -> str:
    """The JSON for a whole text that holds one value."""
    scanner, pieces = Scanner(text), list[str]()
    scanner.is_complete = True
    next(scanner.value(pieces.append), None)
    if text[scanner.at :].strip():
        raise ValueError("expected the end")
    return "".join(pieces)


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text  # its owner appends to it
        self.at = 0
        self.is_complete = False  # no more text will come

    def match(self, pattern: re.Pattern[str]) -> str:
        """Move past what `pattern` matches in the text so far. It must match the empty string."""
        found = pattern.match(self.text, self.at)
        assert found
        self.at = found.end()
        return found[0]

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Move past a whole run of the characters that `pattern` repeats."""
        start = self.at
        self.match(pattern)
        while self.at == len(self.text) and not self.is_complete:
            yield
            self.match(pattern)
        return self.text[start : self.at]

    def ahead(self, count: int) -> Reading[str]:
        """The next `count` characters, or fewer at the end."""
        while len(self.text) < self.at + count and not self.is_complete:
            yield
        return self.text[self.at : self.at + count]

    def peek(self) -> Reading[str]:
        """Move past any space, and give the next character. It is empty at the end."""
        yield from self.run(_SPACE)
        return self.text[self.at : self.at + 1]

    def sees(self, *words: str) -> Reading[str]:
        """The first of `words` that comes next, or the empty string."""
        for word in words:
            while (seen := self.text[self.at : self.at + len(word)]) != word:
                if self.is_complete or not word.startswith(seen):
                    break
                yield
            else:
                return word
        return ""

    def skips(self, *words: str) -> Reading[str]:
        word = yield from self.sees(*words)
        self.at += len(word)
        return word

    def takes(self, *words: str) -> Reading[str]:
        """As `skips`, but the word may follow space. If it is not there, the space stays."""
        start = self.at
        yield from self.peek()
        if not (word := (yield from self.skips(*words))):
            self.at = start
        return word

    def expect(self, *words: str) -> Reading[None]:
        if not (yield from self.takes(*words)):
            raise ValueError(f"expected {words[0]}")

    def key(self) -> Reading[str]:
        """A string, or a word with no quotes."""
        yield from self.peek()
        if not (quote := (yield from self.skips(*_QUOTES))):
            return (yield from self.run(_KEY))
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        if depth > MAX_NESTING:
            raise ValueError("nested too deep")
        yield from self.peek()
        opener = yield from self.skips(*_QUOTES, "{", "[", "(")
        if opener in _QUOTES:
            write('"')
            yield from self._string(opener, lambda text: write(escaped(text)))
            write('"')
        elif opener == "{":
            yield from self.pairs("}", write, depth=depth + 1)
        elif opener:
            yield from self._items("]" if opener == "[" else ")", write, depth + 1)
        else:
            word = yield from self.run(_WORD)
            write(_WORDS.get(word) or json.dumps(json.loads(word), allow_nan=False))

    def pairs(
        self, closer: str, write: Write, positions: Sequence[str] = (), depth: int = 0
    ) -> Reading[None]:
        """Keys and values up to `closer`. Values that have no key take theirs from `positions`.

        A key is left out if it has no value, or if it has been written before.
        """
        written: set[str] = set()
        write("{")
        while not (yield from self.takes(closer)):
            start = self.at
            key = yield from self.key()
            if not (yield from self.takes(":", "=")):
                if len(written) >= len(positions):
                    raise ValueError("expected a colon")
                key, self.at = positions[len(written)], start
            if (yield from self.peek()) not in (",", closer):
                own = ignore if key in written else write
                own(f'{", " if written else ""}"{escaped(key)}": ')
                written.add(key)
                yield from self.value(own, depth)
            if not (yield from self.takes(",")):
                yield from self.expect(closer)
                break
        write("}")

    def _items(self, closer: str, write: Write, depth: int) -> Reading[None]:
        write("[")
        separator = ""
        while not (yield from self.takes(closer)):
            write(separator)
            separator = ", "
            yield from self.value(write, depth)
            if not (yield from self.takes(",")):
                yield from self.expect(closer)
                break
        write("]")

    def _string(self, quote: str, write: Write) -> Reading[None]:
        """Real line breaks are allowed, since models write them. Gemma's have no escapes."""
        while True:
            write(self.match(_PLAIN))
            if (yield from self.skips(quote)):
                return
            if not (character := (yield from self.ahead(1))):
                raise ValueError("the string is not closed")
            self.at += 1
            is_escape = character == "\\" and quote != GEMMA_QUOTE
            write((yield from self._escape()) if is_escape else character)

    def _escape(self) -> Reading[str]:
        """One of JSON's or Python's. Before any other text, the backslash stands for itself."""
        letter = yield from self.ahead(1)
        if letter in _ESCAPES:
            self.at += 1
            return _ESCAPES[letter]
        code = yield from self.ahead(1 + _HEX_DIGITS.get(letter, 0))
        if letter not in _HEX_DIGITS or not re.fullmatch("[0-9a-fA-F]+", code[1:]):
            return "\\"
        self.at += len(code)
        number = int(code[1:], 16)
        if 0xD800 <= number < 0xDC00:
            low = yield from self.ahead(6)
            if re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", low):
                self.at += len(low)
                return str(json.loads(f'"\\u{number:x}{low}"'))
        return chr(min(number, 0x110000))  # the last raises ValueError
