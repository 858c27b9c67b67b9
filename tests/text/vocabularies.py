"""Small tokenizers, written out as tokenizer.json has them, and texts that are hard on them."""

import json
import string
from types import SimpleNamespace

import gguf

from dunnock.export.metadata import add_keys
from dunnock.export.vocabulary import vocabulary_keys
from dunnock.formats.checkpoint import GgufCheckpoint, open_checkpoint
from dunnock.text.chat.template import read_chat_template
from dunnock.text.tokenizer.tokenizer import read_tokenizer

PLAIN_TEXTS = [
    "Hello world",
    "the other\r\n\tline  here\n",
    "1234567890" * 4,
    "It's 3.14, isn't it?",
]
TEXTS = [
    *PLAIN_TEXTS,
    "",
    " ",
    "  the",
    "cafe\u0301 Café İß",
    "🦩 𠮷野家 👨‍👩‍👧 नमस्ते",
    "a</s>the <s> b<|im_end|> [SEP]",
]
MARKERS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_BOS = {"SpecialToken": {"id": "<s>", "type_id": 0}}
_A, _B = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
_ADD_BOS = {
    "type": "TemplateProcessing",
    "single": [_BOS, _A],
    "pair": [_BOS, _A, _BOS, _B],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}


def _bpe(alphabet, space, markers, **model):
    merges = [["t", "h"], ["th", "e"], [space, "the"], ["l", "l"], ["1", "2"], ["12", "3"]]
    tokens = [*markers, *alphabet, *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[marker], "content": marker, "special": True, **_FLAGS}
            for marker in markers
        ],
        "post_processor": _ADD_BOS,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, **model},
    }


def byte_level(markers=MARKERS):
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    stage = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return _bpe(alphabet, "Ġ", markers) | {"pre_tokenizer": stage, "decoder": stage}


def sentencepiece(scheme=None):
    """Llama 2's layout, or with a `scheme` the later one of Mistral."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94]]
    document = _bpe(alphabet, "▁", MARKERS, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    if scheme:
        escape = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        document["pre_tokenizer"] = escape
    else:
        escape = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, escape]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return document | {"decoder": {"type": "Sequence", "decoders": decoders}}


def unigram():
    pieces = [*MARKERS, "▁the", "▁", *string.printable[:94]]
    escape = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    return byte_level() | {"model": model, "pre_tokenizer": escape, "decoder": escape}


def write_folder(folder, document, files=None, **settings):
    """A folder with this tokenizer.json, other `files` by name, and tokenizer_config.json."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", **settings}
    files = {"tokenizer.json": document, "tokenizer_config.json": settings, **(files or {})}
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8", newline="")
    return folder


def write_gguf(source, path, size):
    writer = gguf.GGUFWriter(path, "llama")
    add_keys(writer, vocabulary_keys(open_checkpoint(source, weights=False), size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_with(metadata):
    return GgufCheckpoint("test.gguf", {}, (SimpleNamespace(metadata=metadata),))


def open_chat(source):
    checkpoint = open_checkpoint(source, weights=False)
    tokenizer = read_tokenizer(checkpoint)
    return tokenizer, read_chat_template(checkpoint, tokenizer)
