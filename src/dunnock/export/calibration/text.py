"""The sequences of tokens that a model is calibrated on."""

import logging
from pathlib import Path

import numpy as np

from dunnock.checks import ceil_div
from dunnock.core.executor import Ints
from dunnock.errors import InvalidRequest
from dunnock.text.tokenizer.tokenizer import Tokenizer

DEFAULT_TOKENS = 8192
FEWEST_TOKENS = 64
_ADVISED_TOKENS = 4096
_SEQUENCE_TOKENS = 512
_MOST_CHARACTERS = 1 << 28
_EXCERPT_CHARACTERS = 16 * _SEQUENCE_TOKENS  # enough for a sequence in any tokenizer


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise _refusal(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _refusal(f"{path} is not UTF-8 text; llama-imatrix's files go to --imatrix") from None
    if len(text) > _MOST_CHARACTERS:
        raise _refusal(f"{path} has more than {_MOST_CHARACTERS} characters: use a part of it")
    if not text.strip():
        raise _refusal(f"{path} is empty: give some pages of text like the model's inputs")
    return text


def sample(text: str, tokenizer: Tokenizer, most: int, max_length: int) -> Ints:
    """[sequences, length]: up to `most` tokens, from evenly spaced places in the text."""
    before, after = _frame(tokenizer)
    length = min(_SEQUENCE_TOKENS, max_length, most)
    count, room = most // length, max(length - len(before) - len(after), 1)
    stride = max(len(text) // count, _EXCERPT_CHARACTERS)
    excerpts = (text[at : at + _EXCERPT_CHARACTERS] for at in range(0, len(text), stride))
    tokens = tokenizer.encode("".join(excerpts), add_special=False)
    if len(tokens) < FEWEST_TOKENS:
        raise _refusal(
            f"the calibration text has {len(tokens)} tokens, and at least {FEWEST_TOKENS} are "
            f"needed; {DEFAULT_TOKENS} are better"
        )
    if len(tokens) < min(_ADVISED_TOKENS, most):
        logging.getLogger(__name__).warning(
            "The calibration text has only %d tokens; more give a better model", len(tokens)
        )
    count = min(count, ceil_div(len(tokens), room))
    room = min(room, len(tokens) // count)
    starts = np.arange(count) * len(tokens) // count
    return np.array([before + tokens[at : at + room] + after for at in starts], np.int32)


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the model expects before and after a text."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special=False)
    start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="calibration")
