"""A prompt with `{Column}` wherever a row's cell goes."""

import re
from collections.abc import Mapping

from dunnock.checks import valid_unicode
from dunnock.errors import InvalidRequest

# Braces that are empty or start with a quote are JSON, and name no column.
_PIECE = re.compile(r"""\{\{|\{(?!\s*["'}])(?P<name>[^{}]+)\}|[{}]|[^{}]+""")


class PromptTemplate:
    """JSON in it stays as it is. Elsewhere, `{{` and the `}}` that closes it are single braces."""

    def __init__(self, source: str) -> None:
        valid_unicode("--prompt", source, InvalidRequest)
        self._texts = [""]  # before, between and after the names
        self._names: list[str] = []
        closers: list[str] = []  # of the braces that are open
        position = 0
        while found := _PIECE.match(source, position):
            piece, position = found[0], found.end()
            if found["name"]:
                self._names.append(found["name"])
                self._texts.append("")
                continue
            if piece in ("{", "{{"):
                closers.append("}" * len(piece))
            elif piece == "}" and closers and source.startswith(closers[-1], found.start()):
                position = found.start() + len(closers.pop())
            self._texts[-1] += "{" if piece == "{{" else piece
        if not self._names:
            raise InvalidRequest(
                "--prompt names no column, so every row would get the same answer; "
                "put a column's name in single braces, such as {Review}"
            )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self._names))

    def fill(self, cells: Mapping[str, str]) -> str:
        """A cell is only ever text, and its line breaks are LF however the file was saved."""
        filled = (re.sub("\r\n?", "\n", cells[name]) for name in self._names)
        return self._texts[0] + "".join(map(str.__add__, filled, self._texts[1:]))
