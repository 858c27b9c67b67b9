"""Where each token lies in its text.

From version 1.0 on, the `tokenizers` library no longer says. Then what the tokens spell is matched
against the text. A normalizer may have changed case, accents, spaces and compatibility forms, so
the two are matched by their *letters*: what is left of their characters without all of that.
"""

import codecs
import re
import string
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from dunnock.text.tokenizer.tokenizer import Tokenizer

Span = tuple[int, int]

_LOOKAHEAD = 8  # letters, which tell where the text and the tokens agree again
_SPACE_DROPPERS = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
_NOT_LETTERS = ("Mn", "Cc", "Cf", "Co", "Zs", "Zl", "Zp")
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


def token_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[Span]:
    """The characters of `text` that each of its `ids` stands for, as transformers gives them."""
    spans = tokenizer._encoder.offsets(text)
    return matched_spans(tokenizer, text, ids) if spans is None else spans


def matched_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[Span]:
    """The same, without the library's help."""
    spelled = list(_spelled(tokenizer, ids))
    characters = [character for character, _ in spelled]
    kinds = tokenizer._splitters
    cursor, drops_spaces = _Cursor(text), not kinds.isdisjoint(_SPACE_DROPPERS)
    unknown = tokenizer._unknown is not None and tokenizer._pieces[tokenizer._unknown]
    spans: list[Span] = []
    for index, (character, tokens) in enumerate(spelled):
        following = characters[index + 1 : index + 1 + _LOOKAHEAD]
        if character is None and unknown and cursor.is_before(unknown):
            span = cursor.take(_letters(unknown))
        elif character is None and "BertPreTokenizer" in kinds:
            span = cursor.take_word()
        elif character is None:
            span = cursor.take_until("".join(filter(None, takewhile(bool, following))))
        elif letters := _letters(character):
            span = cursor.take(letters)
        elif not character.isspace():
            span = cursor.take_mark(character)
        elif drops_spaces:
            span = cursor.next_letter()
        else:
            span = cursor.take_space(is_last=not "".join(filter(None, following[:1])).isspace())
        for token in tokens:
            if token < len(spans):
                spans[token] = spans[token][0], max(spans[token][1], span[1])
            else:
                spans += [span] * (token + 1 - len(spans))
    spans += [(cursor.at, cursor.at)] * (len(ids) - len(spans))
    return _trimmed(tokenizer, ids, spans)


def _spelled(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[tuple[str | None, range]]:
    """Each character, with the tokens that hold its bytes. The unknown token gives None."""
    decoder, first = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for index, token in enumerate(ids):
        if token == tokenizer._unknown:
            yield None, range(index, index + 1)
            continue
        for byte in tokenizer.token_to_bytes(token, special=True):
            first = first if decoder.getstate()[0] else index
            for character in decoder.decode(bytes([byte])):
                yield character, range(first, index + 1)


def _trimmed(tokenizer: Tokenizer, ids: Sequence[int], spans: list[Span]) -> list[Span]:
    """RoBERTa's post-processor and its kin leave a token's spaces out of its span."""
    if (trimmer := tokenizer._trimmer) is None:
        return spans
    trimmed = []
    for token, (start, end) in zip(ids, spans, strict=True):
        data = tokenizer.token_to_bytes(token, special=True)
        leading, trailing = len(data) - len(data.lstrip(b" ")), len(data) - len(data.rstrip(b" "))
        if not (start == 0 and leading == 1 and trimmer.get("add_prefix_space", True)):
            start = min(start + leading, end)
        trimmed.append((start, max(end - trailing, start)))
    return trimmed


@lru_cache(maxsize=4096)
def _letters(characters: str) -> str:
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", characters).casefold())
    kept = (each for each in folded if unicodedata.category(each) not in _NOT_LETTERS)
    return "".join(kept).replace("\ufffd", "")


class _Cursor:
    """Moves through a text. Each `take` gives the span of what it has passed."""

    def __init__(self, text: str) -> None:
        self.at = 0  # in characters
        self._text, self._letters = text, "".join(map(_letters, text))
        self._places = [at for at, each in enumerate(text) for _ in _letters(each)] + [len(text)]
        self._letter = 0

    def is_before(self, text: str) -> bool:
        return self._text.startswith(text, self._places[self._letter])

    def next_letter(self) -> Span:
        """A space that the tokenizer added counts as part of the letter after it."""
        start = self._places[self._letter]
        return start, min(start + 1, len(self._text))

    def take(self, letters: str) -> Span:
        found = self._letters.find(letters, self._letter, self._letter + len(letters) + 2)
        if found < 0:  # the normalizer wrote it in place of something else
            return self.next_letter()
        self._letter = found + len(letters)
        self.at = self._places[self._letter - 1] + 1
        return self._places[found], self.at

    def take_mark(self, mark: str) -> Span:
        found = self._text.find(mark, self.at, self._places[self._letter])
        if found < 0:  # it was split from the character before it
            return max(self.at - 1, 0), self.at
        return self._pass(found, found + 1)

    def take_space(self, is_last: bool) -> Span:
        """Where a normalizer has merged spaces, the last of them stands for all."""
        gap = range(self.at, self._places[self._letter])
        for at in reversed(gap) if is_last and self._is_blank(gap) else gap:
            if self._text[at].isspace():
                return self._pass(at, at + 1)
        return self.next_letter()

    def take_word(self) -> Span:
        """A word as BERT splits them, since WordPiece gives up on a whole word at a time."""
        text, start = self._text, self._places[self._letter]
        end = min(start + 1, len(text))
        if start < len(text) and not _stands_alone(text[start]):
            while end < len(text) and not (text[end].isspace() or _stands_alone(text[end])):
                end += 1
        while end > start + 1 and _is_dropped(text[end - 1]):
            end -= 1
        return self._pass(start, end)

    def take_until(self, following: str) -> Span:
        """Characters that the vocabulary lacks, up to a space or to what the next tokens spell."""
        text, letters, start = self._text, _letters(following), self.at
        while start < len(text) and text[start].isspace():
            start += 1
        end = min(start + 1, len(text))
        while end < len(text) and not text[end].isspace():
            agrees = self._letters.startswith(letters, bisect_left(self._places, end))
            if text[end] == following[:1] or (agrees and letters and _letters(text[end])):
                break
            end += 1
        return self._pass(start, end)

    def _is_blank(self, gap: range) -> bool:
        return self._text[gap.start : gap.stop].isspace()

    def _pass(self, start: int, end: int) -> Span:
        self.at, self._letter = end, max(self._letter, bisect_left(self._places, end))
        return start, end


def _is_dropped(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co")


def _stands_alone(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return is_punctuation or bool(_IDEOGRAPH.match(character))
