"""Holding an answer to a grammar, with llguidance."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from dunnock.errors import SamplingError, StringToTokenError
from dunnock.sampling.filters import Mask
from dunnock.sampling.grammars import Grammar, refusal
from dunnock.text.tokenizer.tokenizer import (
    Tokenizer,
    encode_within,
    network_tokens,
    special_tokens,
)

_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)

_compilers: WeakKeyDictionary[Tokenizer, Callable[[Grammar], "GrammarMatcher"]] = (
    WeakKeyDictionary()
)
_compilers_lock = threading.Lock()
_stack_size_lock = threading.Lock()


class GrammarMatcher:
    """One answer's place in its grammar. One thread at a time may use it."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._copying = threading.Lock()

    def copy(self) -> "GrammarMatcher":
        with self._copying:
            return GrammarMatcher(self._matcher.deep_copy(), self._vocabulary)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is satisfied and allows nothing more."""
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        """[vocabulary]: the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def accept(self, token: int) -> list[int]:
        """Move past `token`, and past the tokens that must follow it, which are returned."""
        self._matcher.consume_token(token)
        forced = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        if forced:
            self._matcher.consume_tokens(forced)
        self._check()
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise SamplingError(f"the answer cannot go on under its constraint: {cause}")


def compile_grammar(grammar: Grammar, tokenizer: Tokenizer) -> GrammarMatcher:
    """A shared guide at the start of `grammar`, for answers to copy. Compiling frees the GIL."""
    with _compilers_lock:
        if tokenizer not in _compilers:
            _compilers[tokenizer] = _compiler(proxy(tokenizer), network_tokens(tokenizer))
        compiler = _compilers[tokenizer]
    return compiler(grammar)


def _compiler(tokenizer: Tokenizer, size: int) -> Callable[[Grammar], GrammarMatcher]:
    vocabulary = _vocabulary(tokenizer, size)

    @lru_cache(_CACHED_GRAMMARS)
    def compiled(grammar: Grammar) -> GrammarMatcher:
        # llguidance follows references by recursion, so a long chain of them would overflow an
        # ordinary stack and kill the process. Windows gives a thread less than 256 MiB.
        mebibytes = min(8 + len(grammar.text) // 512, 255)
        with ThreadPoolExecutor(1, "dunnock-grammar") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(mebibytes << 20)
                try:
                    matcher = thread.submit(_matcher, grammar, vocabulary)
                finally:
                    threading.stack_size(usual)
            return GrammarMatcher(matcher.result(), size)

    return compiled


def _matcher(grammar: Grammar, vocabulary: LLTokenizer) -> LLMatcher:
    try:
        matcher = LLMatcher(vocabulary, grammar.text, log_level=0, limits=_LIMITS)
    except ValueError as error:
        raise refusal(grammar.param, str(error)) from None
    warnings = matcher.get_grammar_warnings()
    # A grammar that is too complex or matches nothing fails here, and not in the engine.
    matcher.compute_bitmask()
    trial = matcher.deep_copy()
    trial.consume_tokens(trial.compute_ff_tokens())
    if trial.is_error() or warnings:
        raise refusal(grammar.param, trial.get_error() or warnings[0])
    return matcher


def _vocabulary(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    ends = sorted(token for token in tokenizer.end_tokens if token < size)
    special = {token for token in special_tokens(tokenizer) if token < size}
    spellings = [tokenizer.token_to_bytes(token, special=True) for token in range(size)]
    table = {data: token for token, data in enumerate(spellings) if token not in special}
    longest = max(map(len, table), default=0)

    @lru_cache(4096)
    def encode(text: str) -> list[int]:
        """Tokens that spell exactly `text`: the tokenizer's own, unless it changes the text."""
        data = text.encode()
        try:
            ids = encode_within(tokenizer, text)
        except StringToTokenError:
            ids = []
        is_plain = special.isdisjoint(ids) and max(ids, default=0) < size
        if is_plain and b"".join(spellings[token] for token in ids) == data:
            return ids
        ids, start = [], 0
        while start < len(data):
            pieces = (data[start : start + length] for length in range(longest, 0, -1))
            if (piece := next((each for each in pieces if each in table), None)) is None:
                break
            ids.append(table[piece])
            start += len(piece)
        return ids

    wrapper: Any = _Wrapper(
        is_tokenizer_wrapper=True,
        tokens=spellings,
        special_token_ids=sorted(special),
        eos_token_id=ends[0] if ends else None,
        bos_token_id=None,
        encode=encode,
    )
    return LLTokenizer(wrapper, eos_token=ends or None)


class _Wrapper(SimpleNamespace):
    """What llguidance asks of a tokenizer."""

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self.encode(text)
        return ids
