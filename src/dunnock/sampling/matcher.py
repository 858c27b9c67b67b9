"""Holding an answer to a grammar, with llguidance.

Where a grammar allows only one continuation, that text is *forced* and needs no sampling.
llguidance follows it to its end, however far that is. So a grammar in which it may be very long is
*scouted*: llguidance forces nothing by itself, and we look ahead before we ask it to.
"""

import json
import math
import re
import threading
import time
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, proxy, ref

import numpy as np
from llguidance import LLMatcher

from dunnock.errors import QueueFull, SamplingError
from dunnock.sampling import trial
from dunnock.sampling.complexity import MAX_FORCED_BYTES, Complexity
from dunnock.sampling.filters import Mask
from dunnock.sampling.grammar_cache import GrammarCache
from dunnock.sampling.grammars import Grammar, in_plain_words, refusal
from dunnock.sampling.token_index import TokenIndex
from dunnock.stopping import heed_stop
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.warning import warn

# Both are over five times what ordinary grammars take, so that a slow machine accepts those too.
TOKEN_SECONDS = 0.125  # the CPU time that matching may take for each token
_GRACE_SECONDS = 0.375  # by how much it may fall behind that pace
# llguidance does not tell how much memory it holds. These are the highest rates that were measured.
_BYTES_PER_SECOND = 350e6  # of compiling
_BYTES_PER_FUEL = 200  # its measure of the lexer's work
_BASE_BYTES = 1 << 20
_MAX_GROWTH = 100 << 20  # after this much, start afresh, well before the lexer runs out of states
_MEASURE_SECONDS = 0.01  # of matching, between two measurements
_MAX_SCOUTED_TOKENS = 512
_MAX_PREFIXES = 256  # tokens that can all be prefixes of one text
_TOO_MUCH_FORCED = f"it forces over {MAX_FORCED_BYTES} bytes of text in a row"
_TOO_SLOW = f"it takes over {TOKEN_SECONDS} s a token; make it less ambiguous"
_TOO_COSTLY = (
    f"it is too complex: compiling it takes over {trial.MAX_SECONDS} s or {trial.MAX_MEBIBYTES} MiB"
)
_NO_FORCING = {"name": "-", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}

_compilers: WeakKeyDictionary[Tokenizer, "_Compiler"] = WeakKeyDictionary()
_compilers_lock = threading.Lock()


@dataclass
class _Compiled:
    """What all matchers of one grammar share. Its lexer gains states as any of them is used."""

    vocabulary: TokenIndex
    spellings: list[bytes] | None  # of the tokens, if the grammar is scouted
    compiled_bytes: float
    compiled_fuel: float
    compiler: "ref[_Compiler]"
    source: str = ""  # the grammar, if compiling it again is quick enough to do in mid-answer
    has_failed: bool = False  # a lexer that has failed fails every answer that goes on using it
    growth: float = 0  # in bytes; infinite once it is not to be used again
    unmeasured_seconds: float = 0

    def measure(self, matcher: LLMatcher) -> None:
        self.unmeasured_seconds = 0
        growth = (_lexer_fuel(matcher) - self.compiled_fuel) * _BYTES_PER_FUEL
        self.growth = max(self.growth, growth if growth < _MAX_GROWTH else math.inf)
        if compiler := self.compiler():
            compiler.cache.trim()


class GrammarMatcher:
    """One answer's place in its grammar. Any thread may copy it, but only one may advance it."""

    def __init__(self, matcher: LLMatcher, compiled: _Compiled, forces: bool) -> None:
        self._matcher = matcher
        self._compiled = compiled
        self._forces = forces  # if not, even forced text is masked token by token
        self._overdue = 0.0  # CPU seconds, beyond those that its tokens have earned
        self._tokens: list[int] = []  # all that it has moved past

    def copy(self) -> "GrammarMatcher":
        """A matcher for one answer. This one must be at the start of its grammar."""
        return GrammarMatcher(self._matcher.deep_copy(), self._compiled, self._forces)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is satisfied and allows nothing more."""
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        """[vocabulary]: the tokens that may come next. Computing it releases the GIL."""
        self._leave_failed_lexer()
        start = time.thread_time()
        mask = self._compiled.vocabulary.mask(self._matcher.compute_bitmask())
        is_scouted = self._forces and self._compiled.spellings is not None
        if is_scouted and (forced := self._matcher.compute_ff_tokens()):
            mask[:] = 0  # as llguidance does when it forces text itself
            mask[forced[0]] = 1
        elif self._forces:
            self._drop_dead_ends(mask)
        self._check(start)
        return mask

    def allows(self, token: int) -> bool:
        self._leave_failed_lexer()
        return self._matcher.validate_tokens([token]) == 1

    def accept(self, token: int) -> list[int]:
        """Move past `token`, and past the tokens that must follow it, which are returned."""
        self._leave_failed_lexer()
        start, matcher, forced = time.thread_time(), self._matcher, []
        matcher.consume_token(token)
        self._forces = self._forces and _forced_text_ends(matcher, self._compiled.spellings)
        if self._forces and not matcher.is_stopped():
            self._check(start, _TOO_MUCH_FORCED if _forces_too_much(matcher) else "")
            start = time.thread_time()
            if forced := matcher.compute_ff_tokens():
                matcher.consume_tokens(forced)
        self._check(start)
        self._overdue = max(self._overdue - TOKEN_SECONDS, 0)
        self._tokens += [token, *forced]
        return forced

    def _drop_dead_ends(self, mask: Mask) -> None:
        """Where forced text ends, bar the tokens that would split it as the tokenizer never does.

        A model that wants ` 31` where ` "` is forced would take a bare space. It has never seen a
        quote after that, so it would go on with junk.
        """
        vocabulary = self._compiled.vocabulary
        if not (forced := self._matcher.compute_ff_bytes()):
            return
        first = next(iter(vocabulary.indexed.tokenize_bytes(forced)), None)
        if first is None or not mask[first]:
            return
        spelling = vocabulary.spellings[first]
        shorter = (vocabulary.tokens.get(spelling[:length]) for length in range(1, len(spelling)))
        mask[[token for token in shorter if token is not None]] = 0
        if spelling != forced or np.count_nonzero(mask) == 1:
            return
        ahead = self._matcher.deep_copy()
        ahead.consume_token(first)
        if not (ahead.is_accepting() or ahead.is_error()):
            following = vocabulary.first_bytes(ahead.compute_bitmask())
            longer = (vocabulary.tokens.get(forced + bytes([byte])) for byte in following)
            mask[first] = not following or not all(t is not None and mask[t] for t in longer)

    def _leave_failed_lexer(self) -> None:
        """If another answer has broken the shared lexer, return to this place with a new one."""
        source, compiler = self._compiled.source, self._compiled.compiler()
        if not (self._compiled.has_failed and source and compiler):
            return
        # On another thread, since compiling heeds Ctrl-C and the engine's step must not.
        with trial.in_background(partial(compiler.get, source)) as compiling:
            fresh = compiling.result()
        if isinstance(fresh, GrammarMatcher):
            self._matcher, self._compiled = fresh._matcher.deep_copy(), fresh._compiled
            for token in self._tokens:
                start = time.thread_time()
                self._matcher.consume_token(token)
                self._check(start)
            if self._forces:
                self._matcher.compute_ff_bytes()  # as `accept` left it

    def _check(self, start: float, cause: str = "") -> None:
        """Account for the CPU time since `start`, and raise if the answer cannot go on."""
        seconds, compiled = time.thread_time() - start, self._compiled
        self._overdue += seconds
        compiled.unmeasured_seconds += seconds
        if self._matcher.is_error():
            compiled.has_failed |= self._matcher.get_error().startswith("lexer")
            cause = in_plain_words(self._matcher.get_error()).partition("\n")[0]
        elif self._overdue > TOKEN_SECONDS + _GRACE_SECONDS:
            cause = cause or _TOO_SLOW
        if cause:
            compiled.growth = math.inf
        if cause or compiled.unmeasured_seconds > _MEASURE_SECONDS:
            compiled.measure(self._matcher)
        if cause:
            raise SamplingError(f"the answer cannot go on under its constraint: {cause}")


def compile_grammar(grammar: Grammar, tokenizer: Tokenizer) -> GrammarMatcher:
    """A shared matcher at the start of `grammar`, for answers to copy. Compiling frees the GIL."""
    with _compilers_lock:
        if tokenizer not in _compilers:
            _compilers[tokenizer] = _Compiler(proxy(tokenizer))
        compiler = _compilers[tokenizer]
    entry = compiler.get(grammar.text)
    if isinstance(entry, _Refused):
        if grammar.simpler is None or entry.cause == _TOO_COSTLY:
            raise refusal(grammar.param, entry.cause)
        return compile_grammar(grammar.simpler(), tokenizer)
    if grammar.loss:
        warn(grammar.loss, grammar.param)
    return entry


@dataclass
class _Refused:
    cause: str
    length: int  # of the grammar, which the cache holds as its key


class _Compiler:
    """Compiles and caches the grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = TokenIndex(tokenizer)
        self.cache: GrammarCache[GrammarMatcher | _Refused] = GrammarCache(_size_of)

    def get(self, source: str) -> GrammarMatcher | _Refused:
        return self.cache.get(source, partial(self._compile, source))

    def _compile(self, source: str) -> GrammarMatcher | _Refused:
        text = source
        try:
            complexity = Complexity(text)
            is_scouted = not complexity.bounds_forced_text
            if is_scouted:
                text = json.dumps({"grammars": [*json.loads(text)["grammars"], _NO_FORCING]})
            if complexity.needs_trial and not trial.survives_trial(text, heed_stop):
                raise ValueError(_TOO_COSTLY)
            heed_stop()
            with trial.in_background(partial(self._start, text, is_scouted), text) as compiling:
                matcher = compiling.result()
            matcher._compiled.source = "" if complexity.needs_trial else source
            return matcher
        except (ValueError, RecursionError) as error:
            return _Refused(in_plain_words(str(error)), len(text))
        except OSError as error:
            raise QueueFull(f"the constraint cannot be compiled now ({error}); try again") from None

    def _start(self, text: str, is_scouted: bool) -> GrammarMatcher:
        start = time.thread_time()
        matcher = LLMatcher(self._vocabulary.indexed, text, log_level=0)
        warnings = matcher.get_grammar_warnings()
        # A grammar that is too complex or matches nothing fails here, and not in the engine.
        matcher.compute_bitmask()
        spellings = self._vocabulary.spellings if is_scouted else None
        scouted_at = time.thread_time()
        forces = _forced_text_ends(matcher, spellings)
        if time.thread_time() - scouted_at > TOKEN_SECONDS + _GRACE_SECONDS:
            raise ValueError(_TOO_SLOW)  # or the clock would decide which text is forced
        if forces and _forces_too_much(matcher):
            raise ValueError(_TOO_MUCH_FORCED)
        ahead = matcher.deep_copy()
        ahead.consume_tokens(ahead.compute_ff_tokens())
        if ahead.is_error() or warnings:
            raise ValueError(ahead.get_error() or warnings[0])
        size = _BASE_BYTES + (time.thread_time() - start) * _BYTES_PER_SECOND
        ahead.compute_bitmask()  # this brings its count of fuel up to date
        compiled = _Compiled(self._vocabulary, spellings, size, _lexer_fuel(ahead), ref(self))
        return GrammarMatcher(matcher, compiled, forces)


def _size_of(entry: GrammarMatcher | _Refused) -> float:
    if isinstance(entry, _Refused):
        return _BASE_BYTES + entry.length
    return entry._compiled.compiled_bytes + entry._compiled.growth


def _forced_text_ends(matcher: LLMatcher, spellings: list[bytes] | None) -> bool:
    """Whether forced text ends soon. A scouted grammar's is followed on a copy, token by token."""
    if spellings is None:
        return True
    scout, deadline = matcher, time.thread_time() + TOKEN_SECONDS + _GRACE_SECONDS
    for _ in range(_MAX_SCOUTED_TOKENS):
        if scout.is_stopped() or scout.is_accepting():
            return not scout.is_error()
        words = np.frombuffer(scout.compute_bitmask(), np.uint32)
        used = (words != 0).nonzero()[0][: _MAX_PREFIXES + 1]
        bits = np.unpackbits(words[used].view(np.uint8), bitorder="little").nonzero()[0]
        if not 0 < len(bits) <= _MAX_PREFIXES:
            return not scout.is_error()
        # Within forced text, every allowed token is a prefix of the longest one.
        tokens = used[bits // 32] * 32 + bits % 32
        allowed = {spellings[token]: token for token in tokens.tolist()}
        longest = max(allowed, key=len)
        if not all(map(longest.startswith, allowed)):
            return True
        scout = matcher.deep_copy() if scout is matcher else scout
        scout.consume_token(allowed[longest])
        if time.thread_time() > deadline:  # the answer is about to fail as too slow
            break
    return False


def _forces_too_much(matcher: LLMatcher) -> bool:
    """This call is also the one that makes llguidance force text in a scouted grammar."""
    return len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES


def _lexer_fuel(matcher: LLMatcher) -> float:
    """The work that the shared lexer had done by the last mask. Only an error's text tells it."""
    failed = matcher.deep_copy()
    failed.consume_tokens([2**32 - 1])
    found = re.search(r'\n  "lexer_cost": (\d+)', failed.get_error())
    return int(found[1]) if found else math.inf
