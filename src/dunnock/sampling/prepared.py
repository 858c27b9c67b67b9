"""Parameters, with what the engine has worked out from them and from the conversation."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from dunnock.sampling.grammars import grammar_of
from dunnock.sampling.params import SamplingParams
from dunnock.text.reply import Reply
from dunnock.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dunnock.sampling.guide import Guide


@dataclass(frozen=True, kw_only=True)
class Prepared(SamplingParams):
    reply: Reply = field(default_factory=Reply, hash=False)
    guide: "Guide | None" = None  # at the start of the grammar, for each answer to copy


def prepared(params: SamplingParams, **changes: Any) -> Prepared:
    return Prepared(**{each.name: getattr(params, each.name) for each in fields(params)} | changes)


def with_guide(params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
    """`params`, with its grammar compiled if it needs one. That can take a while."""
    reply = params.reply if isinstance(params, Prepared) else Reply()
    if (grammar := grammar_of(params, reply, tokenizer)) is None:
        return params
    from dunnock.sampling.guide import compile_grammar  # llguidance loads only when it is needed

    return prepared(params, guide=compile_grammar(grammar, tokenizer))
