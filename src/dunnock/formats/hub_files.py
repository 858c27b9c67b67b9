"""Which of a repository's files a model needs."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from dunnock.errors import InvalidPath, UnsupportedModel
from dunnock.formats.adapters import HOW_TO_RESAVE, PEFT_CONFIG, PEFT_PICKLE, PEFT_WEIGHTS
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.safetensors_file import HOW_TO_CONVERT, INDEX, SINGLE, read_index

# If no type is named, the first of these that a repository has is taken. llama.cpp tries two.
_DEFAULT_TYPES: tuple[str, ...] = ("Q4_K_M", "Q8_0", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K")
_DEFAULT_TYPES += ("PQ2_0", "PTQ1_0", "BF16", "F16", "F32")
# Beside its models, a repository may hold projectors for images, draft heads and importance
# matrices. A whole model may have such a word in its name too, to say what it was made with.
_NO_MODEL = re.compile(r"(?i:mmproj)|(^|/)(mtp|dflash|eagle3|dspark)[-_.][^/]*$")
_LIKELY_DRAFT = re.compile(r"(^|[-_./])(mtp|(?i:dflash|eagle3|dspark))[-_./]|(^|/)MTP/")
_SECOND_CHOICE = re.compile(r"(^|[-_./])mtp[-_./]", re.IGNORECASE)
_TYPE = re.compile(r"(^|[-_./])([it]?q[1-8]_\w+|b?f16|f32|(mx|nv)fp4\w*)[-_./]", re.IGNORECASE)
_SETTINGS = (
    "config.json",
    PEFT_CONFIG,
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
    """The GGUF file (or first shard) that is meant. None means the repository as a folder.

    The selector `PEFT_CONFIG` asks for an adapter: PEFT's if there is one, or else a GGUF.
    """
    if selector == PEFT_CONFIG:
        return None if PEFT_CONFIG in files else choose_gguf(repo, files, None)
    ggufs = sorted(name for name in files if name.lower().endswith(".gguf"))
    models = gguf_models(ggufs)
    if selector is None and (SINGLE in files or INDEX in files or not models):
        return None
    if selector is None:
        models = _unless(_SECOND_CHOICE.search, models)
        choices = (_of_type(models, kind) for kind in _DEFAULT_TYPES)
        found = next(filter(None, choices), None) or _prefer_unsharded(models)
    elif selector.lower().endswith(".gguf"):
        found = [name for name in ggufs if name == selector]
        found = found or [n for n in ggufs if f"/{n.lower()}".endswith(f"/{selector.lower()}")]
    else:
        found = _of_type(models, selector)
    if len(found) == 1:
        return shard_names(found[0])[0]
    problem = "several GGUF files" if found else "no GGUF file"
    wanted = "" if selector is None else f" for {selector!r}"
    listed = ", ".join(found or models)
    advice = f"; name one as {repo}:FILE, from {listed}" if listed else ""
    raise InvalidPath(f"{repo} has {problem}{wanted}{advice}")


def gguf_models(files: Collection[str]) -> list[str]:
    """The files that hold a model, or its first shard."""
    ggufs = sorted(name for name in files if name.lower().endswith(".gguf"))
    firsts = [name for name in ggufs if shard_names(name)[0] == name]
    models = [name for name in firsts if not (_NO_MODEL.search(name) or _is_imatrix(name))]
    return _unless(_LIKELY_DRAFT.search, models)


def type_in(name: str) -> str:
    """The type that a GGUF's name gives, as a selector, or else nothing."""
    found = list(_TYPE.finditer(name))[-1:]
    return "".join(
        "UD-" * name[: each.start(2)].upper().endswith("UD-") + each[2] for each in found
    )


def _is_imatrix(name: str) -> bool:
    return "imatrix" in _unsharded_name(name) and not _TYPE.search(name)


def _of_type(models: list[str], kind: str) -> list[str]:
    # The type must match as a whole word, so that F16 is not BF16, and Q4_K is not Q4_K_M.
    word = rf"(^|[-._/]){re.escape(kind.lower())}"
    found = [name for name in models if re.search(word + "[-./]", name.lower())]
    found = _unless(_SECOND_CHOICE.search, found)
    found = _unless(lambda name: "imatrix" in _unsharded_name(name), found)
    found = _unless(lambda name: not re.search(word + r"\.gguf$", _unsharded_name(name)), found)
    # Unsloth's UD-Q4_K_M is another file than the plain one beside it.
    return _prefer_unsharded(_unless(lambda name: f"ud-{kind}".lower() in name.lower(), found))


def _prefer_unsharded(names: list[str]) -> list[str]:
    """The names, less the shards of any model that is also there as one file."""
    unsharded = {_unsharded_name(name) for name in names if len(shard_names(name)) == 1}
    return [n for n in names if len(shard_names(n)) == 1 or _unsharded_name(n) not in unsharded]


def _unsharded_name(name: str) -> str:
    return re.sub(r"^.*/|-[0-9]{5}-of-[0-9]{5}", "", name.lower())


def _unless(is_unwanted: Callable[[str], object], names: list[str]) -> list[str]:
    """The names that are not unwanted, or all of them if that would leave none."""
    return [name for name in names if not is_unwanted(name)] or names


def is_setting(name: str) -> bool:
    """Whether a file that a model needs is one of the small ones around its weights."""
    return name in (*_SETTINGS, *_OLDER_TOKENIZERS, INDEX) or bool(_MODULE_FILE.fullmatch(name))


def is_pickled(files: Collection[str]) -> bool:
    """Whether PyTorch's own format is the only one that the repository has its weights in."""
    has_others = any(name in (SINGLE, INDEX) or name.lower().endswith(".gguf") for name in files)
    return not has_others and any(name.startswith("pytorch_model") for name in files)


def adapter_files(repo: str, files: Collection[str]) -> list[str]:
    if PEFT_CONFIG in files and PEFT_WEIGHTS in files:
        return [PEFT_CONFIG, PEFT_WEIGHTS]
    if PEFT_PICKLE in files:
        why = f"{repo} has its adapter only in a pickle, which can run code. {HOW_TO_RESAVE}"
        raise UnsupportedModel(why)
    raise InvalidPath(f"{repo} has no adapter: that takes {PEFT_CONFIG} and {PEFT_WEIGHTS}")


def folder_files(repo: str, files: Collection[str], folder: Path, weights: bool) -> list[str]:
    """The files of a Hugging Face folder. Shards are listed once their index is in `folder`."""
    wanted = _SETTINGS if "tokenizer.json" in files else _SETTINGS + _OLDER_TOKENIZERS
    names = [name for name in wanted if name in files]
    if "modules.json" in files:
        modules = sorted(filter(_MODULE_FILE.fullmatch, files))
        names += [name for name in modules if weights or name.endswith(".json")]
    if not weights:
        return names
    if PEFT_CONFIG in files:
        names += adapter_files(repo, files)[1:]
        if SINGLE not in files and INDEX not in files:
            return names
    if SINGLE in files:
        return [*names, SINGLE]
    if is_pickled(files):
        raise UnsupportedModel(
            f"{repo} has its weights only in a pickle, which can run code, and the Hub shows no "
            f"conversion of this commit. If a pull request adds safetensors, name it as in "
            f"{repo}@refs/pr/7. {HOW_TO_CONVERT}"
        )
    if INDEX not in files:
        raise UnsupportedModel(f"{repo} has no weights as {SINGLE}, its shards, or GGUF")
    shards = read_index(folder).values() if (folder / INDEX).exists() else ()
    return [*names, INDEX, *sorted(set(shards))]
