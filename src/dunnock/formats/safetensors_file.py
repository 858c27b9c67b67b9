"""The tensors of a Hugging Face folder, in one safetensors file or in shards."""

from pathlib import Path, PureWindowsPath
from typing import Any

from dunnock.errors import BadModel, InvalidPath, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.files import MAX_HEADER_BYTES, File, Opener, parse_json, read_text
from dunnock.formats.tensor import Tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
HOW_TO_CONVERT = (
    "Use a GGUF of the model, or have transformers save it as safetensors: "
    "from_pretrained(MODEL).save_pretrained(FOLDER), for its class and for its tokenizer"
)
_MAX_AXES = 8


def stays_inside(name: str) -> bool:
    """Whether `folder / name` is inside `folder`, on any system."""
    path = PureWindowsPath(name)  # it knows both separators, and drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts and name.isprintable()


def read_index(folder: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    path = folder / INDEX
    shards = parse_json(read_text(path), path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise BadModel(f"{path} has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or not stays_inside(shard):
            raise BadModel(f"{path} names the shard {shard!r:.200}, which is outside its folder")
    return shards


def read_folder(folder: Path, opener: Opener = File) -> dict[str, Tensor]:
    if (folder / SINGLE).exists():
        return read_file(folder / SINGLE, opener)
    if not (folder / INDEX).exists():
        if pickled := next(folder.glob("pytorch_model*.bin"), None):
            raise UnsupportedModel(f"{pickled} is a pickle, which can run code. {HOW_TO_CONVERT}")
        if gguf := min(folder.glob("*.gguf"), default=None):
            raise InvalidPath(f"{folder} is a folder of GGUF files; name one, such as {gguf}")
        raise BadModel(f"{folder} has no weights: neither {SINGLE} nor {INDEX}")
    return read_shards(folder, opener)


def read_shards(folder: Path, opener: Opener) -> dict[str, Tensor]:
    index = read_index(folder)
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(index.values())):
        try:
            own = read_file(folder / shard, opener)
        except InvalidPath as error:
            raise BadModel(f"a shard that {INDEX} lists is missing: {folder / shard}") from error
        for name, tensor in own.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise BadModel(f"{folder / shard} repeats tensor {name!r}")
    for name, shard in index.items():
        if name not in tensors:
            raise BadModel(f"{folder / shard} lacks tensor {name!r}, which {INDEX} lists")
    return tensors


def read_file(path: Path, opener: Opener = File) -> dict[str, Tensor]:
    file = opener(path)
    path = file.path
    start = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
    if start > MAX_HEADER_BYTES:
        raise BadModel(f"{path} is damaged or not safetensors: it claims a {start:,}-byte header")
    file.require(start, "its header")
    header = parse_json(file.read(8, start - 8).tobytes(), f"the header of {path}")
    header.pop("__metadata__", None)
    tensors, end = {}, 0
    for first, last, name, kind, shape in sorted(_entry(path, *item) for item in header.items()):
        if first < end:
            raise BadModel(f"{path}: tensor {name!r} overlaps the tensor before it")
        tensors[name], end = file.tensor(name, kind, shape, start + first), last
        if tensors[name].nbytes != last - first:
            raise BadModel(f"{path}: the size of tensor {name!r} does not match its shape")
    return tensors


def _entry(path: Path, name: str, fields: Any) -> tuple[int, int, str, str, tuple[int, ...]]:
    match fields:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [first, last]}:
            are_sizes = all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, first, last))
            if are_sizes and len(shape) <= _MAX_AXES:
                if kind not in quants.SAFETENSORS_KINDS:
                    raise UnsupportedModel(
                        f"{path}: tensor {name!r} has type {kind!r}, which is not supported"
                    )
                return first, last, name, kind, tuple(shape) or (1,)
    raise BadModel(f"{path}: the entry of tensor {name!r} is damaged")
