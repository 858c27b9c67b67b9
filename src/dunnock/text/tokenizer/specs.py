"""tokenizer.json documents, built for the files that hold only a table of tokens."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dunnock.text.tokenizer.splitters import GPT2, Splitter
from dunnock.text.tokenizer.vocabulary import Json

SPACE = "▁"  # SentencePiece's spelling of a space

Table = Mapping[str, int]


def byte_level(table: Table, merges: Sequence[Any], splitter: Splitter) -> Json:
    """BPE over bytes, as in GPT-2."""
    has_gpt2 = splitter.patterns[-1] == GPT2
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (splitter.patterns[:-1] if has_gpt2 else splitter.patterns)
    ]
    last = to_bytes | {"use_regex": has_gpt2}
    return {
        "normalizer": {"type": "NFC"} if splitter.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, last]} if splits else last,
        "decoder": last,
        "model": _bpe(table, merges, ignore_merges=splitter.whole_words),
    }


def sentencepiece(table: Table, merges: Iterable[Any], unknown: str | None, prefix: bool) -> Json:
    """SentencePiece's BPE over characters. With `prefix`, each stretch of text gets a space."""
    escape = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    prepend = {"type": "Prepend", "prepend": SPACE}
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": [prepend, escape]} if prefix else escape,
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _bpe(
            table, merges, unk_token=unknown, fuse_unk=True, byte_fallback="<0x00>" in table
        ),
    }


def metaspace(scheme: str, split: bool) -> Json:
    """Escapes spaces, and starts with one the stretches of text that `scheme` names."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def wordpiece(table: Table, unknown: str, lowercase: bool, strip_accents: bool | None) -> Json:
    """BERT's tokenizer. `strip_accents` follows `lowercase` while it is None."""
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": table,
        },
    }


def unigram(
    scored: Sequence[tuple[str, float]], unknown: int, charsmap: bytes, prefix: bool, squeeze: bool
) -> Json:
    """SentencePiece's unigram model. With `squeeze`, runs of whitespace count as one space."""
    escape = metaspace("always" if prefix else "never", split=True)
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, escape]}
    rules = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    return {
        "normalizer": rules if charsmap else None,
        "pre_tokenizer": words if squeeze else escape,
        "decoder": escape,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": scored, "byte_fallback": False},
    }


def framing(
    pieces: Sequence[str | None],
    before: list[int],
    after: list[int],
    between: list[int],
    second: int,
) -> Json | None:
    """A post-processor that adds tokens around a text or a pair, whose second has type `second`."""
    if not before and not after:
        return None
    names = {token: pieces[token] for token in before + after + between}

    def part(text: str, first: list[int], last: list[int], kind: int) -> list[Json]:
        marks = [{"SpecialToken": {"id": names[token], "type_id": kind}} for token in first + last]
        body = {"Sequence": {"id": text, "type_id": kind}}
        return [*marks[: len(first)], body, *marks[len(first) :]]

    return {
        "type": "TemplateProcessing",
        "single": part("A", before, after, 0),
        "pair": part("A", before, after, 0) + part("B", between, after, second),
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [name]} for token, name in names.items()
        },
    }


def _bpe(table: Table, merges: Iterable[Any], **options: Any) -> Json:
    return {"type": "BPE", **options, "vocab": table, "merges": merges}
