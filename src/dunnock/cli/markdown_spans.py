"""Emphasis, code and links within a line of Markdown that may still be growing.

Where a mark is more likely code or arithmetic, as in `2*3*4` or `__init__`, it stays as it is.
"""

import re

from rich.style import Style

Piece = tuple[str, Style]

MOST_HELD = 400  # characters that wait for a closing mark, after which the opening one is text
PLAIN, DIM = Style(), Style(dim=True)

_STYLES = {
    "escaped": PLAIN,
    "code": Style(color="cyan"),
    "bold": Style(bold=True),
    "starred": Style(italic=True),
    "underscored": Style(italic=True),
    "struck": Style(strike=True),
    "label": Style(underline=True),
}
_OPENER = re.compile(
    r"""\\(?=[*_`|\#~]|$) | `+ | (?<![A-Za-z0-9*/])\*++(?!\s) | (?<!\w)_(?![\s_]) | ~(?:~(?!\s)|$)
    | (?<![\w\]])\[(?=[^\]]{0,400}+(?:$|\]$|\]\())""",
    re.VERBOSE,
)
_SPAN = re.compile(
    r"""\\(?P<escaped>[*_`|\#~])
    | (?P<ticks>`++)(?P<code>.{1,400}?)(?<!`)(?P=ticks)(?!`)
    | \*\*(?P<bold>\S.{0,400}?)(?<!\s)\*\*(?!\*)
    | \*(?P<starred>[^\s*].{0,400}?)(?<![\s*])\*(?![*A-Za-z0-9])
    | _(?P<underscored>.{1,400}?)(?<![\s_])_(?!\w)
    | ~~(?P<struck>.{1,400}?)(?<!\s)~~
    | \[(?P<label>[^\]]{1,400})\]\((?P<address>[^\s)]{0,400}[/.\#][^\s)]{0,400})\)""",
    re.VERBOSE,
)


def split_spans(line: str, start: int, style: Style, *, is_whole: bool) -> tuple[list[Piece], int]:
    """The pieces from `start` on whose style is certain, and the place where they end."""
    pieces: list[Piece] = []
    while opener := _OPENER.search(line, start):
        pieces.append((line[start : opener.start()], style))
        start, span = opener.start(), _SPAN.match(line, opener.start())
        if span and (is_whole or span.end() < len(line)):  # the next character may undo it
            pieces += _inside(span, style)
            start = span.end()
        elif is_whole or len(line) - start > MOST_HELD:
            pieces.append((opener[0], style))
            start = opener.end()
        else:
            return pieces, start
    return [*pieces, (line[start:], style)], len(line)


def _inside(span: re.Match[str], outer: Style) -> list[Piece]:
    kind = next(kind for kind in _STYLES if span[kind] is not None)
    text, style = span[kind], outer + _STYLES[kind]
    if kind in ("escaped", "code"):
        return [(text, style)]
    pieces, _ = split_spans(text, 0, style, is_whole=True)
    # An address is shown and not made a link, since the model could hide where that leads.
    if kind == "label" and span["address"] != text:
        pieces.append((f" ({span['address']})", outer + DIM))
    return pieces
