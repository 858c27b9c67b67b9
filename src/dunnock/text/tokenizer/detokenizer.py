"""The bytes that a token stands for. The library gives only text, which loses split characters."""

import re

from dunnock.errors import UnsupportedModel
from dunnock.text.tokenizer.vocabulary import Json, steps

BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# GPT-2 spells a printable byte as itself, and the others as the characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
FROM_BYTE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
_TO_BYTE = {code: byte for byte, code in FROM_BYTE.items()}
_ATTACHED = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


class Detokenizer:
    """Applies a tokenizer.json's decoder to one token at a time."""

    def __init__(self, decoder: Json | None) -> None:
        self.strips_space = False  # whether a text's first space was added by the tokenizer
        self._replacements: list[tuple[str, str]] = []
        self._byte_level = self._byte_pieces = self._cleanup = False
        self._continuation: str | None = None  # where set, other pieces start with a space
        if decoder is None:
            self._continuation, self.strips_space = "", True
        for step in steps(decoder):
            match step:
                case {"type": "ByteLevel"}:
                    self._byte_level = True
                case {"type": "ByteFallback"}:
                    self._byte_pieces = True
                case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace"}:
                    self._replacements.append((step["replacement"], " "))
                    older = "always" if step.get("add_prefix_space", True) else "never"
                    self.strips_space = step.get("prepend_scheme", older) != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0}:
                    self.strips_space = bool(step["start"])
                case {"type": "WordPiece"}:
                    self._continuation, self._cleanup = step["prefix"], step["cleanup"]
                    self.strips_space = True
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise UnsupportedModel(f"the tokenizer's decoder {step} is not supported")

    def to_bytes(self, piece: str, is_added: bool) -> bytes:
        """The bytes of one piece in the middle of a text."""
        if self._byte_pieces and (byte := BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self._continuation and piece.startswith(self._continuation):
            piece = piece.removeprefix(self._continuation)
        elif self._continuation is not None and not (self._cleanup and piece.startswith(_ATTACHED)):
            piece = f" {piece}"
        if self._byte_level and not is_added:
            latin = piece.translate(_TO_BYTE)
            if max(latin, default="") <= "\xff":
                return latin.encode("latin-1")
        return piece.encode()
