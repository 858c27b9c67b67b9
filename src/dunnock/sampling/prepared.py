"""Parameters, with what the engine has worked out from them and from the conversation."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from dunnock.sampling.grammars import grammar_of
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dunnock.sampling.matcher import GrammarMatcher


@dataclass(frozen=True, kw_only=True)
class Prepared(SamplingParams):
    reply: ReplyFormat = field(default_factory=ReplyFormat, hash=False)
    guide: "GrammarMatcher | None" = None  # at the start of the grammar, for each answer to copy


def prepared(params: SamplingParams, **changes: Any) -> Prepared:
    return Prepared(**{each.name: getattr(params, each.name) for each in fields(params)} | changes)


def with_guide(params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
    """`params`, with its grammar compiled if it needs one. That can take a while."""
    reply = params.reply if isinstance(params, Prepared) else ReplyFormat()
    if (grammar := grammar_of(params, reply, tokenizer)) is None:
        return params
    from dunnock.sampling.matcher import compile_grammar  # llguidance loads only when it is needed

    return prepared(params, guide=compile_grammar(grammar, tokenizer))
