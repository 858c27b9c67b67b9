"""llama.cpp's GBNF, rewritten in llguidance's Lark.

llguidance has a converter, but it misreads or refuses much that is valid: `.`, several escapes,
`(a+)?`, and rules whose names differ only by case or are `start`.
"""

import re
from dataclasses import dataclass, field

from dunnock.text.tools.lark import quoted

MAX_RULES = 1000

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<space> \s+ | \#[^\r\n]* )
      | (?P<rule> [\w-]++ ) [ \t]* ::=
      | (?P<name> [\w-]+ )
      | " (?P<text> (?: [^"\\] | \\. )*+ ) "
      | \[ (?P<set> (?: [^]\\] | \\. )*+ ) \]
      | (?P<any> \. )
      | (?P<operator> [()|*+?] | \{ \s*+ \d++ \s*+ (?: , \s*+ \d*+ \s*+ )? \} )
      | .""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ONE = re.compile(_CHARACTER, re.DOTALL)
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]'}


@dataclass
class _Rule:
    parts: list[str] = field(default_factory=list)  # in Lark, except for the names of rules
    names: set[str] = field(default_factory=set)  # those among `parts`


def is_gbnf(source: str) -> bool:
    return _RULE.search(source) is not None


def to_lark(source: str) -> str:
    """Raises ValueError."""
    rules = _read(source)
    if len(rules) > MAX_RULES:
        raise ValueError(f"it has {len(rules)} rules; the limit is {MAX_RULES}")
    if missing := {"root"}.union(*(rule.names for rule in rules.values())) - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    # A rule without recursion becomes one terminal, which Lark spells in capitals. That is exact,
    # where a row of terminals is matched greedily.
    terminals: set[str] = set()
    while more := {name for name, rule in rules.items() if rule.names <= terminals} - terminals:
        terminals |= more
    spelled = {}
    for index, name in enumerate(rules):
        label = f"r{index}_{re.sub('[^0-9A-Za-z]', '_', name)}"
        spelled[name] = label.upper() if name in terminals else label.lower()
    lines = (
        f"{spelled[name]}: {' '.join(spelled.get(part, part) for part in rule.parts)}"
        for name, rule in rules.items()
    )
    return "\n".join([*lines, f"start: {spelled['root']}"])


def _read(source: str) -> dict[str, _Rule]:
    """As in llama.cpp, the last definition of a name stands."""
    rules: dict[str, _Rule] = {}
    rule = None
    for token in _TOKEN.finditer(source):
        kind = token.lastgroup
        if kind == "rule":
            rule = rules[token[kind]] = _Rule()
        elif kind == "space":
            continue
        elif kind is None or rule is None:
            line = source.count("\n", 0, token.start()) + 1
            raise ValueError(f"line {line} is not GBNF, from {source[token.start() :][:20]!r} on")
        else:
            rule.parts.append(_in_lark(kind, token[kind]))
            if kind == "name":
                rule.names.add(token[kind])
    return rules


def _in_lark(kind: str, body: str) -> str:
    if kind == "text":
        return quoted("".join(map(_character, _ONE.findall(body))))
    if kind == "set":
        ranges = (
            "-".join(f"\\x{{{ord(_character(end)):x}}}" for end in ends if end)
            for ends in _RANGE.findall(body.removeprefix("^"))
        )
        return f"/[{'^' * body.startswith('^')}{''.join(ranges)}]/"
    return "/(?s:.)/" if kind == "any" else "".join(body.split())


def _character(spelling: str) -> str:
    if len(spelling) == 1:
        return spelling
    if spelling[1:] in _ESCAPES:
        return _ESCAPES[spelling[1:]]
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code < 0xD800 or 0xE000 <= code <= 0x10FFFF:
            return chr(code)
    raise ValueError(f"the escape {spelling} stands for no character")
