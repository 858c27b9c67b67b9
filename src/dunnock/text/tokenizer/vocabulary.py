"""Everything that a model's files say about text, in one form whatever the file format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# The parts of a tokenizer.json that surround its model.
STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")

TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|end_of_turn|>",
    "<|EOT|>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
)
# In harmony, the format of gpt-oss, <|end|> ends only one of an answer's messages.
HARMONY_ENDS = ("<|return|>", "<|call|>")
HARMONY_MARKERS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    *HARMONY_ENDS,
)
# Some files leave these unflagged. They are special all the same, or a message could forge a turn.
TURN_MARKERS = {
    *TURN_ENDS,
    *HARMONY_MARKERS,
    "<|im_start|>",
    "<start_of_turn>",
    "<|turn>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<｜User｜>",
    "<｜Assistant｜>",
}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as data."""

    spec: Json  # as in tokenizer.json, with every added token in the model's table too
    pieces: Sequence[str | None]  # [tokens], as `spec` spells them; None for an id with no token
    roles: Mapping[str, str]  # "bos_token" and the like, as chat templates see them
    end_tokens: frozenset[int]
    templates: Mapping[str, str]  # chat templates by name: "default", perhaps "tool_use"


def added_token(token: int, content: str, flags: Mapping[str, Any]) -> Json:
    """An entry of tokenizer.json's `added_tokens`."""
    entry = {
        flag: bool(flags.get(flag))
        for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")
    }
    entry["special"] |= content in TURN_MARKERS
    return {"id": token, "content": content, **entry}


def steps(stage: Json | None) -> Iterator[Json]:
    """The steps of one of the `STAGES`, with sequences flattened."""
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
        return
    for key in ("normalizers", "pretokenizers", "processors", "decoders"):
        for step in stage.get(key, ()):
            yield from steps(step)


def frame(spec: Json) -> tuple[list[int], list[int]]:
    """The tokens that `add_special` puts before and after a text."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(spec["post_processor"]):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            parts: list[list[Any]] = [
                step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
                if "SpecialToken" in part
                else [None]
                for part in step["single"]
            ]
            tokens = [token for part in parts for token in part]
            text = tokens.index(None)
            before, after = tokens[:text] + before, after + tokens[text + 1 :]
    return before, after
