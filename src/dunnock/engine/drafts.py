"""Guesses at a job's next tokens. A wrong guess costs time, and changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from dunnock.core.sequences import MOST_DRAFTS
from dunnock.engine.job import Job

_CODE_POINTS = 0x110000
# The first estimate that a guess is right, by the length of its match. Each job then learns its
# own. Short matches start too low to be drafted, so a text in which they miss loses no time.
_FIRST_CHANCES = {2: 0.1, 3: 0.15, 4: 0.3, 6: 0.6, 12: 0.85}
_LEARNING_RATE = 0.1
# By a match's length, which estimate serves each token of its guess. A right token lengthens it.
_CLASSES: dict[int, list[int]] = {0: []} | {
    length: [max(each for each in _FIRST_CHANCES if each <= length + i) for i in range(MOST_DRAFTS)]
    for length in _FIRST_CHANCES
}


class Drafter(Protocol):
    """Its jobs are decoding: they have computed every token but their last."""

    seconds: float  # that it takes to draft one more token for each job

    def chances(self, job: Job) -> Iterable[float]:
        """For each token that it could draft, the chance that it is right if those before are."""

    def draft(self, counts: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        """At most so many tokens for each job, which `chances` has just been asked about."""


class _Text:
    """A job's tokens as a string, so that `str.rfind` does the searching."""

    def __init__(self) -> None:
        self.text = ""
        self.source = self.length = 0  # where the match ends and the guess starts; its length
        self.chances = dict(_FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self.text) :]
        # Every guess is scored, drafted or not, so the chances are learned at no cost.
        for index, length in enumerate(_CLASSES[self.length][: len(new)]):
            is_right = new[index] == tokens[self.source + index]
            self.chances[length] += _LEARNING_RATE * (is_right - self.chances[length])
            if not is_right:
                break
        self.text += "".join([chr(token % _CODE_POINTS) for token in new])
        self.source, self.length = self._match()

    def _match(self) -> tuple[int, int]:
        """Where the latest of the longest earlier copies of the text's end stops; its length."""
        text, found = self.text, (0, 0)
        end = len(text) - 1
        for length in _FIRST_CHANCES:
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length  # a longer copy ends in a shorter one, so no later than this
            found = end, length
        return found


class NgramDrafter:
    """Implements `Drafter`: what followed the job's last few tokens before will follow again."""

    seconds = 0.0

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Job, _Text] = WeakKeyDictionary()

    def chances(self, job: Job) -> Iterable[float]:
        text = self._texts.get(job) or self._texts.setdefault(job, _Text())
        text.follow(job.tokens)
        return map(text.chances.__getitem__, _CLASSES[text.length])

    def draft(self, counts: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        return {job: self._guess(job, count) for job, count in counts.items()}

    def _guess(self, job: Job, count: int) -> list[int]:
        source = self._texts[job].source
        return (job.tokens[source : source + count] * count)[:count]  # a short source is a loop
