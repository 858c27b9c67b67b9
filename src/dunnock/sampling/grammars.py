"""One grammar for a whole answer: its reasoning, its constrained text and its tool calls."""

import json
import re
from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.sampling import gbnf
from dunnock.sampling.params import SamplingParams
from dunnock.sampling.schemas import for_llguidance
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Rules, quoted

MAX_GRAMMAR_LENGTH = 1 << 20  # characters, with the schemas of all tools
MAX_CALLS = 32

_ANY = {"type": "object"}
_UNAPPLIED_OPTION = re.compile(r"^[ \t]*[\w-]+\[[^\]\n]*\b(temperature|stop)\s*=", re.MULTILINE)
# These replace the messages in which llguidance speaks of its internals.
_CAUSES = {
    "NoExtensionBias": "no text that this model can write matches it",
    "lexer error: too many": "it is too complex",
    "lexer precomputation": "it is too complex",
    "Parser Error: Current row": "it is too ambiguous, or has too many alternatives at one point",
    "parser error: Too many items": "it is too ambiguous, or forces too much text in a row",
    "oneOf constraints": "oneOf needs alternatives that plainly exclude each other; use anyOf",
}


class Grammar(NamedTuple):
    text: str  # as llguidance takes it
    param: str  # the request's parameter to name if it does not compile


def grammar_of(params: SamplingParams, reply: ReplyFormat, tokenizer: Tokenizer) -> Grammar | None:
    """The grammar for an answer, or None if nothing constrains it."""
    guards_calls = reply.must_call or any(tool.strict for tool in reply.tools.values())
    if params.constraint is None and not guards_calls:
        return None
    rules, param = Rules(tokenizer), params.constraint or "tools"
    try:
        own = [] if params.constraint is None else [{"name": "answer", **_constraint(params)}]
        param = "tools" if reply.calls else param
        start = _start(rules, reply, has_constraint=bool(own))
        schemas = [
            {"name": f"schema{index}", "json_schema": for_llguidance(schema, param)}
            for index, schema in enumerate(rules.schemas)
        ]
        whole = {"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}
        parts = own if start == "@answer" else [whole, *own, *schemas]
        text = json.dumps({"grammars": parts}, allow_nan=False)
        if len(text) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"it has {len(text)} characters; the limit is {MAX_GRAMMAR_LENGTH}")
    except InvalidRequest:
        raise
    except ValueError as error:
        raise refusal(param, str(error)) from None
    return Grammar(text, param)


def refusal(param: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{param} cannot be enforced: {cause[:600]}", param=param)


def in_plain_words(error: str) -> str:
    """An error of llguidance's, without its dump of the parser's state."""
    error = error[:600].partition("\n<state>")[0].strip()
    return next((words for start, words in _CAUSES.items() if error.startswith(start)), error)


def _start(rules: Rules, reply: ReplyFormat, *, has_constraint: bool) -> str:
    answer = "@answer" if reply.calls is None else _calls(rules, reply, has_constraint)
    if (thinking := reply.thinking) is None:
        return answer
    thought = f"{rules.through(thinking.closer)} {rules.text(thinking.gap)}"
    if reply.starts_thinking:
        return f"{thought} ({answer})"
    is_token = rules.text(thinking.opener) != quoted(thinking.opener)
    if not (has_constraint or reply.must_call or is_token):
        return answer  # its free text already allows a think block
    return f"({rules.text(thinking.opener)} {thought})? ({answer})"


def _calls(rules: Rules, reply: ReplyFormat, has_constraint: bool) -> str:
    """The answer of a request with tools, after any reasoning."""
    form = reply.calls
    assert form is not None
    one = rules.rule(
        " | ".join(
            form.grammar(rules, name, tool.parameters if reply.must_call or tool.strict else _ANY)
            for name, tool in reply.tools.items()
        )
    )
    before, after = form.brackets or ("", "")
    between = form.between or ""
    if form.brackets is None:
        between = form.closer + between + form.opener
    more = f"({rules.text(between)} {one}){{0,{MAX_CALLS - 1}}}"
    if reply.one_call or form.between is None:
        more = ""
    rest = rules.rule(f"{rules.text(before)} {one} {more} {rules.text(after + form.closer)}")
    calls = f"{rules.text(form.opener)} {rest}"
    if reply.must_call:
        return calls
    if has_constraint:
        return f"@answer | {calls}"
    if not form.opener:
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"
    return f"{rules.without(form.opener)} | {rules.through(form.opener)} {rest}"


def _constraint(params: SamplingParams) -> Json:
    from llguidance import regex_to_lark

    if params.json_schema is not None:
        return {"json_schema": for_llguidance(params.json_schema, "json_schema")}
    if params.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(params.regex)}/"}
    if params.choices is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, params.choices))}"}
    assert params.grammar is not None
    source = params.grammar.removeprefix("\ufeff")
    if gbnf.is_gbnf(source):
        return {"lark_grammar": gbnf.to_lark(source)}
    if option := _UNAPPLIED_OPTION.search(source):
        raise ValueError(f"the rule option {option[1]} is not supported")
    return {"lark_grammar": source}
