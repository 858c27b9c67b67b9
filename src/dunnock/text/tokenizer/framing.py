"""The special tokens and templates around the input of a pooling model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.errors import UnsupportedModel
from dunnock.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Frame:
    """The tokenizer's special tokens. Text `i` goes between `parts[i]` and `parts[i + 1]`."""

    parts: list[list[int]]
    part_types: list[list[int]]
    text_types: list[int]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def tokens(self, texts: Sequence[list[int]]) -> list[int]:
        return _interleaved(self.parts, texts)

    def types(self, texts: Sequence[list[int]]) -> list[int]:
        kinds = [[kind] * len(text) for kind, text in zip(self.text_types, texts, strict=True)]
        return _interleaved(self.part_types, kinds)


def _interleaved(parts: list[list[int]], texts: Sequence[list[int]]) -> list[int]:
    tokens = list(parts[0])
    for text, part in zip(texts, parts[1:], strict=True):
        tokens += text
        tokens += part
    return tokens


def read_frame(tokenizer: Tokenizer, texts: int) -> Frame:
    """The frame of one text or two. With it a query is tokenized once for all of its documents."""
    ids, types, places = tokenizer._encoder.framed_blanks(texts)
    if len(places) != texts:
        raise UnsupportedModel("the tokenizer's template does not hold each text once")
    spans = list(zip([0, *(place + 1 for place in places)], [*places, len(ids)], strict=True))
    return Frame(
        [ids[start:stop] for start, stop in spans],
        [types[start:stop] for start, stop in spans],
        [types[place] for place in places],
    )


def chat_source(tokenizer: Tokenizer, name: str) -> str | None:
    """The chat template of that name."""
    return tokenizer._templates.get(name)


def pair_template(prompt: str, instruction: str) -> str:
    """Jinja for a prompt with {query}, {document} and {instruction}, which has a default."""
    places = {
        "query": "messages[-2].content",
        "document": "messages[-1].content",
        "instruction": f"messages[0].content if messages[2:] else {_literal(instruction)}",
    }
    parts = re.split(r"\{(query|document|instruction)\}", prompt)
    terms = [places[part] if index % 2 else _literal(part) for index, part in enumerate(parts)]
    return "".join(f"{{{{ {term} }}}}" for term in terms)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
