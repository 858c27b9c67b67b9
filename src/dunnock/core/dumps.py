"""The stored form of one sequence. Every later release must read versions 1 and 2.

| Bytes | Holds, little-endian |
| --- | --- |
| 8 | `DNCKDUMP` |
| 4 | the version |
| 32 | the model's identity |
| 8 | the KV type in ASCII, padded with zeros |
| 4 | the number of tokens |
| 4 a token | its id |
| some | for each of the network's caches, [keys and values, tokens, KV heads, head size] |
| the rest | unless there are no tokens, each of its states, as `Executor.read_state` gives them |
| 32 | the SHA-256 of all before |

Version 2 is for quantized keys and values that were rotated, as `kv_blocks` describes. Every other
dump is written as version 1.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np

from dunnock.errors import InvalidRequest

_MAGIC = b"DNCKDUMP"
_PLAIN, _ROTATED = 1, 2  # versions
_HEADER = struct.Struct("<8sI32s8sI")
_CHECKSUM_BYTES = 32


def pack(
    identity: bytes, kv_type: str, tokens: Sequence[int], state: bytes, is_rotated: bool
) -> bytes:
    version = _ROTATED if is_rotated else _PLAIN
    header = _HEADER.pack(_MAGIC, version, identity, kv_type.encode(), len(tokens))
    front = header + np.array(tokens, "<u4").tobytes()
    checksum = hashlib.sha256(front)
    checksum.update(state)
    return b"".join([front, state, checksum.digest()])


def unpack(data: object, identity: bytes, kv_type: str) -> tuple[list[int], memoryview, bool]:
    """A dump's ids and state, whose values are still unchecked, and whether it is rotated."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidRequest(f"a dump is bytes, not {type(data).__name__}")
    view = memoryview(bytes(data))  # a caller's buffer could change after it is checked
    if view[: len(_MAGIC)] != _MAGIC:
        raise InvalidRequest("these bytes are not a dump of a sequence")
    if len(view) < _HEADER.size + _CHECKSUM_BYTES:
        raise InvalidRequest("the dump is cut off")
    _, version, its_identity, its_type, count = _HEADER.unpack_from(view)
    if version not in (_PLAIN, _ROTATED):
        raise InvalidRequest(f"the dump has format version {version}; this release reads 1 and 2")
    body = view[:-_CHECKSUM_BYTES]
    end = _HEADER.size + 4 * count
    if hashlib.sha256(body).digest() != view[-_CHECKSUM_BYTES:] or end > len(body):
        raise InvalidRequest("the dump is damaged or cut off")
    if its_identity != identity:
        raise InvalidRequest(
            "the dump is of another model, or of this one at another precision "
            "or with the RoPE factors of another max_model_len"
        )
    if (its_type := its_type.rstrip(b"\0").decode("latin-1")) != kv_type:
        raise InvalidRequest(f"the dump has kv_type {its_type!r}, and this context has {kv_type!r}")
    return np.frombuffer(body[_HEADER.size : end], "<u4").tolist(), body[end:], version == _ROTATED
