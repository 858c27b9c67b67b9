"""Shows Markdown on a terminal as it streams.

Text is written once, as soon as its style is known, and nothing above the cursor's row is ever
redrawn. So the cost is linear, and an answer may be taller than the screen. Rich's own Markdown
needs the whole document, and drops whatever looks like HTML, such as the end of `Vec<String>`.
"""

import re

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType, Segment, Segments
from rich.style import Style
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from dunnock.cli.markdown_spans import DIM, MOST_HELD, PLAIN, Piece, split_spans

_HEADING = Style(bold=True, underline=True)
_LONG_WORD = 30  # characters, from which on a word is shown before its end has come
_MOST_TABLE_ROWS = 200  # that are held back to be aligned together
_ERASE_ROW = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 0))

_UNDECIDED = re.compile(r"[\s\d>#*+\-_`~.)]*|\s*(```|~~~|\|).*")  # what kind of line it begins
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^`]*)")
_RULE = re.compile(r"\s*([-*_])(\s*\1){2,}\s*")
_OPENING = re.compile(r"((?: {0,3}> ?)*)(\s*)(?:(#{1,6}) +|([-*+]) +|(\d{1,9}[.)] +))?")
_TABLE_RULE = re.compile(r"[\s|:]*-[\s|:-]*")


class MarkdownWriter:
    """Implements `AnswerWriter`, for text whose control characters have been made visible."""

    def __init__(self, console: Console) -> None:
        self._console, self._flow = console, _Flow(console)
        self._held = ""  # the part of the current line that has not been shown
        self._before = ""  # the character before that; empty at the start of a line
        self._style = PLAIN  # of the current line
        self._fence = ""  # that opened the block of code under way
        self._syntax: Syntax | None = None
        self._table: list[str] = []
        self._has_preview = False

    def write(self, text: str) -> None:
        with self._console:  # everything goes out in one write
            self._erase_preview()
            *lines, rest = text.split("\n")
            for line in lines:
                self._add(line, ends=True)
            self._add(rest, ends=False)
            if not self._before and (self._fence or self._table):
                self._preview()

    def end(self) -> None:
        with self._console:
            self._erase_preview()
            if self._held or self._before:
                self._add("", ends=True)
            self._show_table()
            self._console.line()

    def _add(self, text: str, ends: bool) -> None:
        self._held += text
        may_wait = not ends and len(self._held) < MOST_HELD
        if self._fence:
            if not may_wait:
                self._add_code(ends)
            return
        if not self._before:
            if may_wait and _UNDECIDED.fullmatch(self._held):
                return
            if ends and self._add_whole_line(self._held):
                self._held = ""
                return
            self._open_line()
        line = self._before + self._held
        pieces, stop = split_spans(line, 1, self._style, is_whole=ends)
        self._before, self._held = "" if ends else line[stop - 1], line[stop:]
        self._flow.add(pieces)
        if ends:
            self._flow.end_line()

    def _add_code(self, ends: bool) -> None:
        """Code is neither indented nor wrapped, so that it can be copied."""
        line, mark, is_start = self._held, self._held.strip(), not self._before
        self._held, self._before = "", "" if ends else " "
        if ends and is_start and mark.startswith(self._fence) and not mark.strip(mark[0]):
            self._fence = ""
            self._show_rule("")
            return
        assert self._syntax is not None
        code = self._syntax.highlight(line)
        code.remove_suffix("\n")
        self._console.print(Segments(code.render(self._console, "\n" * ends)), crop=False)

    def _add_whole_line(self, line: str) -> bool:
        """Take a row of a table, a fence or a rule. Returns whether it is one of those."""
        if line.lstrip().startswith("|"):
            self._table.append(line)
            if len(self._table) == _MOST_TABLE_ROWS:
                self._show_table()
            return True
        self._show_table()
        if fence := _FENCE.fullmatch(line):
            self._fence, language = fence[1], fence[2].partition(" ")[0]
            # Looking for a lexer may be slow, so it is done once. Tabs stay, as Make needs them.
            lexer = Syntax("", language or "text", tab_size=0).lexer or "text"
            self._syntax = Syntax("", lexer, theme="ansi_dark", tab_size=0)
            self._show_rule(fence[2])
        elif _RULE.fullmatch(line):
            self._show_rule("")
        else:
            return False
        return True

    def _open_line(self) -> None:
        self._show_table()
        opening = _OPENING.match(self._held)
        assert opening is not None
        quotes, spaces, heading, bullet, number = opening.groups("")
        margin = "│ " * quotes.count(">") + spaces.expandtabs(4)
        self._flow.open_line(margin, "• " if bullet else number)
        self._style = _HEADING if heading else PLAIN
        self._before, self._held = " ", self._held[opening.end() :]

    def _show_rule(self, title: str) -> None:
        rule = f"── {title} " if title else ""
        self._console.print(Text(rule.ljust(min(self._console.width, 40), "─"), DIM))

    def _show_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]):
            for line in lines:
                self._console.print(Text(line), soft_wrap=True)
            return
        header, rules, *rows = map(_cells, lines)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index in range(max(map(len, (header, *rows)))):
            rule, title = ("".join(row[index : index + 1]) for row in (rules, header))
            is_right = rule.endswith(":") and not rule.startswith(":")
            table.add_column(
                _styled(title), justify="right" if is_right else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(_styled, row))
        if 4 * len(table.columns) <= self._console.width:
            self._console.print(table)
        else:  # Rich would leave out the columns that have no room
            self._console.print(Text("\n".join(lines)), soft_wrap=True)

    def _preview(self) -> None:
        """A line that is held back until it is whole shows meanwhile, as far as it fits one row."""
        preview = Text(self._held.expandtabs(), DIM)
        preview.truncate(max(self._console.width - 8, 1), overflow="ellipsis")
        self._console.print(preview, end="")
        self._has_preview = True

    def _erase_preview(self) -> None:
        if self._has_preview:
            self._console.control(_ERASE_ROW)
            self._has_preview = False


def _cells(row: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", row.strip().removeprefix("|"))
    return [cell.strip() for cell in (cells if cells[-1] else cells[:-1])]


def _styled(cell: str) -> Text:
    return Text.assemble(*split_spans(cell, 0, PLAIN, is_whole=True)[0])


class _Flow:
    """Writes styled text a word at a time, and breaks rows at spaces."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._margin, self._column = "", 0
        self._gap: list[Piece] = []  # the spaces before the word
        self._word: list[Piece] = []

    def open_line(self, margin: str, marker: str) -> None:
        self._margin, self._column = margin + " " * len(marker), len(margin + marker)
        self._print([(margin, DIM), (marker, PLAIN)])

    def add(self, pieces: list[Piece]) -> None:
        for text, style in pieces:
            for part in re.findall(r"[ \t]+|[^ \t]+", text):
                if part[0] in " \t":
                    self._show_word()
                    self._gap.append((part.expandtabs(4), style))
                else:
                    self._word.append((part, style))
        # Scripts with wide characters have no spaces to wait for.
        word = "".join(text for text, _ in self._word)
        if len(word) >= _LONG_WORD or cell_len(word) > len(word):
            self._show_word()

    def end_line(self) -> None:
        self._show_word()
        self._gap = []
        self._console.line()

    def _show_word(self) -> None:
        if not self._word:
            return
        gap, word, width = self._gap, self._word, self._console.width
        if gap and self._column + _cell_width(gap + word) > width > 2 * len(self._margin):
            self._console.line()
            gap, self._column = [(self._margin, DIM)], 0
        self._print(gap + word)
        # The terminal itself breaks a word that is too long for the row.
        self._column = (self._column + _cell_width(gap + word) - 1) % width + 1
        self._gap, self._word = [], []

    def _print(self, pieces: list[Piece]) -> None:
        self._console.print(Segments(Segment(*piece) for piece in pieces), crop=False)


def _cell_width(pieces: list[Piece]) -> int:
    return sum(cell_len(text) for text, _ in pieces)
