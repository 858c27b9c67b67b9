"""Writing grammars in the Lark dialect that llguidance reads."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.text.tokenizer.tokenizer import Tokenizer

_ANYTHING = "/(?s:.*)/"

Member = tuple[str, bool]  # an expression, and whether it is required


class Rules(ABC):
    """Builds a grammar. Each method returns an expression for use in further rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def text(self, text: str) -> str:
        """Exactly `text`, in which a special token stands for itself and is never spelled out."""
        parts = self._tokenizer._marker_pattern.split(text)
        written = [
            f"<[{self._tokenizer._markers[part]['id']}]>" if index % 2 else quoted(part)
            for index, part in enumerate(parts)
            if part
        ]
        return " ".join(written) or '""'

    @abstractmethod
    def json(self, schema: Mapping[str, Any]) -> str:
        """A tool's arguments, or one of them, as JSON."""

    @abstractmethod
    def members(self, members: Sequence[Member], separator: str) -> str:
        """Each required member and any of the others, once each."""

    def without(self, *texts: str) -> str:
        """Any text that holds none of `texts`."""
        name, barred = f"TEXT{len(self.lines)}", " | ".join(map(quoted, texts))
        self.lines.append(f"{name}: {_ANYTHING} & ~({_ANYTHING} ({barred}) {_ANYTHING})")
        return name

    def through(self, *ends: str) -> str:
        """Any text, up to and including the first of `ends` to come."""
        tokens = [end for end in ends if end in self._tokenizer._markers]
        options = [f"{self.without(*ends)} {self.text(end)}" for end in tokens]
        if spelled := " | ".join(quoted(end) for end in ends if end not in tokens):
            before = self.without(*tokens) if tokens else _ANYTHING
            options.append(self.rule(f"{before} ({spelled})", "[lazy]"))
        return f"({' | '.join(options)})"


def quoted(text: str) -> str:
    # JSON leaves DEL as it is, and the dialect does not take that.
    return re.sub("\x7f", r"\\u007f", json.dumps(text, ensure_ascii=False))
