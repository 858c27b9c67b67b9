"""From a text or a pair to the sequences that the model reads."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from dunnock.checks import shown, token_ids
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.pooling.recipe import Recipe
from dunnock.text.chat.template import ChatTemplate
from dunnock.text.tokenizer.framing import Frame, read_frame
from dunnock.text.tokenizer.offsets import token_spans
from dunnock.text.tokenizer.tokenizer import Tokenizer, network_tokens

T = TypeVar("T")

MAX_CHARACTERS = 1 << 22  # in one text: tokenizing takes many times its size in memory


class Pair(NamedTuple):
    query: object
    document: object


class Piece(NamedTuple):
    """One sequence for the model: a whole input, or a chunk of an over-long one."""

    tokens: list[int]
    types: list[int] | None = None  # None is all zeros
    start: int = 0  # pooling begins here


class Lengths(NamedTuple):
    """Limits on an input's tokens, special ones included."""

    piece: int  # the most in one sequence
    accepted: int  # the most in one input; if that is more, it is split
    kept: int | None  # longer inputs are cut to this


class InputEncoder:
    """Tokenizes, truncates and splits the texts of one call. A text is a string or token ids."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Tokenizer,
        chat: ChatTemplate,
        lengths: Lengths,
        prompt: str | None,
    ) -> None:
        """`prompt` is the caller's own choice, if any."""
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._chat = chat
        self._lengths = lengths
        self._is_prompted = bool(prompt)
        self._prompt = (recipe.default_prompt if prompt is None else prompt) or ""
        self._query: tuple[object, list[int]] = (object(), [])  # the last one, with its tokens

    def pieces(self, item: object) -> list[Piece]:
        pieces, known = self._pieces(item), network_tokens(self._tokenizer)
        if known < len(self._tokenizer):  # the text may spell a token that the network lacks
            for piece in pieces:
                token_ids(piece.tokens, known, InvalidRequest)
        return pieces

    def spans(self, text: str) -> tuple[int, list[tuple[int, int]]]:
        """For a text with no prompt: the place of its first token in its one piece, and where in
        the text each of the piece's own tokens starts and ends.
        """
        (before, after), body = self._frame.parts, self._encode(text)
        spans = token_spans(self._tokenizer, text, body)
        if self._recipe.causal and body[: len(before)] == before:
            spans = spans[len(before) :]
        fixed = len(before) + len(after)
        return len(before), self._cut(spans, self._room(fixed + len(spans), fixed, least=1))

    def _pieces(self, item: object) -> list[Piece]:
        if isinstance(item, Pair):
            if self._recipe.pair_template is None:
                return [self._pair(item)]
            turns = {"query": _string(item.query), "document": _string(item.document)}
            return self._templated(self._recipe.pair_template, turns)
        if not isinstance(item, str):
            return self._given(self._ids(item, self._is_prompted))
        if self._recipe.text_template is not None:
            return self._templated(self._recipe.text_template, {"user": _string(item)})
        before, after = self._frame.parts
        body = self._encode(self._prompt + item)
        if self._recipe.causal and body[: len(before)] == before:
            body = body[len(before) :]  # a rendered conversation spells out its own BOS
        if not self._prompt:
            return self._fit(before, body, after)
        lead = _shared_length(body, self._prompt_ids)
        # sentence-transformers counts the prompt's tokens alone, whatever they merge with.
        start = 0 if self._recipe.include_prompt else len(before) + len(self._prompt_ids)
        return self._fit(before + body[:lead], body[lead:], after, start)

    @cached_property
    def _frame(self) -> Frame:
        return read_frame(self._tokenizer, 1)

    @cached_property
    def _pair_frame(self) -> Frame:
        return read_frame(self._tokenizer, 2)

    @cached_property
    def _prompt_ids(self) -> list[int]:
        return self._encode(self._prompt)

    def _encode(self, text: str) -> list[int]:
        # One text at a time, since the library would spread a batch over the kernels' cores.
        return self._tokenizer.encode(_string(text), add_special=False)

    def _ids(self, item: object, is_prompted: bool) -> list[int]:
        if not isinstance(item, Sequence) and not hasattr(item, "tolist"):
            raise InvalidRequest(f"a text is a string or a list of token ids, not {shown(item)}")
        if is_prompted:
            raise InvalidRequest("a prompt cannot be added to token ids", param="prompt_name")
        return token_ids(item, len(self._tokenizer), InvalidRequest)

    def _given(self, tokens: list[int]) -> list[Piece]:
        """Ids are used as given, and truncation keeps the special tokens around them."""
        before, after = self._frame.parts
        start = _shared_length(tokens, before)
        stop = len(tokens) - _shared_length(tokens[start:][::-1], after[::-1])
        return self._fit(tokens[:start], tokens[start:stop], tokens[stop:])

    def _templated(self, template: str, turns: dict[str, str]) -> list[Piece]:
        options = self._recipe.template_options
        encode = partial(self._chat.encode_turns, template, options=options)
        turns = {"system": self._prompt, **turns} if self._prompt else turns
        tokens = encode(turns)
        if len(tokens) <= min(self._lengths.piece, self._lengths.kept or len(tokens)):
            return [Piece(tokens)]
        # Only the last text is truncated. Replacing it shows which tokens are the template's.
        blanks = [encode(turns | {next(reversed(turns)): blank}) for blank in ("a", "0")]
        start = min(_shared_length(tokens, blank) for blank in blanks)
        stop = len(tokens) - min(
            _shared_length(tokens[start:][::-1], blank[::-1]) for blank in blanks
        )
        return self._fit(tokens[:start], tokens[start:stop], tokens[stop:])

    def _pair(self, pair: Pair) -> Piece:
        frame = self._pair_frame
        if self._query[0] is not pair.query:
            self._query = pair.query, self._side(pair.query, self._prompt, self._is_prompted)
        texts = [self._query[1], self._side(pair.document, "", False)]
        room = self._room(len(frame) + len(texts[0]) + len(texts[1]), len(frame), least=2)
        # As transformers' `longest_first`: the shorter text keeps up to half.
        short = int(len(texts[0]) > len(texts[1]))
        texts[short] = self._cut(texts[short], room // 2)
        texts[1 - short] = self._cut(texts[1 - short], room - len(texts[short]))
        types = frame.types(texts) if self._recipe.token_types > 1 else None
        return Piece(frame.tokens(texts), types)

    def _side(self, text: object, prompt: str, is_prompted: bool) -> list[int]:
        return (
            self._encode(prompt + text) if isinstance(text, str) else self._ids(text, is_prompted)
        )

    def _fit(
        self, before: list[int], body: list[int], after: list[int], start: int = 0
    ) -> list[Piece]:
        fixed = len(before) + len(after)
        body = self._cut(body, self._room(fixed + len(body), fixed, least=1))
        size = self._lengths.piece - fixed
        if len(body) <= size:
            return [Piece(before + body + after, None, start)]
        _check_room(self._lengths.piece, fixed, least=1)
        return [
            Piece(before + body[first : first + size] + after, None, start)
            for first in range(0, len(body), size)
        ]

    def _room(self, length: int, fixed: int, least: int) -> int:
        """How many tokens of text an input of `length` keeps, beside `fixed` others."""
        _, accepted, kept = self._lengths
        if kept is not None and length > kept:
            _check_room(kept, fixed, least)
            return kept - fixed
        if length > accepted:
            raise ContextLengthExceeded(
                f"the input has {length} tokens, but the limit is {accepted}; "
                "shorten it, or set truncate_prompt_tokens to -1"
            )
        return length - fixed

    def _cut(self, tokens: list[T], most: int) -> list[T]:
        if len(tokens) <= most:
            return tokens
        return tokens[len(tokens) - most :] if self._recipe.cuts_start else tokens[:most]


def _check_room(limit: int, fixed: int, least: int) -> None:
    if limit - fixed < least:
        raise ContextLengthExceeded(
            f"a limit of {limit} tokens leaves no room for text, "
            f"beside the {fixed} tokens that must surround it"
        )


def _string(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"this model's prompt takes strings, not {shown(text)}")
    if len(text) > MAX_CHARACTERS:
        why = f"the text has {len(text)} characters, but the limit is {MAX_CHARACTERS}"
        raise ContextLengthExceeded(why)
    return text


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
