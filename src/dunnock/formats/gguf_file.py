"""The tensors of a GGUF file, whole or split into shards."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dunnock.errors import BadModel, InvalidPath, UnsupportedModel
from dunnock.formats import quants, ternary
from dunnock.formats.files import File, Opener
from dunnock.formats.gguf_header import Header, read_header
from dunnock.formats.tensor import Tensor

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def shard_names(name: str) -> list[str]:
    """The names of all files in the set that `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_headers(path: Path, opener: Opener = File, *, first_only: bool = False) -> list[Header]:
    """The headers of the set that `path` belongs to. The first one holds the metadata."""
    given = read_header(opener(path))
    count = _split_value(given, "count", 1)
    if count <= 1:
        return [given]
    names = shard_names(path.name)
    if len(names) != count:
        raise BadModel(
            f"{path} is one of {count} shards, but the others cannot be found: "
            f"the names must end as in -00001-of-{count:05}.gguf"
        )
    headers = []
    for index, name in enumerate(names[:1] if first_only else names):
        shard = path.with_name(name)
        try:
            header = given if name == path.name else read_header(opener(shard))
        except InvalidPath:
            raise BadModel(f"shard {index + 1} of {count} is missing: {shard}") from None
        if (_split_value(header, "no", 0), _split_value(header, "count", 1)) != (index, count):
            raise BadModel(f"{shard} is not shard {index + 1} of {count}, as its name says")
        headers.append(header)
    return headers


def read_tensors(headers: Sequence[Header]) -> dict[str, Tensor]:
    first = headers[0]
    tensors: dict[str, Tensor] = {}
    for header in headers:
        for tensor in _tensors(header):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise BadModel(f"{header.file.path} repeats tensor {tensor.name!r}")
    expected = _split_value(first, "tensors.count", 0)
    if len(headers) > 1 and expected not in (0, len(tensors)):
        raise BadModel(
            f"{first.file.path} expects {expected} tensors, but its shards hold {len(tensors)}"
        )
    return tensors


def _split_value(header: Header, key: str, default: int) -> int:
    value = header.metadata.get(f"split.{key}", default)
    if type(value) is not int:
        raise BadModel(f"{header.file.path} is damaged: split.{key} is not an integer")
    return value


def _tensors(header: Header) -> Iterator[Tensor]:
    kinds = quants.GGUF_KINDS
    if any(entry.type_id == ternary.TYPE_ID for entry in header.entries):
        kinds = kinds | {ternary.TYPE_ID: ternary.kind_in(header)}
    end = 0
    for entry in header.entries:
        where = f"{header.file.path}: tensor {entry.name!r}"
        if entry.type_id not in kinds:
            raise UnsupportedModel(f"{where} has type {entry.type_id}, which is not supported")
        kind = kinds[entry.type_id]
        if entry.shape[-1] % quants.block_size(kind)[0]:
            raise BadModel(f"{where} has rows of {entry.shape[-1]}, not of whole {kind} blocks")
        if entry.offset < end:
            raise BadModel(f"{where} overlaps the tensor before it")
        tensor = header.file.tensor(entry.name, kind, entry.shape, entry.offset)
        end = entry.offset + tensor.nbytes
        yield tensor
