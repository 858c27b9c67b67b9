"""A vocabulary from a Hugging Face folder, read as transformers reads it."""

from dataclasses import replace
from typing import Any

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.checkpoint import FolderCheckpoint
from dunnock.text.tokenizer import specs
from dunnock.text.tokenizer.splitters import SPLITTERS
from dunnock.text.tokenizer.vocabulary import STAGES, Json, Vocabulary, added_token, steps

MAX_TOKENS = 1 << 22

_BERT_ROLES = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}
_END_OF_TEXT = "<|endoftext|>"
_WORDPIECE_FAMILIES = ("bert", "distilbert", "electra")
_PREFIX_FAMILIES = ("gpt2", "roberta", "qwen2")


def read_folder_vocabulary(checkpoint: FolderCheckpoint) -> Vocabulary:
    """The vocabulary in tokenizer.json, or else in the older vocab.txt or vocab.json."""
    config = checkpoint.json("config.json") or {}
    settings = checkpoint.json("tokenizer_config.json") or {}
    older_ids: Json = {}
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older files
        settings = settings | (checkpoint.json("special_tokens_map.json") or {})
        older_ids = checkpoint.json("added_tokens.json") or {}
    family = settings.get("tokenizer_class") or config.get("model_type") or ""
    family = family.lower().removesuffix("fast").removesuffix("tokenizer")
    roles = _roles(family, settings)
    newer = checkpoint.json("tokenizer.json")
    document = _older_spec(checkpoint, family, settings, roles) if newer is None else newer
    model = dict(document["model"])
    scored = isinstance(model["vocab"], list)  # Unigram lists (piece, score) in the order of ids
    table: Json = (
        {row[0]: i for i, row in enumerate(model["vocab"])} if scored else dict(model["vocab"])
    )

    special = _special(settings, roles)
    entries: Json = {t: {"id": i, "normalized": t not in special} for t, i in older_ids.items()}
    entries |= {entry["content"]: entry for entry in document.get("added_tokens") or ()}
    for token, entry in (settings.get("added_tokens_decoder") or {}).items():
        entries[entry["content"]] = entries.get(entry["content"], {"id": int(token)}) | entry
    for content in special:
        if content in entries or content in table:
            entries[content] = entries.get(content, {}) | {"special": True}
    table |= {content: entry["id"] for content, entry in entries.items() if content not in table}
    added = [added_token(table[content], content, entry) for content, entry in entries.items()]
    if not scored:
        model["vocab"] = table
    if model.get("dropout"):
        raise UnsupportedModel("BPE dropout is not supported: it splits a text at random")
    spec = {stage: document.get(stage) for stage in STAGES}
    spec |= {"model": model, "added_tokens": sorted(added, key=lambda entry: entry["id"])}
    _override_steps(spec, family, settings)
    if (checkpoint.json("sentence_bert_config.json") or {}).get("do_lower_case"):
        normalizers = [{"type": "Lowercase"}, *steps(spec["normalizer"])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}

    if not table or min(table.values()) < 0 or max(table.values()) >= MAX_TOKENS:
        raise BadModel(f"token ids must run from 0 to at most {MAX_TOKENS - 1}")
    pieces: list[str | None] = [None] * (max(table.values()) + 1)
    for piece, token in table.items():
        pieces[token] = piece
    if newer is None and family in _WORDPIECE_FAMILIES:
        cls, sep = table[roles["cls_token"]], table[roles["sep_token"]]
        spec["post_processor"] = specs.framing(pieces, [cls], [sep], [], 1)

    ends = {table[roles["eos_token"]]} if roles.get("eos_token") in table else set()
    generation = checkpoint.json("generation_config.json") or {}
    for source in (config, config.get("text_config") or {}, generation):
        ends |= _end_ids(source.get("eos_token_id"))
    roles = {role: content for role, content in roles.items() if content in table}
    return Vocabulary(spec, pieces, roles, frozenset(ends), read_templates(checkpoint))


def _end_ids(named: Any) -> set[int]:
    tokens = [] if named is None else named if isinstance(named, list) else [named]
    for token in tokens:
        if type(token) not in (int, float) or token % 1:
            raise BadModel(f"eos_token_id must be a token id or a list of them, not {token!r}")
    return set(map(int, tokens))


def _override_steps(spec: Json, family: str, settings: Json) -> None:
    """For these classes, transformers lets tokenizer_config.json win over tokenizer.json."""

    def flag(key: str, default: bool | None) -> bool | None:
        if not isinstance(value := settings.get(key), bool | None):
            raise BadModel(f"{key} in tokenizer_config.json must be true or false, not {value!r}")
        return default if value is None else value

    for step in (*steps(spec["normalizer"]), *steps(spec["pre_tokenizer"])):
        if step["type"] == "BertNormalizer" and family in (*_WORDPIECE_FAMILIES, "mpnet"):
            step["lowercase"] = flag("do_lower_case", True)
            step["strip_accents"] = flag("strip_accents", None)
            step["handle_chinese_chars"] = flag("tokenize_chinese_chars", True)
        elif step["type"] == "ByteLevel" and family in _PREFIX_FAMILIES:
            step["add_prefix_space"] = flag("add_prefix_space", False)


def _special(settings: Json, roles: dict[str, str]) -> list[Any]:
    """The texts of the tokens that the settings call special. transformers 5 renamed the list."""
    lists = map(settings.get, ("additional_special_tokens", "extra_special_tokens"))
    others = (_content(token) for each in lists if isinstance(each, list) for token in each)
    return [*roles.values(), *others]


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _roles(family: str, settings: Json) -> dict[str, str]:
    defaults = {
        **dict.fromkeys(_WORDPIECE_FAMILIES, _BERT_ROLES),
        "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
        "qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
        "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    }.get(family, {})
    extras = settings.get("extra_special_tokens")
    named = defaults | settings | (extras if isinstance(extras, dict) else {})
    contents = {role: _content(token) for role, token in named.items() if role.endswith("_token")}
    return {role: content for role, content in contents.items() if isinstance(content, str)}


def _older_spec(
    checkpoint: FolderCheckpoint, family: str, settings: Json, roles: dict[str, str]
) -> Json:
    if family in _WORDPIECE_FAMILIES and (words := checkpoint.text("vocab.txt")):
        ids = {word: token for token, word in enumerate(_lines(words))}
        return specs.wordpiece(ids, roles["unk_token"], lowercase=True, strip_accents=None)
    name = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}.get(family)
    plain = not any(map(settings.get, ("add_prefix_space", "add_bos_token", "add_eos_token")))
    table, merges = checkpoint.json("vocab.json"), checkpoint.text("merges.txt")
    if name and plain and table and merges:
        pairs = [line for line in _lines(merges) if line and not line.startswith("#version")]
        return specs.byte_level(table, pairs, SPLITTERS[name])
    raise UnsupportedModel(
        "there is no tokenizer.json, nor the vocab.txt of BERT or the vocab.json and "
        "merges.txt of GPT-2 or Qwen. transformers writes one from other files, such as "
        "tokenizer.model: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
    )


def _lines(text: str) -> list[str]:
    # Not splitlines(): a token may be one of Unicode's other line separators.
    return text.rstrip("\n").split("\n")


def read_templates(checkpoint: FolderCheckpoint) -> dict[str, str]:
    """By name. An adapter's templates replace all of its base's, whichever files hold them."""
    if adapter := checkpoint.adapter:
        own = read_templates(FolderCheckpoint(adapter.name, {}, adapter.path))
        return own or read_templates(replace(checkpoint, adapter=None))
    files = {
        "default": checkpoint.text("chat_template.jinja"),
        "tool_use": checkpoint.text("additional_chat_templates/tool_use.jinja"),
    }
    found = (
        {name: source for name, source in files.items() if source}
        or (checkpoint.json("tokenizer_config.json") or {}).get("chat_template")
        or (checkpoint.json("chat_template.json") or {}).get("chat_template")
        or {}
    )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found)
