"""What a terminal shows of Markdown that arrives in pieces."""

import io
import random
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from dunnock.cli.markdown import MarkdownWriter
from tests.cli.terminals import screen

RULE = "─" * 40
SHOWN = {
    "a **b** *c* _d_ ~~e~~ `f`.": ["a b c d e f."],
    "***a*** **b *c*** *d **e** f* ``g`h``": ["a b c d e f g`h"],
    "这是**重点**内容": ["这是重点内容"],
    r"\*a\* \(x\) `**b**`": [r"*a* \(x\) **b**"],
    "[docs](https://a.b/c) and [1]": ["docs (https://a.b/c) and [1]"],
    "## A *b*\n\n---\n#tag": ["A b", "", RULE, "#tag"],
    "- a\n  * b\n10. c\n> d\n> > e": ["• a", "  • b", "10. c", "│ d", "│ │ e"],
    "- " + "word " * 9: ["• " + " ".join(["word"] * 7), "  word word"],
    "```c\n# *a*\n\n\tb  = 1\n```\nc": ["── c ".ljust(40, "─"), "# *a*", "", "\tb  = 1", RULE, "c"],
    "````\n```\n````": [RULE, "```", RULE],
    "```no-such\nnever closed": ["── no-such ".ljust(40, "─"), "never closed"],
    "| a | b |\n|---|--:|\n| **xyz** | 1\\|2 |\nc": ["a       b", "─" * 9, "xyz   1|2", "c"],
}
UNTOUCHED = [
    "Vec<String> <div>x</div> &amp; [bold]a[/bold] :smile:",
    "2*3*4 and 2 ** 3, a_b_c, __init__",
    "f(*args, **kwargs) and *.py",
    "**never closed, `nor this [nor",
    "calls[0](a.b) and |x|",
    "| not a table",
    "-1, 1.5 and ~5",
    "42",
]


def written(pieces, width=40):
    file = io.StringIO()
    options = {"force_terminal": True, "color_system": "standard", "legacy_windows": False}
    writer = MarkdownWriter(Console(file=file, width=width, _environ={}, **options))
    for piece in pieces:
        writer.write(piece)
    before_the_end = file.getvalue()
    writer.end()
    return before_the_end, file.getvalue()


def rows(pieces, width=40):
    return screen(written(pieces, width)[1].rstrip("\n"))


def cut(text, seed):
    places = sorted(random.Random(seed).choices(range(len(text)), k=len(text) // 3))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("text", SHOWN)
def test_markup_is_shown_as_such_however_it_is_cut(text):
    for pieces in ([text], text, *(cut(text, seed) for seed in range(5))):
        assert rows(pieces) == SHOWN[text]


@pytest.mark.parametrize("text", UNTOUCHED)
def test_what_only_looks_like_markup_stays(text):
    assert rows([text], 80) == rows(text, 80) == [text]


def test_styles():
    _, output = written(["**a** *b*\n```python\nimport os\n```"])
    assert "\x1b[1ma" in output and "\x1b[3mb" in output and re.search(r"\x1b\[\d+mimport", output)


@pytest.mark.parametrize(
    "text", ["word " * 600, "字" * 3000, "**" + "a b " * 700, "```\n" + "a," * 1500, "-" * 3000]
)
def test_a_long_line_shows_before_its_end_and_is_written_about_once(text):
    early, output = written(text)
    assert len("".join(screen(early))) > 0.7 * len(text)
    assert len(output) < 20 * len(text)


def test_no_letter_or_digit_is_lost_and_no_row_overflows():
    parts = [*"*_`|#>-[]()~\\\n\n   ", "**", "- ", "\n|-|-|\n", "\n```\n", "ab", "c ", "7", "字"]
    for seed in range(150):
        text = "".join(random.Random(seed).choices(parts, k=60))
        shown = rows(cut(text, seed), 200)
        assert sorted(re.findall("[abc7字]", "".join(shown))) == sorted(
            re.findall("[abc7字]", text)
        )
        assert max(map(cell_len, shown)) <= 200
