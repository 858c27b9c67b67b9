"""Which of a repository's files a model needs."""

import re
from collections.abc import Collection
from pathlib import Path

from dunnock.errors import InvalidPath, UnsupportedModel
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.safetensors_file import INDEX, SINGLE, read_index

_DEFAULT_TYPE = "Q4_K_M"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
_OLDER_TOKENIZERS = ("vocab.json", "merges.txt", "vocab.txt")
# sentence-transformers saves each module after the first in a folder such as 1_Pooling.
_MODULE_FILE = re.compile(r"[0-9]+_\w+/(config\.json|model\.safetensors)")


def choose_gguf(repo: str, files: Collection[str], selector: str | None) -> str | None:
    """The GGUF file (or first shard) that is meant. None means the repository as a folder."""
    ggufs = sorted(name for name in files if name.lower().endswith(".gguf"))
    models = [n for n in ggufs if "mmproj" not in n.lower() and shard_names(n)[0] == n]
    if selector is None and (SINGLE in files or INDEX in files or not models):
        return None
    if selector is None and len(models) == 1:
        return models[0]
    wanted = (selector or _DEFAULT_TYPE).lower()
    if wanted.endswith(".gguf"):
        found = [name for name in ggufs if name == selector]
        found = found or [name for name in ggufs if f"/{name.lower()}".endswith(f"/{wanted}")]
    else:
        # A whole word, so that F16 is not BF16, and Q4_K is not Q4_K_M.
        word = rf"(^|[-._/]){re.escape(wanted)}"
        last = re.compile(word + r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$")
        found = [name for name in models if last.search(name.lower())]
        found = found or [name for name in models if re.search(word + "[-./]", name.lower())]
        # Unsloth's UD-Q4_K_M is another file than the plain one beside it.
        found = [name for name in found if f"ud-{wanted}" not in name.lower()] or found
    if len(found) == 1:
        return shard_names(found[0])[0]
    problem = "several GGUF files" if found else "no GGUF file"
    choices = ", ".join(found or models)
    advice = f"; name one as {repo}:FILE, from {choices}" if choices else ""
    raise InvalidPath(f"{repo} has {problem} for {selector or _DEFAULT_TYPE!r}{advice}")


def folder_files(repo: str, files: Collection[str], folder: Path, weights: bool) -> list[str]:
    """The files of a Hugging Face folder. Shards are listed once their index is in `folder`."""
    wanted = _SETTINGS if "tokenizer.json" in files else _SETTINGS + _OLDER_TOKENIZERS
    names = [name for name in wanted if name in files]
    if "modules.json" in files:
        modules = sorted(filter(_MODULE_FILE.fullmatch, files))
        names += [name for name in modules if weights or name.endswith(".json")]
    if not weights:
        return names
    if SINGLE in files:
        return [*names, SINGLE]
    if INDEX not in files:
        raise UnsupportedModel(f"{repo} has no weights as {SINGLE}, its shards, or GGUF")
    shards = read_index(folder).values() if (folder / INDEX).exists() else ()
    return [*names, INDEX, *sorted(set(shards))]
