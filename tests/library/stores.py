"""An Ollama store and a Hugging Face cache, laid out as those programs write them."""

import hashlib
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from dunnock.export.quantize import write_gguf
from dunnock.formats import quants
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files
from tests.contexts import tiny_folder


def add_to_ollama(store, name, **layers):
    """A layer is bytes, text or JSON data. `name` is HOST/OWNER/MODEL/TAG, or its end."""
    listed = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        data = data if isinstance(data, bytes) else data.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)})
    parts = ["registry.ollama.ai", "library"][: 3 - name.count("/")] + name.split("/")
    path = store.joinpath("manifests", *parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return path


def rewritten(source, path, keys=lambda metadata: metadata, name=lambda name: name):
    """A GGUF's bytes, with other keys and names."""
    checkpoint = open_checkpoint(source)
    tensors = {
        name(own): (quants.type_id(each.kind), each.shape, each.read(0, each.rows).tobytes())
        for own, each in checkpoint.tensors.items()
    }
    return gguf_files.write(path, keys(dict(checkpoint.metadata)), tensors).read_bytes()


@cache
def tiny_gguf(kind="F32", has_template=True, seed=0):

    def keys(metadata):
        return {k: v for k, v in metadata.items() if has_template or "chat_template" not in k}

    with TemporaryDirectory() as folder:
        write_gguf(tiny_folder(seed), first := Path(folder, "first.gguf"), kind)
        return rewritten(first, Path(folder, "second.gguf"), keys)


def folder_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
