"""A folder's tokenizer as the keys of a GGUF, for llama.cpp and for dunnock."""

import base64
import json
from typing import Any

import numpy as np

from dunnock.errors import UnsupportedModel
from dunnock.formats.checkpoint import FolderCheckpoint
from dunnock.formats.gguf_header import TEMPLATE
from dunnock.text.tokenizer.detokenizer import BYTE_PIECE
from dunnock.text.tokenizer.framing import read_frame
from dunnock.text.tokenizer.from_gguf import DETAILS, PREFIX, ROLE_KEYS
from dunnock.text.tokenizer.specs import SPACE
from dunnock.text.tokenizer.splitters import GPT2, SPLITTERS
from dunnock.text.tokenizer.token_types import TokenType
from dunnock.text.tokenizer.tokenizer import Tokenizer, reading_vocabulary
from dunnock.text.tokenizer.vocabulary import (
    HARMONY_MARKERS,
    STAGES,
    Json,
    Vocabulary,
    frame,
    steps,
)

_NEVER_MERGED = -1e9


def vocabulary_keys(checkpoint: FolderCheckpoint, size: int) -> Json:
    """All `tokenizer.*` keys, with exactly `size` tokens: the rows of the network's table."""
    with reading_vocabulary(checkpoint) as vocabulary:
        return _keys(vocabulary, size, Tokenizer(vocabulary, size))


def _keys(vocabulary: Vocabulary, size: int, tokenizer: Tokenizer) -> Json:
    spec, model = vocabulary.spec, vocabulary.spec["model"]
    # An added token with no row in the network, such as a multimodal model's image, is left out.
    added = [entry for entry in spec["added_tokens"] if entry["id"] < size]
    beyond = {entry["id"] for entry in spec["added_tokens"]}.issuperset(
        range(size, len(vocabulary.pieces))
    )
    pieces = vocabulary.pieces[:size] if beyond else vocabulary.pieces
    if len(pieces) > size:
        raise _cannot_express(f"{len(pieces)} tokens for a network that has {size}")
    pieces = [*pieces, *[None] * (size - len(pieces))]
    tokens = [f"[PAD{i}]" if piece is None else piece for i, piece in enumerate(pieces)]
    types = np.array(
        [TokenType.UNUSED if p is None else TokenType.NORMAL for p in pieces], np.int32
    )
    for entry in added:
        types[entry["id"]] = TokenType.CONTROL if entry["special"] else TokenType.USER_DEFINED
    table = {token: index for index, token in enumerate(tokens)}

    if "unk_id" in model:
        keys = _unigram(spec, len(tokens))
    elif "max_input_chars_per_word" in model:
        keys = _wordpiece(spec, tokens, types)
    elif "merges" not in model:
        raise _cannot_express(f"the tokenizer model {model.get('type')}")
    elif model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _cannot_express("BPE with marks for the start or end of a word")
    elif any(step["type"] == "ByteLevel" for step in steps(spec["pre_tokenizer"])):
        nfc = bool(_allowed_steps(spec, "normalizer", "NFC"))
        keys = {"model": "gpt2", "pre": _splitter_name(spec, nfc), "normalizer.nfc": nfc}
        keys["merges"] = _merges(model)
    else:
        keys = _sentencepiece(spec, table, types)
    keys = {"tokens": tokens, "token_type": types, **keys}
    keys |= _special_keys(vocabulary, table, tokenizer, is_bert=keys["model"] == "bert")

    details = {stage: spec[stage] for stage in STAGES} | {
        "added_tokens": added,
        "model": {key: value for key, value in model.items() if key not in ("vocab", "merges")},
        "roles": vocabulary.roles,
        "end_tokens": sorted(tokenizer.end_tokens),
    }
    named = {DETAILS: json.dumps(details, separators=(",", ":"))}
    for name, source in vocabulary.templates.items():
        named[TEMPLATE if name == "default" else f"{TEMPLATE}.{name}"] = source
    others = [name for name in vocabulary.templates if name != "default"]
    return {PREFIX + key: value for key, value in keys.items()} | named | {f"{TEMPLATE}s": others}


def _special_keys(
    vocabulary: Vocabulary, table: dict[str, int], tokenizer: Tokenizer, is_bert: bool
) -> Json:
    roles = vocabulary.roles
    keys: Json = {
        key: table[roles[role]] for role, key in ROLE_KEYS.items() if roles.get(role) in table
    }
    before, after = frame(vocabulary.spec)
    if len(before) > 1 or len(after) > 1:
        raise _cannot_express("more than one token before or after each text")
    keys |= {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    if before:
        keys["bos_token_id"] = before[0]
    if after:
        keys[ROLE_KEYS["sep_token" if is_bert else "eos_token"]] = after[0]
        # llama.cpp joins a pair with the closing token, and then with this one if there is one.
        between = read_frame(tokenizer, 2).parts[1][1:]
        keys["add_sep_token"] = bool(between)
        if between:
            keys[ROLE_KEYS["sep_token"]] = between[0]
    others = sorted(tokenizer.end_tokens - {keys.get("eos_token_id")})
    free = [key for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key not in keys]
    return keys | dict(zip(free, others, strict=False))


def _splitter_name(spec: Json, nfc: bool) -> str:
    patterns = []
    for step in steps(spec["pre_tokenizer"]):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {"type": "Split", "behavior": "Removed", "invert": True}:
                patterns.append(step["pattern"].get("Regex", ""))
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2] * step.get("use_regex", True)
            case _:
                raise _cannot_express(f"the pre-tokenizer {step}")
    # Merges reach every token of gpt-oss, so it can take the name that llama.cpp knows it by.
    is_harmony = {entry["content"] for entry in spec["added_tokens"]}.issuperset(HARMONY_MARKERS)
    if is_harmony and _escaped(patterns) == _escaped(SPLITTERS["gpt-4o"].patterns):
        return "gpt-4o"
    wanted = _escaped(patterns), bool(spec["model"].get("ignore_merges"))
    fits = [n for n, s in SPLITTERS.items() if (_escaped(s.patterns), s.whole_words) == wanted]
    if not fits:
        whole = " with ignore_merges" if wanted[1] else ""
        raise _cannot_express(f"the pre-tokenizer {patterns}{whole}")
    return min(fits, key=lambda name: SPLITTERS[name].nfc != nfc)


def _escaped(patterns: Any) -> list[str]:
    return [pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns]


def _merges(model: Json) -> list[str]:
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if any(merge.count(" ") != 1 for merge in merges):
        raise _cannot_express("a merge of pieces that hold spaces")
    return merges


def _sentencepiece(spec: Json, table: dict[str, int], types: Any) -> Json:
    keys: Json = {"model": "llama", "pre": "default"}
    prefix = escapes = False
    for step in (*steps(spec["normalizer"]), *steps(spec["pre_tokenizer"])):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                escapes = True
            case {"type": "Metaspace", "replacement": "▁"}:
                escapes, prefix = True, step.get("prepend_scheme") != "never"
                keys["metaspace.prepend_scheme"] = step.get("prepend_scheme", "always")
            case {"type": "Split", "pattern": {"String": " "}} if escapes:
                pass  # Gemma has this step, but no space is left by then
            case _:
                raise _cannot_express(f"BPE over characters with the step {step}")
    if not escapes:
        raise _cannot_express("BPE that is neither byte-level nor SentencePiece")
    merges = _merges(spec["model"])
    scores = np.full(len(types), _NEVER_MERGED, np.float32)
    for rank, merge in reversed(list(enumerate(merges))):  # a piece's earliest merge counts
        scores[table[merge.replace(" ", "")]] = -rank
    types[[token for piece, token in table.items() if BYTE_PIECE.fullmatch(piece)]] = TokenType.BYTE
    return keys | {"add_space_prefix": prefix, "scores": scores, "merges": merges}


def _wordpiece(spec: Json, tokens: list[str], types: Any) -> Json:
    normalizer = _allowed_steps(spec, "normalizer", "BertNormalizer").get("BertNormalizer", {})
    _allowed_steps(spec, "pre_tokenizer", "BertPreTokenizer")
    if spec["model"]["continuing_subword_prefix"] != "##":
        raise _cannot_express("WordPiece with a prefix other than ##")
    lowercase, strip_accents = normalizer.get("lowercase", False), normalizer.get("strip_accents")
    return {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
        "tokens": [
            token if kind != TokenType.NORMAL else token[2:] if token[:2] == "##" else SPACE + token
            for token, kind in zip(tokens, types, strict=True)
        ],
    }


def _unigram(spec: Json, count: int) -> Json:
    normalizers = _allowed_steps(spec, "normalizer", "Precompiled", "Replace", "Strip")
    splits = _allowed_steps(spec, "pre_tokenizer", "WhitespaceSplit", "Metaspace")
    scores = np.full(count, _NEVER_MERGED, np.float32)
    known = [score for _, score in spec["model"]["vocab"][:count]]
    scores[: len(known)] = known
    charsmap = normalizers.get("Precompiled", {}).get("precompiled_charsmap") or ""
    return {
        "model": "t5",
        "pre": "default",
        "scores": scores,
        "unknown_token_id": spec["model"]["unk_id"] or 0,
        "add_space_prefix": splits.get("Metaspace", {}).get("prepend_scheme") != "never",
        "remove_extra_whitespaces": "WhitespaceSplit" in splits or "Replace" in normalizers,
        "precompiled_charsmap": np.frombuffer(base64.b64decode(charsmap), np.uint8),
    }


def _allowed_steps(spec: Json, stage: str, *allowed: str) -> Json:
    """The stage's steps by their types. A type that is not `allowed` is refused."""
    found = {step["type"]: step for step in steps(spec[stage])}
    if others := sorted(found.keys() - set(allowed)):
        raise _cannot_express(f"the {stage} {', '.join(others)} on this kind of tokenizer")
    return found


def _cannot_express(what: str) -> UnsupportedModel:
    return UnsupportedModel(f"GGUF cannot express {what}")
