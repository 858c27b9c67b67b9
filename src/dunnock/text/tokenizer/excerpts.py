"""The part of a BPE vocabulary that one text can use.

A merge applies only where its result is a substring of the text. So a tokenizer that has only those
pieces and their merges gives the ids that the whole one would, and takes a millisecond to build.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import xxhash

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.writing import cache_folder, keep_in_cache

_SHORT = 16  # characters; a longer piece is kept if the text has its first so many
_LONGEST_SCORED = 256


@dataclass(frozen=True)
class ScoredMerges:
    """SentencePiece joins whichever neighbours make the best-scored piece. This lists them so."""

    table: Mapping[str, int]
    scores: Sequence[float]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.among(self.table))

    def among(self, pieces: Iterable[str]) -> list[tuple[str, str]]:
        table = self.table
        known = table.keys() & pieces  # a look-up here misses the CPU's cache less often
        return [
            (left, right)
            for piece in sorted(known, key=lambda piece: (-self.scores[table[piece]], table[piece]))
            # Of two ways to make one piece the leftmost wins, which has the longer left side.
            for cut in range(min(len(piece), _LONGEST_SCORED) - 1, 0, -1)
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]


class Excerpts:
    """Raises `ValueError` or `TypeError` for a model that needs its whole tables, or is damaged."""

    def __init__(self, model: Json) -> None:
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if "merges" not in model or has_affixes:
            raise ValueError("the model's pieces are not substrings of a text")
        self._model, table, merges = model, model["vocab"], model["merges"]
        self._table: Mapping[str, int] = table
        self._long = [piece for piece in table if len(piece) > _SHORT]
        # These stand for characters that the vocabulary lacks, so no text spells them out.
        stand_ins = filter(None, (model.get("unk_token"), model.get("byte_fallback") and "<0x"))
        self._always = [piece for text in stand_ins for piece in table if text in piece]
        self._merges, listed = merges, () if isinstance(merges, ScoredMerges) else merges
        if listed and not isinstance(merges[0], str):
            self._merges, listed = list(map(tuple, merges)), chain.from_iterable(merges)
        digest = xxhash.xxh3_128(str(hash(tuple(table.values()))).encode())
        for strings in (table, listed):
            digest.update("\0".join(strings).encode())
        self._digest = digest.digest()
        # There are at most 256 of these files, and losing one costs only time.
        self._receipt = cache_folder() / "vocabularies" / self._digest[:1].hex()

    @property
    def is_approved(self) -> bool:
        """Whether the library has built the whole tables before, and so has found no flaw."""
        with suppress(OSError):
            return self._receipt.read_bytes() == self._digest
        return False

    def approve(self) -> None:
        if len(set(self._table.values())) == len(self._table):  # the library merges by id
            keep_in_cache(self._receipt, self._digest)

    def model_for(self, text: str, more: Mapping[str, int]) -> Json:
        """A model with the pieces `more`, and all that can apply to any part of `text`.

        That is the text as the model sees it, so after the normalizer and the pre-tokenizer.
        """
        table = self._table
        # A character that has no token may be dropped, and its neighbours then merge.
        lacking = dict.fromkeys(ord(each) for each in set(text) if each not in table)
        substrings = {
            form[start : start + length]
            for form in {text, text.translate(lacking)}
            for length in range(1, _SHORT + 1)
            for start in range(len(form))
        }
        long = [piece for piece in self._long if piece[:_SHORT] in substrings]
        pieces = table.keys() & chain(substrings, long, self._always)
        vocab = {piece: table.get(piece, more.get(piece)) for piece in chain(pieces, more)}
        return self._model | {"vocab": vocab, "merges": self._merges_among(pieces)}

    def _merges_among(self, pieces: Collection[str]) -> list[Any]:
        merges = self._merges
        if isinstance(merges, ScoredMerges):
            return merges.among(pieces)
        pairs = {
            (left, right)
            for piece in pieces
            for cut in range(len(piece) + 1)
            if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
        }
        wanted = {*pairs, *map(" ".join, pairs)}  # a file has one form or the other
        return list(filter(wanted.__contains__, merges))
