"""Guesses at a job's next tokens. A wrong guess costs time, and changes nothing."""

from collections.abc import Mapping, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from dunnock.engine.job import Job

MOST_DRAFTS = 15  # for one job in one step

_CODE_POINTS = 0x110000
_MATCH_LENGTHS = (12, 6, 4, 3, 2)  # a guess is as trusted as others from a match of its class
_FIRST_CHANCES = {12: 0.85, 6: 0.7, 4: 0.5, 3: 0.4, 2: 0.3}
_LEARNING_RATE = 0.1


class Drafter(Protocol):
    """Its jobs are decoding: they have computed every token but their last."""

    seconds: float  # that it takes to draft one more token for each job

    def chances(self, job: Job) -> list[float]:
        """For each token that it could draft, the chance that it is right if those before are."""

    def draft(self, counts: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        """At most so many tokens for each job, which `chances` has just been asked about."""


class _Text:
    """A job's tokens as a string, so that `str.rfind` does the searching."""

    def __init__(self) -> None:
        self.text = ""
        self.guess: list[int] = []  # to follow `text`
        self.classes: list[int] = []  # of each token of the guess
        self.chances = dict(_FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self.text) :]
        # Every guess is marked, drafted or not, so learning that drafts would hit costs nothing.
        for token, guessed, length in zip(new, self.guess, self.classes, strict=False):
            self.chances[length] += _LEARNING_RATE * ((token == guessed) - self.chances[length])
            if token != guessed:
                break
        self.text += "".join([chr(token % _CODE_POINTS) for token in new])
        start, length = self._match()
        source = tokens[start : start + MOST_DRAFTS] if length else []
        self.guess = (source * MOST_DRAFTS)[:MOST_DRAFTS]  # a short source is a loop
        self.classes = [_class_of(length + i) for i in range(len(self.guess))]

    def _match(self) -> tuple[int, int]:
        """Where the latest of the longest earlier copies of the text's end stops; its length."""
        text, found = self.text, (0, 0)
        end = len(text) - 1
        for length in reversed(_MATCH_LENGTHS):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length  # a longer copy ends in a shorter one, so no later than this
            found = end, length
        return found


def _class_of(length: int) -> int:
    return next(each for each in _MATCH_LENGTHS if each <= length)


class NgramDrafter:
    """Implements `Drafter`: what followed the job's last few tokens before will follow again."""

    seconds = 0.0

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Job, _Text] = WeakKeyDictionary()

    def chances(self, job: Job) -> list[float]:
        text = self._texts.get(job) or self._texts.setdefault(job, _Text())
        text.follow(job.tokens)
        return [text.chances[length] for length in text.classes]

    def draft(self, counts: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        return {job: self._texts[job].guess[:count] for job, count in counts.items()}
