"""The ways that byte-level BPE models split text into words, by their names in GGUF."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitter:
    """What a GGUF's `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # applied in turn; a match becomes a word, and so does each gap
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    bos: bool = False  # where the file does not say


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letter: str = r"\p{L}", other: str = r"[^\s\p{L}\p{N}]") -> str:
    return rf"{_ENDINGS}|{_LEAD}{letter}+|{digits}| ?{other}+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_QWEN35 = _words(_DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]")

# The first name of a group is the one that we write.
_GROUPS = {
    "gpt-2 phi-2 roberta-bpe exaone4 granite-docling": Splitter((GPT2,)),
    "olmo mpt modern-bert": Splitter((GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b": Splitter((_DIGIT, GPT2)),
    "command-r": Splitter((_DIGIT, GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": Splitter(
        (_words(_THREE_DIGITS),), whole_words=True, bos=True
    ),
    "glm4": Splitter((_words(_THREE_DIGITS),), whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Splitter((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen f2llmv2": Splitter((_words(_DIGIT),), nfc=True),
    "stablelm2 hunyuan": Splitter((_words(_DIGIT),)),
    "qwen35": Splitter((_QWEN35,), nfc=True),
    "tekken pixtral": Splitter((_cased_words(_DIGIT),), whole_words=True, bos=True),
    "gpt-4o llama4": Splitter((_cased_words(_THREE_DIGITS, _ENDINGS + "?"),)),
    "granite-embed-multi-97m": Splitter(
        (_cased_words(_THREE_DIGITS, _ENDINGS + "?"),), whole_words=True
    ),
    "minicpm5": Splitter((_THREE_DIGITS, _words(_DIGIT + "+")), whole_words=True),
    "deepseek-coder": Splitter(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense": Splitter(_DEEPSEEK_V3),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "falcon": Splitter((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
}
SPLITTERS = {name: splitter for names, splitter in _GROUPS.items() for name in names.split()}
