"""What llama.cpp would abort on, refused before it sees a chunk."""

from collections.abc import Sequence
from typing import NamedTuple

from dunnock.core.model import Model
from dunnock.core.sequences import Chunk, Limits
from dunnock.core.steps import check_chunks
from dunnock.errors import InvalidRequest


class _Bounds(NamedTuple):
    vocabulary: int
    head: bool | None
    token_types: int = 1
    states: tuple[()] = ()


def count_checked(chunks: Sequence[Chunk], model: Model, limits: Limits) -> int:
    """The number of tokens, once all is checked but where the chunks start and end."""
    return check_chunks(chunks, _Bounds(model.vocabulary, model.generates or None), limits)


def check_stateless(state: memoryview) -> None:
    if len(state):
        raise InvalidRequest("the dump holds keys and values, and this backend's hold only ids")
