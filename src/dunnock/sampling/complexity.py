"""Estimates, from a grammar's source, the work that llguidance's own limits do not bound.

llguidance checks its fuel only between the derivatives of a regex, and one derivative can be
quadratic in a row of optional parts. It also writes out all forced text at once, however long.
Either may come up only in mid-answer, so they must be found by reading the grammar.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from dunnock.stopping import heed_stop

MAX_OPTIONAL_PARTS = 1024  # in a row
MAX_BRANCHES = 16_384  # in a grammar's rules: adding an item to an Earley row searches the row
MAX_FORCED_BYTES = 1 << 16
_MAX_WORK = 1 << 22  # regex nodes that one derivative may build
_MAX_REPEATED_BYTES = 128  # of forced text in a schema that can repeat it, which takes no fuel
_MAX_LIGHT_SIZE = 1 << 15

# A token that is never closed runs to the end, so that no text is scanned twice.
_COUNT = r"\{\s*+\+?\d*+\s*+(?:,\s*+\+?\d*+\s*+)?\}"
_REGEX_TOKEN = re.compile(
    rf"""(?P<empty> \(\?[\w-]*\) | [$^] | \\[Az] )
       | (?P<open> \( (?: \?[\w-]*: | \?P?<[^>]*>? )? )
       | (?P<operator> [|)] )
       | (?P<repeat> [?*+] | {_COUNT} ) \??
       | (?P<set> \[ \^?+ \]?+ (?: \\. | \[:\^?[a-z]+:\] | [^]\[\\] )*+ \]
                | \\[pPxuU]\{{[^}}]*\}}? | \\[pP]. | \\x.. | \\u.{{4}} | \\U.{{8}} | \\. )
       | (?P<text> (?: [^\\\[(){{?*+|$^] (?![?*+{{]) )+ | [^\[] )
       | (?P<nested> \[ )""",
    re.VERBOSE | re.DOTALL,
)
_LARK_TOKEN = re.compile(
    rf"""(?: \s | (?:\#|//)[^\n]* )*+ (?P<operator> \| )
       | (?P<space> [^\S\n]+ | (?:\#|//)[^\n]* | \.\. )
       | (?P<json> %(?:json|regex|llguidance) \s* )
       | (?P<text> "(?: \\. | [^"\\] )*+ (?:"i?)? | <[^<>\s]+> )
       | (?P<regex> /(?: \\. | [^/\\] )++ /?[imslux]* )
       | (?P<name> (?: (?<!\S)[!?]{{1,2}} )? _?[A-Za-z][\w-]* )
       | (?P<repeat> [?*+] | {_COUNT} | ~[ \t]*\+?\d+ (?: [ \t]*\.\.[ \t]*\+?\d+ )? )
       | (?P<step> ::[ \t]*[a-z]\w* )
       | (?P<open> [(\[] )
       | (?P<end> (?: \n (?: \s | (?:\#|//)[^\n]* )*+ | %lark | [{{}}] ) )
       | (?P<mark> :: | . )""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r'"(?:\\.|[^"\\\n])*+"?')
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z-]*x")
_UNICODE_CLASS = re.compile(r"\\[pPwW]")
_CASE_FLAG = re.compile(r"\(\?[a-zA-Z-]*i")
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
_INERT = {"$defs", "definitions", "$schema", "x-guidance"}
_PATTERNS = {"pattern", "item_separator", "key_separator", "whitespace_pattern"}

_Token = tuple[str, str]  # its kind and its text


class _Expression(NamedTuple):
    """What decides the cost of a part of a regex. The defaults stand for the empty string."""

    is_optional: bool = True
    forced: int = 0  # the most bytes that it can force in a row
    parts: int = 0  # once nested sequences are flattened
    width: int = 0  # the size of its derivative
    tail: int = 0  # how many optional parts it ends with


_OPTIONAL = _Expression(True, 1, 1, 1, 1)


class Complexity:
    """Reads the grammars of one answer. Raises ValueError if they could cost too much."""

    def __init__(self, text: str) -> None:
        self._size = len(text)
        self._work = 0
        self._branches = 0
        self._longest = 0  # the most bytes that one expression forces
        self._total = 0  # the bytes that all parts of the schemas force together
        self._repeats = False  # whether a schema can repeat an expression
        # Terminals match greedily, so in `start: /a+/ "a"` the first is forced without end.
        self._has_rules = False
        self._weight = 0  # the cost of compiling, in characters of a plain schema
        self._named: dict[str, _Expression] = {}
        self._regexes: dict[str, _Expression] = {}
        for grammar in json.loads(text)["grammars"]:
            if "json_schema" in grammar:
                self._read_schema(grammar["json_schema"], '"pattern"' in text)
            elif "name" in grammar:
                self._read_lark(grammar["lark_grammar"])
            else:  # our own grammar around the others, where a tool's enum can be a rule
                self._read_own(grammar["lark_grammar"])
        if self._branches > MAX_BRANCHES:
            raise ValueError(f"its rules have over {MAX_BRANCHES} alternatives and repetitions")

    @property
    def needs_trial(self) -> bool:
        """Whether compiling might take far more than the grammar's length suggests."""
        return self._weight + self._work // 64 > _MAX_LIGHT_SIZE

    @property
    def bounds_forced_text(self) -> bool:
        """Whether llguidance can be trusted to reach the end of any forced text soon."""
        is_short = not self._repeats and max(self._total, self._longest) <= MAX_FORCED_BYTES // 2
        return not self._has_rules and (is_short or self._longest <= _MAX_REPEATED_BYTES)

    def _read_own(self, source: str) -> None:
        self._branches += source.count(" | ")
        self._weight += len(source) // 4
        self._repeats = True
        self._note_forced(max(map(len, _QUOTED.findall(source)), default=0))

    def _read_schema(self, node: Any, has_pattern: bool) -> None:
        if isinstance(node, str):
            self._total += self._note_forced(len(node))
            self._weight += len(node)
        elif isinstance(node, list):
            self._weight += len(node)
            for item in node:
                self._read_schema(item, has_pattern)
        elif isinstance(node, dict):
            self._weight += _MAX_LIGHT_SIZE * _multiplies(node)
            self._repeats |= bool(node.keys() & {"$ref", "minItems", "minProperties"})
            for key, value in node.items():
                if key in _PATTERNS and isinstance(value, str):
                    self._total += self._read_regex(value).forced
                    continue
                if key == "patternProperties" and isinstance(value, dict):
                    self._total += sum(self._read_regex(each).forced for each in value)
                elif key == "minLength" and has_pattern and isinstance(value, int):
                    self._total += self._note_forced(abs(value))
                self._read_schema([key, value], has_pattern)

    def _read_lark(self, source: str) -> None:
        definitions = self._definitions(source)
        rules = [name for name in definitions if not _is_terminal(name)]
        tokens = [token for name in rules for token in definitions[name]]
        self._has_rules |= sum(kind != "mark" for kind, _ in tokens) > 1
        self._branches += sum(kind in ("repeat", "operator") for kind, _ in tokens)
        self._weight += 8 * len(tokens) + 16 * len(definitions)
        terminals = {
            name: [
                text for kind, text in definitions[name] if kind == "name" and _is_terminal(text)
            ]
            for name in definitions.keys() - rules
        }
        try:
            order = list(TopologicalSorter(terminals).static_order())
        except CycleError as error:
            raise ValueError(f"the terminal {error.args[1][0]} refers to itself") from None
        for name in order:
            self._named[name] = self._evaluate(definitions.get(name, ()))
        for name in reversed(rules):  # a rule mostly comes before those that it uses
            rule = self._evaluate(definitions[name])
            self._named[name] = _OPTIONAL if rule.is_optional else _literal(1)

    def _definitions(self, source: str) -> dict[str, list[_Token]]:
        """The tokens of each rule and terminal. Other statements count as a rule with no name."""
        found: dict[str, list[_Token]] = defaultdict(list)
        statement: list[_Token] = []
        position, source = 0, source + "\n"
        while match := _LARK_TOKEN.match(source, position):
            kind, position = str(match.lastgroup), match.end()
            if match[kind] in ("&", "~"):  # whether these match anything can be slow to decide
                self._weight += _MAX_LIGHT_SIZE
            if kind == "json":
                self._has_rules = True
                value, position = json.JSONDecoder().raw_decode(source, position)
                self._read_schema(value, has_pattern=True)
                self._weight += _MAX_LIGHT_SIZE * match[kind].startswith("%regex")
                statement.append(("set", ""))
            elif kind == "end":
                has_name = ("mark", ":") in statement and statement[0][0] == "name"
                found[statement.pop(0)[1].lstrip("!?") if has_name else ""] += statement
                statement = []
            elif kind != "space":
                statement.append((kind, match[kind]))
        return found

    def _read_regex(self, source: str) -> _Expression:
        if source not in self._regexes:
            # One Unicode class has hundreds of ranges, and folding its case visits every character.
            classes = len(_UNICODE_CLASS.findall(source))
            folded = classes + source.count("[") if _CASE_FLAG.search(source) else 0
            self._weight += len(source) + 500 * classes + 4000 * folded
            tokens = [
                (str(m.lastgroup), m[m.lastindex or 0]) for m in _REGEX_TOKEN.finditer(source)
            ]
            if _VERBOSE_FLAG.search(source) or ("nested", "[") in tokens:
                # These can hide the structure, so assume the worst that its operators could do.
                marks = [m[0] for m in re.finditer(r"[?*{]|\((?!\?)|\d+", source)]
                counts = [("repeat", f"{{{mark}}}") for mark in marks if mark.strip("0").isdigit()]
                optional = [("name", "") for mark in marks if not mark.isdigit()]
                self._spend(len(optional) * source.count("|"))
                tokens = [("open", "("), ("text", source), ("operator", ")"), *counts, *optional]
            self._regexes[source] = self._evaluate(tokens)
        return self._regexes[source]

    def _evaluate(self, tokens: Iterable[_Token]) -> _Expression:
        heed_stop()
        # For each open group, its finished alternatives and the parts of its current one.
        groups: list[tuple[list[_Expression], list[_Expression]]] = [([], [])]
        for kind, text in tokens:
            options, parts = groups[-1]
            if kind == "open":
                groups.append(([_Expression()] if text == "[" else [], []))
            elif kind == "repeat" and parts:
                parts[-1] = self._repeat(parts[-1], _least_times(text))
            elif kind == "step" and all(p.is_optional for _, before in groups for p in before):
                raise ValueError("a rule changes its parameter before it has matched any text")
            elif kind in ("operator", "mark") and text in ("|", "&"):
                options.append(self._sequence(parts))
                parts.clear()
            elif kind in ("operator", "mark") and text in (")", "]") and len(groups) > 1:
                groups.pop()
                groups[-1][1].append(self._choice([*options, self._sequence(parts)]))
            elif text == "~" and kind == "mark":  # a complement may match the empty string
                groups[-1][0].append(_Expression())
            elif kind != "mark":
                parts.append(self._atom(kind, text))
        return self._choice([e for ends, parts in groups for e in (*ends, self._sequence(parts))])

    def _atom(self, kind: str, text: str) -> _Expression:
        if kind == "name":
            return self._named.get(text.lstrip("!?"), _OPTIONAL)
        if kind == "regex":
            body, _, flags = text[1:].rpartition("/")
            return self._read_regex(f"(?{flags}){body}" if flags else body)
        if kind == "empty" or text in ('""', '""i'):
            return _Expression()
        if text.endswith('"i'):  # a string that ignores case is compiled as a regex
            self._weight += len(text)
        return _literal(len(text.encode()) if kind == "text" else 1)

    def _repeat(self, part: _Expression, least: int) -> _Expression:
        self._spend(part.width)
        forced = self._note_forced(min(part.forced * least, 1 << 40))
        is_optional = part.is_optional or not least
        return _Expression(is_optional, forced, 1, part.width + 1, is_optional)

    def _sequence(self, parts: list[_Expression]) -> _Expression:
        if len(parts) == 1:  # the usual case in a long list of choices
            self._spend(parts[0].width)
            self._note_forced(parts[0].forced)
            return parts[0]
        is_optional, forced, count, width, tail = _Expression()
        for part in parts:
            self._spend((tail + 1) * part.width)
            width += part.width if is_optional else part.parts
            tail = part.tail + (tail if part.is_optional else 0)
            is_optional &= part.is_optional
            forced, count = forced + part.forced, count + part.parts
            if tail > MAX_OPTIONAL_PARTS:
                raise ValueError(f"it has over {MAX_OPTIONAL_PARTS} optional parts in a row")
        return _Expression(is_optional, self._note_forced(forced), count, width, tail)

    def _choice(self, options: list[_Expression]) -> _Expression:
        if len(options) == 1:
            return options[0]
        is_optional = any(option.is_optional for option in options)
        # Options share equal nodes, so their derivative is no larger than the whole grammar.
        width = min(sum(option.width for option in options), self._size)
        return _Expression(is_optional, max(each.forced for each in options), 1, width, is_optional)

    def _note_forced(self, length: int) -> int:
        self._longest = max(self._longest, length)
        return length

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise ValueError("it is too complex: use fewer optional or nested parts")


def _literal(length: int) -> _Expression:
    return _Expression(False, length, 1, 1, 0)


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _least_times(repeat: str) -> int:
    least = re.split(r",|\.\.", repeat)[0].strip("{}~+?*").strip().lstrip("+0")
    return 1 if repeat == "+" else int(least[:12] or 0)


def _multiplies(node: dict[str, Any]) -> bool:
    """Whether llguidance copies or compares parts of this schema once for each of its others."""
    keys, types = node.keys() - _INERT, node.get("type")
    if keys & {"oneOf", "patternProperties", "minProperties", "maxProperties"}:
        return True
    if isinstance(types, list) and len(set(map(str, types))) < len(types):
        return True
    if isinstance(parts := node.get("allOf"), list) and len(parts) > 1:
        return True
    return bool(keys & _APPLICATORS) and len(keys) > 1 and not keys <= {"type", "enum", "const"}
