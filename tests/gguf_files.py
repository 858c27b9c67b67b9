"""GGUF files assembled byte by byte, so that tests can also make damaged ones."""

import struct

import numpy as np

from dunnock.errors import ModelLoaderError
from dunnock.formats.checkpoint import open_checkpoint

_CODES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}


def string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def value(item):
    """A type code and a value. Bytes are taken as both, already packed."""
    if isinstance(item, bytes):
        return item
    if isinstance(item, str):
        return struct.pack("<I", 8) + string(item)
    if isinstance(item, np.ndarray):  # llama.cpp takes some arrays only as signed integers
        if item.dtype.kind == "f":
            return value(item.tolist())
        return struct.pack("<IIQ", 9, 5, len(item)) + item.astype("<i4").tobytes()
    if isinstance(item, list):
        items = [value(one) for one in item]
        start = struct.pack("<I4sQ", 9, items[0][:4], len(items))
        return start + b"".join(one[4:] for one in items)
    code, letter = _CODES[type(item)]
    return struct.pack(f"<I{letter}", code, item)


def write(path, metadata=(), tensors=(), *, version=3, offsets=None):
    """`tensors` maps a name to a float32 array, or to (type id, shape, bytes)."""
    metadata, tensors = dict(metadata), dict(tensors)
    types = metadata.get("tokenizer.ggml.token_type")
    if isinstance(types, list) and all(type(each) is int for each in types):
        metadata["tokenizer.ggml.token_type"] = np.array(types)
    alignment = metadata.get("general.alignment") or 32
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    header += b"".join(string(key) + value(item) for key, item in metadata.items())
    data = b""
    for name, tensor in tensors.items():
        if isinstance(tensor, np.ndarray):
            tensor = 0, tensor.shape, tensor.astype(np.float32).tobytes()
        type_id, shape, content = tensor
        offset = (offsets or {}).get(name, len(data))
        layout = f"<I{len(shape)}QIQ"
        header += string(name) + struct.pack(layout, len(shape), *shape[::-1], type_id, offset)
        data += content + bytes(-len(content) % alignment)
    path.write_bytes(header + bytes(-len(header) % alignment) + data)
    return path


def write_split(folder, stem, metadata, tensors, count):
    names, paths = list(tensors), []
    for index in range(count):
        keys = {"split.no": index, "split.count": count, "split.tensors.count": len(names)}
        path = folder / f"{stem}-{index + 1:05}-of-{count:05}.gguf"
        part = {name: tensors[name] for name in names[index::count]}
        paths.append(write(path, keys if index else keys | metadata, part))
    return paths


def assert_survives_fuzzing(source, path, span):
    """However `path` is damaged, `source` gives a typed error or tensors that the file holds."""
    refused = 0
    for data in _mutations(path.read_bytes(), span, 2000):
        path.write_bytes(data)
        try:
            checkpoint = open_checkpoint(source)
        except ModelLoaderError:
            refused += 1
        else:
            for tensor in checkpoint.tensors.values():
                assert tensor.read(0, tensor.rows).size == tensor.nbytes <= len(data)
    assert 500 < refused < 2000


def _mutations(data, span, count):
    """Copies of `data` that are cut short, or damaged within their first `span` bytes."""
    random = np.random.default_rng(0)
    extremes = [b"\xff" * 8, b"\xff\xff\xff\x7f", bytes(4), b"\x09\0\0\0", b"\x2a\0\0\0", b"-1"]
    for _ in range(count):
        at, way = int(random.integers(span)), random.integers(4)
        if way == 0:
            yield data[: random.integers(len(data))]
            continue
        patch = extremes[random.integers(len(extremes))] if way == 1 else random.bytes(1)
        yield data[:at] + patch + data[at + len(patch) :]
