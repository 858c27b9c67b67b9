"""The header of one GGUF file. No count in it is trusted until the bytes are known to be there."""

import hashlib
import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.files import MAX_HEADER_BYTES, File

TEMPLATE = "tokenizer.chat_template"
_STRING, _ARRAY = 8, 9
_SCALARS = {
    code: struct.Struct("<" + letter)
    for code, letter in enumerate("BbHhIif?--Qqd")
    if code not in (_STRING, _ARRAY)
}
_U32, _U64 = _SCALARS[4], _SCALARS[10]
_MAX_ENTRIES = 1 << 16  # keys, tensors, or arrays inside arrays
_MAX_STRINGS = 1 << 22  # over all arrays; the largest vocabularies have under a million
_MAX_NAME_BYTES = 1 << 16
_MAX_DEPTH = 5
_MAX_AXES = 4
_WINDOW_BYTES = 1 << 16
_FEW_STRINGS = 128


@dataclass(frozen=True)
class TensorInfo:
    """What the header claims of a tensor."""

    name: str
    type_id: int
    shape: tuple[int, ...]  # in NumPy's order, the reverse of the file's
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    file: File
    metadata: dict[str, Any]
    value_types: dict[str, int]  # GGUF's code for each key's type
    entries: list[TensorInfo]  # in order of offset
    alignment: int
    digest: bytes


def read_header(file: File) -> Header:
    cursor = _Cursor(file)
    if cursor.take(4) != b"GGUF":
        raise BadModel(
            f"{file.path} is not a GGUF file; for a safetensors model, name its folder instead"
        )
    version = cursor.number(_U32)
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise UnsupportedModel(f"{file.path} is a big-endian GGUF file, which is not supported")
    if version not in (2, 3):
        raise UnsupportedModel(f"{file.path} is GGUF version {version}; only 2 and 3 are supported")
    tensor_count = cursor.count("tensors", _MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    value_types: dict[str, int] = {}
    for _ in range(cursor.count("keys", _MAX_ENTRIES)):
        key = cursor.string(_MAX_NAME_BYTES)
        if key in metadata:
            raise cursor.damaged(f"key {key!r} occurs twice")
        value_types[key] = cursor.number(_U32)
        metadata[key] = cursor.value(value_types[key], key)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged("general.alignment is not a power of two")
    claims = [cursor.tensor(alignment) for _ in range(tensor_count)]
    start = cursor.at + -cursor.at % alignment
    entries = [replace(claim, offset=start + claim.offset) for claim in claims]
    entries.sort(key=lambda entry: entry.offset)
    digest = hashlib.sha256(memoryview(cursor.data)[: cursor.at]).digest()
    return Header(file, metadata, value_types, entries, alignment, digest)


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file = file
        self.data = b""  # the start of the file, as far as it has been needed
        self.at = 0
        self.strings_left = _MAX_STRINGS
        self.arrays_left = _MAX_ENTRIES

    def damaged(self, cause: str) -> BadModel:
        return BadModel(f"{self.file.path} is damaged: {cause}")

    def read_to(self, end: int) -> bytes:
        if end > len(self.data):
            self.file.require(end, "its header")
            if end > MAX_HEADER_BYTES:
                raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES:,} bytes")
            have = len(self.data)
            want = min(max(end, 2 * have, 1 << 20), self.file.size, MAX_HEADER_BYTES)
            self.data += self.file.read(have, want - have).data
        return self.data

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        return self.read_to(self.at)[start : self.at]

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def count(self, what: str, limit: int, layout: struct.Struct = _U64) -> int:
        count: int = self.number(layout)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}; the limit is {limit:,}")
        return count

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        return self.take(self.count("bytes in a string", limit)).decode(errors="replace")

    def value(self, code: int, key: str, depth: int = 1) -> Any:
        if code in _SCALARS:
            return self.number(_SCALARS[code])
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            raise self.damaged(f"key {key!r} has the unknown value type {code}")
        item = self.number(_U32)
        if item in _SCALARS:
            layout = _SCALARS[item]
            count = self.count(f"numbers in {key!r}", MAX_HEADER_BYTES)
            return np.frombuffer(self.take(count * layout.size), layout.format)
        if item == _STRING:
            return self.strings(key)
        if item != _ARRAY:
            raise self.damaged(f"key {key!r} has the unknown item type {item}")
        if depth == _MAX_DEPTH:
            raise self.damaged(f"key {key!r} nests arrays more than {_MAX_DEPTH} deep")
        count = self.count(f"arrays in {key!r}", self.arrays_left)
        self.arrays_left -= count
        return [self.value(item, key, depth + 1) for _ in range(count)]

    def strings(self, key: str) -> list[str]:
        count = self.count(f"strings in {key!r}", self.strings_left)
        self.strings_left -= count
        strings: list[str] = []
        while left := count - len(strings):
            if left > _FEW_STRINGS and (run := self.plain_strings(left)):
                strings += run
                continue
            try:
                for _ in range(min(left, _FEW_STRINGS)):
                    strings.append(self.take(self.number(_U64)).decode())
            except UnicodeDecodeError as error:
                raise self.damaged(f"string {len(strings)} of {key!r} is not UTF-8") from error
        return strings

    def plain_strings(self, most: int) -> list[str]:
        """Many of the next strings at once, or none. One by one, a vocabulary is slow to read.

        Before a string of 1 to 255 bytes stand its length and seven zeros. The run ends where the
        zeros fall otherwise.
        """
        end = min(self.at + _WINDOW_BYTES, self.file.size, MAX_HEADER_BYTES)
        window = np.frombuffer(self.read_to(end)[self.at : end], np.uint8).copy()
        zeros = np.flatnonzero(window == 0)
        lasts = zeros[6::7]
        starts = zeros[::7][: len(lasts)] - 1
        expected = np.append(0, starts + 8 + window[starts])[:-1]
        is_plain = (starts == expected) & (lasts == starts + 7)
        # A string is known to be free of zeros only if the one after it starts in the right place.
        count = min(int(np.append(is_plain, False).argmin()) - 1, most)
        if count < _FEW_STRINGS:
            return []
        run = window[: starts[count]]
        is_kept, run[starts[:count]] = run != 0, 0  # each length becomes a separator
        try:
            text: str = run[is_kept][1:].tobytes().decode()
        except UnicodeDecodeError:
            return []
        self.at += len(run)
        return text.split("\0")

    def tensor(self, alignment: int) -> TensorInfo:
        """The next entry, with its offset still counted from the end of the header."""
        name = self.string(_MAX_NAME_BYTES)
        axes = self.count(f"axes in tensor {name!r}", _MAX_AXES, _U32)
        shape = tuple(reversed([self.number(_U64) for _ in range(axes)])) or (1,)
        type_id, offset = self.number(_U32), self.number(_U64)
        if 0 in shape:
            raise self.damaged(f"tensor {name!r} is empty")
        if offset % alignment:
            raise self.damaged(f"tensor {name!r} is not aligned to {alignment} bytes")
        return TensorInfo(name, type_id, shape, offset)
