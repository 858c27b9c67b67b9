"""A model's vision tower as an mmproj file, which llama.cpp reads too."""

import logging
import re
from pathlib import Path

import gguf
import numpy as np

from dunnock.core.vision import find_tower
from dunnock.errors import ModelLoaderError
from dunnock.export.metadata import add_keys
from dunnock.formats.checkpoint import Checkpoint
from dunnock.formats.mmproj import fetch_for_images, on_hub
from dunnock.models.registry import build_network
from dunnock.models.vision.reader import PREFIX, TowerSource
from dunnock.models.vision.registry import build_tower

_FLOAT_TYPES = {"F32": 0, "F16": 1, "BF16": 32}  # with llama.cpp's numbers for such files
_Q8_0_FILE = 7
# llama.cpp reads all else as floats. Gemma 3 stores its `input_projection` transposed.
_MATRIX = re.compile(r"(v\.(blk|deepstack)\.\d+\.\w+|mm\.(\d|model\.fc))\.weight")


def mmproj_path(out: Path) -> Path:
    return out.with_name(f"mmproj-{out.name.removesuffix('.gguf')}.gguf")


def tower_to_write(checkpoint: Checkpoint) -> tuple[TowerSource, Checkpoint] | None:
    """The model's tower and the files that hold it. A model is still of use without one."""
    try:
        fetch_for_images(on_hub(checkpoint.name), checkpoint.path)
        if found := find_tower(checkpoint, None):
            build_tower(found[0], build_network(checkpoint))
    except ModelLoaderError as error:
        logging.getLogger(__name__).warning("No mmproj file is written: %s", error)
        return None
    return found


def mmproj_header(source: TowerSource, wanted: str) -> tuple[gguf.GGUFWriter, dict[str, str]]:
    """A writer with the file's keys, and each tensor's type. A tower keeps at least 8 bits."""
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    writer.add_file_type(_FLOAT_TYPES.get(wanted, _Q8_0_FILE))
    keys = {"has_vision_encoder": True, "projector_type": source.kind, "use_gelu": True}
    add_keys(writer, {f"clip.{key}": value for key, value in keys.items()})
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in source.keys.items()}
    add_keys(writer, {PREFIX + key: value for key, value in plain.items() if value != []})
    kinds = dict.fromkeys(source.tensors, "F32")
    for name, tensor in source.tensors.items():
        if _MATRIX.fullmatch(name) and len(tensor.shape) == 2:
            smallest = "F16" if tensor.columns % 32 else "Q8_0"
            kinds[name] = wanted if wanted in _FLOAT_TYPES else smallest
    return writer, kinds
