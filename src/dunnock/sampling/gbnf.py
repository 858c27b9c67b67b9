"""llama.cpp's GBNF, rewritten in llguidance's Lark.

llguidance has a converter, but it misreads or refuses much that is valid: `.`, several escapes,
`(a+)?`, and rules whose names differ only by case or are `start`.

Lark matches a row of terminals greedily, and GBNF does not. So a grammar with no recursion becomes
one terminal, and any other has a terminal for each character.
"""

import re
import sys
from collections.abc import Iterable

from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tools.lark import quoted
from dunnock.warning import warn

MAX_RULES = 1000
_MAX_EXACT_BRANCHES = 1000  # matched by character; llguidance follows 2,000 items at one point

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<space> \s+ | \#[^\r\n]* )
      | (?P<rule> [\w-]++ ) [ \t]* ::=
      | (?P<name> [\w-]+ )
      | " (?P<text> (?: [^"\\] | \\. )*+ ) "
      | \[ (?P<set> (?: [^]\\] | \\. )*+ ) \]
      | (?P<any> \. )
      | (?P<token> !? < [^>]{1,256} > )
      | (?P<operator> [()|] )
      | (?P<repeat> [*+?] | \{ \s*+ \d++ \s*+ (?: , \s*+ \d*+ \s*+ )? \} )
      | .""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_NEVER = re.compile(r"\{0+(,0+)?\}")
_ONE = re.compile(_CHARACTER, re.DOTALL)
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-'}


_Part = tuple[str, str]  # its kind and its text


def is_gbnf(source: str) -> bool:
    return _RULE.search(source) is not None


def to_lark(source: str, tokenizer: Tokenizer) -> str:
    """Raises ValueError."""
    rules = _read(source)
    if len(rules) > MAX_RULES:
        raise ValueError(f"it has {len(rules)} rules; the limit is {MAX_RULES}")
    # A token cannot be part of a terminal, so it counts as a rule that is never one.
    uses = {n: {text for kind, text in rules[n] if kind in ("name", "token")} for n in rules}
    named = {text for parts in rules.values() for kind, text in parts if kind == "name"}
    if missing := (named | {"root"}) - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    terminals: set[str] = set()
    while more := {name for name in rules if uses[name] <= terminals} - terminals:
        terminals |= more
    by_character = "root" not in terminals
    branches = sum(parts.count(("operator", "|")) for parts in rules.values())
    if by_character and branches > _MAX_EXACT_BRANCHES:
        why = f"grammar has recursion and over {_MAX_EXACT_BRANCHES} alternatives"
        warn(f"{why}, so each rule without recursion takes the longest text it can", "grammar")
        by_character = False
    spelled = {}
    for index, name in enumerate(rules):
        label = f"r{index}_{re.sub('[^0-9A-Za-z]', '_', name)}"
        spelled[name] = label.upper() if name in terminals and not by_character else label.lower()

    def written(kind: str, text: str) -> str:
        if kind == "token":
            return _token(text, tokenizer)
        return spelled[text] if kind == "name" else _in_lark(kind, text, by_character)

    lines = (f"{spelled[n]}: {_joined((k, written(k, t)) for k, t in rules[n])}" for n in rules)
    return "\n".join([*lines, f"start: {spelled['root']}"])


def _joined(parts: Iterable[_Part]) -> str:
    """A rule's body. Lark has no `x{0}`, and takes `x+?` only as `(x+)?`."""
    pieces: list[tuple[int, str]] = []  # each has a number of brackets to open before it
    groups: list[int] = []  # where the open ones start
    item, previous = 0, ""  # where the last item starts, and the kind of the last part
    for kind, text in parts:
        if kind != "repeat":
            item = groups.pop() if text == ")" and groups else len(pieces)
            groups += [item] * (text == "(")
        elif pieces and pieces[-1][1] not in ("(", "|") and _NEVER.fullmatch(text):
            del pieces[item:]
            text = '""'
        elif previous == "repeat" and item < len(pieces):
            pieces[item] = (pieces[item][0] + 1, pieces[item][1])
            text = f"){text}"
        pieces.append((0, text))
        previous = kind
    return " ".join("(" * brackets + text for brackets, text in pieces)


def _read(source: str) -> dict[str, list[_Part]]:
    """As in llama.cpp, the last definition of a name stands."""
    rules: dict[str, list[_Part]] = {}
    parts = None
    for token in _TOKEN.finditer(source):
        kind = token.lastgroup
        if kind == "rule":
            parts = rules[token[kind]] = []
        elif kind == "space":
            continue
        elif kind is None or parts is None:
            line = source.count("\n", 0, token.start()) + 1
            raise ValueError(f"line {line} is not GBNF, from {source[token.start() :][:20]!r} on")
        else:
            parts.append((kind, token[kind]))
    return rules


def _token(text: str, tokenizer: Tokenizer) -> str:
    """`<[id]>` or `<text>` is that token, and with `!` before it, any other."""
    name = text.removeprefix("!")
    given = re.fullmatch(r"<\[([0-9]+)\]>", name)
    if (token := int(given[1]) if given else tokenizer._encoder.token_of(name)) is None:
        raise ValueError(f"{name} is not one token of this model")
    return f"<[{'^' * text.startswith('!')}{token}]>"


def _in_lark(kind: str, body: str, by_character: bool) -> str:
    if kind == "text":
        text = "".join(map(_character, _ONE.findall(body)))
        return f"({' '.join(map(quoted, text))})" if by_character and text else quoted(text)
    if kind == "set":
        is_negated = body.startswith("^")
        ranges = "".join(_range(*ends) for ends in _RANGE.findall(body.removeprefix("^")))
        if not ranges:  # a regex has no empty class, so negate the full one
            is_negated, ranges = not is_negated, r"\s\S"
        return f"/[{'^' * is_negated}{ranges}]/"
    return "/(?s:.)/" if kind == "any" else "".join(body.split())


def _range(first: str, last: str) -> str:
    """The characters in a range, as part of a regex's class. It is empty if there are none."""
    low, high = _code(first), min(_code(last or first), sys.maxunicode)
    low = _SURROGATES.stop if low in _SURROGATES else low
    high = _SURROGATES.start - 1 if high in _SURROGATES else high
    return f"\\x{{{low:x}}}-\\x{{{high:x}}}" if low <= high else ""


def _character(spelling: str) -> str:
    if (code := _code(spelling)) in _SURROGATES or code > sys.maxunicode:
        raise ValueError(f"the escape {spelling} stands for no character")
    return chr(code)


def _code(spelling: str) -> int:
    if len(spelling) == 1:
        return ord(spelling)
    if len(spelling) > 2:
        return int(spelling[2:], 16)
    if spelling[1] not in _ESCAPES:
        raise ValueError(f"the escape {spelling} stands for no character")
    return ord(_ESCAPES[spelling[1]])
