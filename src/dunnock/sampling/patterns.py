"""The regular expressions of a JSON Schema: its own patterns, and those for its formats."""

import json
import re
from functools import cache
from typing import TYPE_CHECKING

from dunnock.sampling.complexity import Complexity

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_LENGTH = 1024  # of a pattern that is compiled alone, to learn about it
_MAX_MATCHES = 64
_MAX_PREFIXES = 2048
_ANY = r"[\s\S]"
_TOKEN = re.compile(r"\\k<\w*+>?|\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
# What JavaScript's and Python's patterns write in another way than Rust's.
_SPELLINGS = {"[^]": _ANY, r"\Z": "$", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_SPELLINGS_IN_CLASS = _SPELLINGS | {r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}
_IN_CLASS = re.compile(r"\\.|\[(?!:\^?[a-z]+:\])|[&~]", re.DOTALL)

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_HOUR = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_HOUR})"
_HEX = "[0-9a-fA-F]"
# llguidance lacks these, or its own admit days and seconds that date libraries refuse.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
    **dict.fromkeys(
        ("base64", "byte"), "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
    ),
}


def without_look_around(pattern: str) -> tuple[str, bool]:
    """A pattern that llguidance can take, and whether it matches no more than `pattern` does.

    Look-around and word boundaries are left out, and a back-reference becomes any text.
    """
    kept, depth, is_exact = [], 0, True
    for token in _TOKEN.findall(pattern):
        if depth or token in ("(?=", "(?!", "(?<=", "(?<!"):
            depth += token.startswith("(") - (token == ")")
            token, is_exact = "" if depth else "(?:)", False
        elif re.match(r"\\[bBk1-9]", token):
            token, is_exact = "(?:)" if token[1] in "bB" else f"(?:{_ANY}*)", False
        kept.append(_SPELLINGS.get(token, token))
    return "".join(kept), is_exact


def with_plain_classes(pattern: str) -> str:
    """The pattern as JavaScript reads it, where classes neither nest nor intersect."""

    def plain(token: str) -> str:
        return "[" + _IN_CLASS.sub(lambda m: _SPELLINGS_IN_CLASS.get(m[0], m[0]), token[1:])

    return "".join(plain(each) if each[0] == "[" else each for each in _TOKEN.findall(pattern))


def has_bad_syntax(pattern: str) -> bool:
    matcher = _matcher(pattern)
    return matcher is not None and matcher.get_error().startswith("regex parse error")


def all_matches(pattern: str) -> list[str] | None:
    """Every string that the pattern matches, if there are only a few."""
    if (start := _matcher(pattern)) is None:
        return None
    found, waiting = [], [(b"", start)]
    for _ in range(_MAX_PREFIXES):
        text, matcher = waiting.pop()
        following = [] if matcher.is_stopped() else matcher.compute_logit_bias()[:256]
        if matcher.is_error():
            return None
        if matcher.is_accepting():
            found.append(json.loads(text))
        for byte in (byte for byte, is_allowed in enumerate(following) if is_allowed):
            waiting.append((text + bytes([byte]), branch := matcher.deep_copy()))
            branch.consume_token(byte)
        if not waiting or len(found) + len(waiting) > _MAX_MATCHES:
            return None if waiting else sorted(found)
    return None


def _matcher(pattern: str) -> "LLMatcher | None":
    """A matcher for a JSON string, by bytes. None if compiling the pattern might be costly."""
    from llguidance import LLMatcher

    grammar = json.dumps({"grammars": [{"json_schema": {"type": "string", "pattern": pattern}}]})
    if len(pattern) > _MAX_LENGTH:
        return None
    complexity = Complexity(grammar)
    is_cheap = complexity.bounds_forced_text and not complexity.needs_trial
    return LLMatcher(_bytes(), grammar, log_level=0) if is_cheap else None


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
