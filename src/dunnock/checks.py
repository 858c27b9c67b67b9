"""Checks on values that come from a caller."""

import reprlib
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from dunnock.errors import InvalidRequest

Refusal = Callable[[str], Exception]


def bad_param(name: str) -> Refusal:
    """Makes the errors that blame the request's parameter `name`."""
    return partial(InvalidRequest, param=name)


def must_be(name: str, wanted: str, value: object) -> InvalidRequest:
    return InvalidRequest(f"{name} must be {wanted}, not {shown(value)}", param=name)


def whole(name: str, value: object, low: int, high: int | None, refusal: Refusal) -> int:
    """`value` as a plain int from `low` to `high`. Floats and booleans do not count."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise refusal(f"{name} must be a whole number {bounds}, not {shown(value)}")


def gigabytes(name: str, value: object) -> int:
    """A size that was given in units of 10⁹ bytes, in bytes."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1e9:
        return round(value * 1e9)
    raise must_be(name, "a number of gigabytes above 0", value)


def one_of(name: str, value: object, choices: Collection[str], refusal: Refusal) -> None:
    if not isinstance(value, str) or value not in choices:
        raise refusal(f"{name} must be one of {', '.join(choices)}, not {shown(value)}")


def valid_unicode(name: str, text: str, refusal: Refusal) -> str:
    """`text` as a plain str. Python's strings can hold half of a surrogate pair; UTF-8 cannot."""
    if type(text) is str and text.isascii():
        return text
    try:
        return text.encode().decode()
    except UnicodeEncodeError as error:
        raise refusal(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None


def token_ids(tokens: object, vocabulary: int, refusal: Refusal) -> list[int]:
    """A new list of plain ints, each of them in the vocabulary."""
    if isinstance(tokens, np.ndarray):
        tokens = tokens.tolist()
    if not isinstance(tokens, list | tuple | range):
        raise refusal(f"expected a list of token ids, not {shown(tokens)}")
    return [
        token
        if type(token) is int and 0 <= token < vocabulary
        else whole("a token id", token, 0, vocabulary - 1, refusal)
        for token in tokens
    ]


def shown(value: object) -> str:
    """`value` for a message, however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:  # repr() raises on the largest
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
