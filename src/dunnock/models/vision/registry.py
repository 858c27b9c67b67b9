"""From a folder or a GGUF to a tower."""

import re
from functools import partial

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.checkpoint import Checkpoint, FolderCheckpoint, GgufCheckpoint
from dunnock.formats.mmproj import may_hold_tower
from dunnock.models.blocks import Stack
from dunnock.models.loading.values import Values
from dunnock.models.loading.weights import TOWER_MODULES
from dunnock.models.network import Network
from dunnock.models.registry import shrunk
from dunnock.models.vision import folders, gemma3, gemma4, idefics3, lfm2, ollama, qwen3vl
from dunnock.models.vision.reader import PREFIX, Tensors, TowerKind, TowerReader, TowerSource
from dunnock.models.vision.tower import Tower

_ALL = (idefics3.IDEFICS3, qwen3vl.QWEN3_VL, gemma3.GEMMA3, gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED)
KINDS = {kind.name: kind for kind in (*_ALL, lfm2.LFM2)}
_IN_TOWER = re.compile(rf"(?:model\.)?(?:(?:{TOWER_MODULES})\.)+(.*)")


def read_source(checkpoint: Checkpoint) -> TowerSource | None:
    """The tower of a folder, or None if it has none; or that of a GGUF."""
    if isinstance(checkpoint, GgufCheckpoint):
        is_model = checkpoint.metadata.get("general.architecture") != "clip"
        if is_model and may_hold_tower(checkpoint):
            return ollama.tower_within(checkpoint)
        return _of_mmproj(checkpoint)
    found = {name: _IN_TOWER.fullmatch(name) for name in checkpoint.tensors}
    tensors = {match[1]: checkpoint.tensors[name] for name, match in found.items() if match}
    return _of_folder(checkpoint, tensors) if tensors else None


def build_tower(source: TowerSource, network: Network, precision: str = "auto") -> Tower:
    """The tower, checked against its language model. Four bits would cost it too much accuracy."""
    kind = KINDS[source.kind]
    tower = kind.build(TowerReader(source, partial(shrunk, precision.replace("q4_0", "q8_0"))))
    taps = network.body.deepstack if isinstance(network.body, Stack) else 0
    widths = network.width, network.width * (1 + taps)
    if network.family not in kind.families or (tower.stages[-1][1].width, tower.width) != widths:
        raise BadModel(
            f"{source.name} is for a {kind.families[0]} model that takes {tower.width} values a "
            f"token, and this is a {network.family} model that takes {widths[1]}"
        )
    if tower.filler >= network.vocabulary:
        raise BadModel(f"{source.name}: its padding token is outside the vocabulary")
    return tower


def _of_mmproj(checkpoint: GgufCheckpoint) -> TowerSource:
    metadata, name = checkpoint.metadata, checkpoint.name
    key = f"{PREFIX}projector_type"
    key = key if key in metadata else "clip.projector_type"
    if key not in metadata:
        raise BadModel(f"{name} is no mmproj file: it has no {key}")
    kind = Values(name, {key: metadata[key]}).choice(key, KINDS)
    keys = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
    own = {n: t for n, t in checkpoint.tensors.items() if not n.startswith(("a.", "mm.a."))}
    return TowerSource(name, kind, keys, own)


def _of_folder(checkpoint: FolderCheckpoint, tensors: Tensors) -> TowerSource:
    config = Values(f"{checkpoint.name}: config.json", checkpoint.json("config.json") or {})
    kinds = (kind for kind in KINDS.values() if config.get("model_type") in kind.model_types)
    if (kind := next(kinds, None)) is None:
        raise UnsupportedModel(f"the vision tower of {config.get('model_type')} is not supported")
    newer = Values(checkpoint.name, checkpoint.json("processor_config.json") or {})
    settings = newer.table("image_processor") or checkpoint.json("preprocessor_config.json") or {}
    processor = Values(f"{checkpoint.name}: the image processor", settings)
    keys = kind.translate(config, folders.table(config, "vision_config"), processor)
    keys["projection_dim"] = folders.table(config, "text_config").count("hidden_size", 2304)
    renamed = {_gguf_name(name, kind): tensor for name, tensor in tensors.items()}
    renamed = {name: tensor for name, tensor in renamed.items() if not name.startswith(".")}
    kind.rearrange(renamed, keys)
    return TowerSource(checkpoint.name, kind.name, keys, renamed)


def _gguf_name(name: str, kind: TowerKind) -> str:
    for pattern, own in kind.names.items():
        if match := re.match(rf"{pattern}(?=\.|$)", name):
            return match.expand(own) + name[match.end() :]
    return name
