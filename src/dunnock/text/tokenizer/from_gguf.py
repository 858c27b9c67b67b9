"""A vocabulary from GGUF metadata alone, read as llama.cpp reads it."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.gguf_header import TEMPLATE
from dunnock.text.tokenizer import specs
from dunnock.text.tokenizer.excerpts import ScoredMerges
from dunnock.text.tokenizer.splitters import SPLITTERS
from dunnock.text.tokenizer.token_types import END_KEYS, TokenType, end_texts, repaired
from dunnock.text.tokenizer.vocabulary import STAGES, Json, Vocabulary, added_token

PREFIX = "tokenizer.ggml."
# Our own key, for what the standard ones cannot say. Another layout would need another name.
DETAILS = "tokenizer.dunnock.details_v1"

ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # misspelled in the format
    "pad_token": "padding_token_id",
    "cls_token": "cls_token_id",
    "mask_token": "mask_token_id",
}
_DEFAULT_ROLES = {
    "llama": {"unk_token": 0, "bos_token": 1, "eos_token": 2},
    "bert": {"unk_token": 100, "cls_token": 101, "sep_token": 102},
    "t5": {"eos_token": 1, "unk_token": 2},
    "gpt2": {},
    "gemma4": {},
}
# Converters give these names to Gemma's vocabulary, though it is not over bytes.
_GEMMA_SPLITTERS = ("gemma4", "granite-embed-multi-311m", "mmbert")


def read_gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    """The vocabulary that these keys describe."""
    keys = _Keys(metadata)
    kind = keys.get("model", str)
    if kind not in _DEFAULT_ROLES:
        known = ", ".join(_DEFAULT_ROLES)
        raise UnsupportedModel(f"the tokenizer model {kind!r} is not supported; these are: {known}")
    if kind in ("gpt2", "llama") and keys.get("pre", str, "") in _GEMMA_SPLITTERS:
        kind = "gemma4"
    tokens = keys.strings("tokens")
    types = keys.numbers("token_type", len(tokens), TokenType.NORMAL)
    roles = {role: token for role, token in _DEFAULT_ROLES[kind].items() if token < len(tokens)}
    for role, key in ROLE_KEYS.items():
        if (token := keys.token(key, len(tokens))) is not None:
            roles[role] = token
    if kind == "bert" and "bos_token" in roles and f"{PREFIX}cls_token_id" not in metadata:
        roles["cls_token"] = roles["bos_token"]  # as llama.cpp's converter writes it

    architecture, templates = str(metadata.get("general.architecture")), read_templates(metadata)
    is_mmbert = keys.get("pre", str, "") == "mmbert"
    if DETAILS not in metadata and kind not in ("bert", "t5"):
        types = repaired(tokens, types, roles, templates.values(), newlines=is_mmbert)
    is_added = np.isin(types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
    # Phi-3's source tokenizer drops the whitespace after its markers, which no key records.
    strips = architecture == "phi3" and kind == "llama"
    added = [
        added_token(
            token,
            tokens[token],
            {
                "special": types[token] != TokenType.USER_DEFINED
                or token == roles.get("eos_token"),
                "rstrip": strips and tokens[token] not in ("<unk>", "<s>", "<|endoftext|>"),
                "lstrip": is_mmbert and tokens[token] == "<mask>",
            },
        )
        for token in is_added.nonzero()[0].tolist()
        if tokens[token]
    ]
    pieces: list[str | None] = list(tokens)
    if kind == "bert":
        pieces = [text if is_added[i] else _wordpiece(text) for i, text in enumerate(tokens)]
    spec = _spec(keys, kind, pieces, types, roles)
    spec |= {"added_tokens": added, "post_processor": _framing(keys, kind, pieces, roles)}

    named = {role: str(pieces[token]) for role, token in roles.items()}
    texts = end_texts(kind)
    ends = {keys.token(f"{name}_token_id", len(tokens)) for name in END_KEYS}
    ends |= {roles.get("eos_token"), *(t["id"] for t in added if t["content"] in texts)}
    if DETAILS in metadata:
        details = json.loads(metadata[DETAILS])
        spec |= {key: details[key] for key in (*STAGES, "added_tokens")}
        spec["model"] |= details["model"]
        named, ends = details["roles"], set(details["end_tokens"])
    for token in (types == TokenType.UNUSED).nonzero()[0].tolist():
        pieces[token] = None
    ids = frozenset(token for token in ends if token is not None)
    return Vocabulary(spec, pieces, named, ids, templates)


def read_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates, by name."""
    return {
        key.removeprefix(TEMPLATE).removeprefix(".") or "default": source
        for key, source in metadata.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    }


def _spec(keys: "_Keys", kind: str, pieces: list[Any], types: Any, roles: dict[str, int]) -> Json:
    # Of two tokens with one text, llama.cpp encodes to the later.
    table = dict(zip(pieces, range(len(pieces)), strict=True))
    unknown = pieces[roles["unk_token"]] if "unk_token" in roles else None
    if kind == "gpt2":
        name = keys.get("pre", str, "default")
        if f"{PREFIX}pre" not in keys.metadata:
            logging.getLogger(__name__).warning(
                "this GGUF names no pre-tokenizer, so text may not split as it did in training"
            )
        if name not in SPLITTERS:
            raise UnsupportedModel(
                f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported; these are: "
                + ", ".join(sorted(SPLITTERS))
            )
        splitter = replace(
            SPLITTERS[name], nfc=keys.get("normalizer.nfc", bool, SPLITTERS[name].nfc)
        )
        return specs.byte_level(table, keys.strings("merges"), splitter)
    if kind == "bert":
        normal = [pieces[i] for i in (types == TokenType.NORMAL).nonzero()[0].tolist()]
        cased = any("A" <= piece[:1] <= "Z" for piece in normal)
        lowercase = keys.get("normalizer.lowercase", bool, not cased)
        strip_accents = keys.get("normalizer.strip_accents", bool, lowercase)
        return specs.wordpiece(table, unknown or "[UNK]", lowercase, strip_accents)
    is_gemma = str(keys.metadata.get("general.architecture")).startswith("gemma")
    prefix = keys.get("add_space_prefix", bool, kind == "llama" and not is_gemma)
    scores = keys.numbers("scores", len(pieces), 0.0).tolist()
    if kind == "t5":
        charsmap = keys.get("precompiled_charsmap", np.ndarray, np.empty(0, np.uint8)).tobytes()
        squeeze = keys.get("remove_extra_whitespaces", bool, False)
        scored = list(zip(pieces, scores, strict=True))
        return specs.unigram(scored, roles["unk_token"], charsmap, prefix, squeeze)
    merges: Iterable[Any]
    if kind == "gemma4" or (DETAILS in keys.metadata and f"{PREFIX}merges" in keys.metadata):
        merges = keys.strings("merges")
        if "".join(merges).count(" ") != len(merges):  # some pieces hold spaces
            merges = [_pair(merge) for merge in merges]
    else:
        normal = (types == TokenType.NORMAL).nonzero()[0].tolist()
        merges = ScoredMerges({pieces[i]: i for i in normal}, scores)
    splits = keys.get("pre", str, "") == "mmbert"  # each space starts a word
    if not (scheme := "always" if splits else keys.get("metaspace.prepend_scheme", str, "")):
        return specs.sentencepiece(table, merges, unknown, prefix)
    spec = specs.sentencepiece(table, merges, unknown, scheme != "never")
    return spec | {"normalizer": None, "pre_tokenizer": specs.metaspace(scheme, split=splits)}


def _framing(keys: "_Keys", kind: str, pieces: list[Any], roles: dict[str, int]) -> Json | None:
    def token(*names: str) -> list[int]:
        return [roles[name] for name in names if name in roles][:1]

    if kind == "bert":
        return specs.framing(pieces, token("cls_token"), token("sep_token"), [], 1)
    bos = SPLITTERS[keys.get("pre", str, "default")].bos if kind == "gpt2" else kind != "t5"
    # Early files of Gemma 4 say that it takes no BOS, without which it writes nonsense.
    before = token("bos_token") if keys.get("add_bos_token", bool, bos) or kind == "gemma4" else []
    after = token("eos_token") if keys.get("add_eos_token", bool, kind == "t5") else []
    between = token("sep_token") if keys.get("add_sep_token", bool, False) else []
    return specs.framing(pieces, before, after, between, 0)


def _pair(merge: str) -> tuple[str, str]:
    cut = merge.index(" ", 1)
    return merge[:cut], merge[cut + 1 :]


def _wordpiece(text: str) -> str:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
    if text.startswith(specs.SPACE):
        return text[1:]
    return text if text.startswith("[") and text.endswith("]") else f"##{text}"


class _Keys:
    """The `tokenizer.ggml.*` keys, each checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(PREFIX + key, default)
        if value is None:
            raise BadModel(f"{PREFIX}{key} is missing")
        if not isinstance(value, kind):
            raise BadModel(f"{PREFIX}{key} is a {type(value).__name__}, not a {kind.__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        if key == "merges" and PREFIX + key not in self.metadata and DETAILS in self.metadata:
            return []  # GGUF writers leave out an empty array
        strings: list[str] = self.get(key, list)
        if not set(map(type, strings)) <= {str}:
            raise BadModel(f"{PREFIX}{key} must hold strings")
        return strings

    def numbers(self, key: str, count: int, default: float) -> Any:
        values = self.get(key, np.ndarray, np.full(count, default))
        if len(values) != count:
            raise BadModel(f"{PREFIX}{key} has {len(values)} entries for {count} tokens")
        return values

    def token(self, key: str, count: int) -> int | None:
        token: int = self.get(key, int, -1)
        if token in (-1, 2**32 - 1):  # both stand for "none"
            return None
        if not 0 <= token < count:
            raise BadModel(f"{PREFIX}{key} is {token}, but there are {count} tokens")
        return token
