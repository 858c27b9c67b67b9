"""Groups tokens into entities by their labels, as transformers' simple aggregation does."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dunnock.formats.tensor import Floats

_OUTSIDE = "O"


@dataclass(frozen=True)
class Entity:
    label: str  # without its B- or I-
    score: float  # the mean probability of its tokens' labels
    start: int  # in characters of the text that was given
    end: int
    text: str  # those characters


def group_entities(
    text: str, spans: Sequence[tuple[int, int]], probs: Floats, labels: Sequence[str]
) -> list[Entity]:
    """`spans` and `probs` have an entry for each token. An entity is a run of tokens whose
    likeliest labels are of one kind, and a B- label always begins a new one.
    """
    likeliest, scores = [labels[index] for index in probs.argmax(axis=1)], probs.max(axis=1)
    kinds = [label[2:] if label.startswith(("B-", "I-")) else label for label in likeliest]
    starts = [
        at
        for at, label in enumerate(likeliest)
        if at == 0 or label.startswith("B-") or kinds[at] != kinds[at - 1]
    ]
    entities = []
    for first, stop in pairwise([*starts, len(spans)]):
        start, end = spans[first][0], spans[stop - 1][1]
        if (label := likeliest[first].split("-", 1)[-1]) != _OUTSIDE:
            score = float(scores[first:stop].mean())
            entities.append(Entity(label, score, start, end, text[start:end]))
    return entities
