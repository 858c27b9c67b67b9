"""One grammar for a whole answer: its reasoning, its constrained text and its tool calls."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.sampling import gbnf
from dunnock.sampling.harmony import harmony_rule
from dunnock.sampling.json_rules import IN_ORDER, JsonRules, check_length
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tools.lark import Rules, quoted

MAX_CALLS = 32

_UNAPPLIED_OPTION = re.compile(r"^[ \t]*[\w-]+\[[^\]\n]*\b(temperature|stop)\s*=", re.MULTILINE)
# These replace the messages in which llguidance speaks of its internals.
_CAUSES = {
    "NoExtensionBias": "no text that this model can write matches it",
    "lexer error: too many": "it is too complex",
    "lexer precomputation": "it is too complex",
    "Parser Error: Current row": "it is too ambiguous, or has too many alternatives at one point",
    "parser error: Too many items": "it is too ambiguous, or forces too much text in a row",
}


class Grammar(NamedTuple):
    text: str  # as llguidance takes it
    param: str  # the request's parameter to name if it does not compile
    simpler: "Callable[[], Grammar] | None" = None  # what to try if it does not
    loss: str = ""  # the warning that is due if it compiles


def grammar_of(params: SamplingParams, reply: ReplyFormat, tokenizer: Tokenizer) -> Grammar | None:
    """The grammar for an answer, or None if nothing constrains it."""
    if params.constraint is None and not any(tool.strict for tool in reply.tools.values()):
        return None
    return _grammar(params, reply, tokenizer, frees_order=True)


def _grammar(
    params: SamplingParams, reply: ReplyFormat, tokenizer: Tokenizer, frees_order: bool
) -> Grammar:
    rules, param = JsonRules(tokenizer, frees_order=frees_order), params.constraint or "tools"
    simpler = partial(_simpler, params, reply, tokenizer)
    try:
        constraint = _constraint(params, rules, tokenizer)
        param = "tools" if reply.tools else param
        start, parts = _start(rules, reply, constraint), rules.grammars
        if not re.fullmatch(r"@\w+", start):
            parts = [{"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}, *parts]
        text = json.dumps({"grammars": parts}, allow_nan=False)
        check_length(len(text))
    except InvalidRequest:
        raise
    except ValueError as error:
        if rules.has_free_order:
            return simpler()
        raise refusal(param, str(error)) from None
    return Grammar(text, param, simpler if rules.has_free_order else None)


def _simpler(params: SamplingParams, reply: ReplyFormat, tokenizer: Tokenizer) -> Grammar:
    grammar = _grammar(params, reply, tokenizer, frees_order=False)
    return grammar._replace(loss=IN_ORDER.format("a schema this large or unusual"))


def refusal(param: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{param} cannot be enforced: {cause[:600]}", param=param)


def in_plain_words(error: str) -> str:
    """An error of llguidance's, without its dump of the parser's state."""
    error = error[:600].partition("\n<state>")[0].strip()
    return next((words for start, words in _CAUSES.items() if error.startswith(start)), error)


def _start(rules: Rules, reply: ReplyFormat, constraint: str) -> str:
    if reply.harmony:
        return harmony_rule(rules, reply, constraint)
    answer = constraint if reply.calls is None else _calls(rules, reply, constraint)
    if (thinking := reply.thinking) is None:
        return answer
    thought = f"{rules.through(thinking.closer)} {rules.text(thinking.gap)}"
    if reply.starts_thinking:
        return f"{thought} ({answer})"
    is_token = rules.text(thinking.opener) != quoted(thinking.opener)
    if not (constraint or reply.must_call or is_token):
        return answer  # its free text already allows a think block
    return f"({rules.text(thinking.opener)} {thought})? ({answer})"


def _calls(rules: Rules, reply: ReplyFormat, constraint: str) -> str:
    """The answer of a request with tools, after any reasoning."""
    form = reply.calls
    assert form is not None
    one = rules.rule(
        " | ".join(form.grammar(rules, name, tool.enforced) for name, tool in reply.tools.items())
    )
    before, after = form.brackets or ("", "")
    between = form.between or ""
    if form.brackets is None:
        between = form.closer + between + form.opener
    more = f"({rules.text(between)} {one}){{0,{MAX_CALLS - 1}}}"
    if reply.one_call or form.between is None:
        more = ""
    rest = rules.rule(f"{rules.text(before)} {one} {more} {rules.text(after + form.closer)}")
    calls = f"({' | '.join(map(rules.text, form.openers or ['']))}) {rest}"
    if reply.must_call:
        return calls
    if constraint:
        return f"{constraint} | {calls}"
    if not form.opener:
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"
    return f"{rules.without(*form.openers)} | {rules.through(*form.openers)} {rest}"


def _constraint(params: SamplingParams, rules: JsonRules, tokenizer: Tokenizer) -> str:
    """The expression for the answer's text. It is empty if that text is free."""
    if params.constraint is None:
        return ""
    if params.json_schema is not None:
        return rules.answer(params.json_schema)
    rules.grammars.append({"name": "answer", "lark_grammar": _lark(params, tokenizer)})
    return "@answer"


def _lark(params: SamplingParams, tokenizer: Tokenizer) -> str:
    from llguidance import regex_to_lark

    if params.regex is not None:
        return f"start: /{regex_to_lark(params.regex)}/"
    if params.choices is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, params.choices))}"
    assert params.grammar is not None
    source = params.grammar.removeprefix("\ufeff")
    if gbnf.is_gbnf(source):
        return gbnf.to_lark(source, tokenizer)
    if option := _UNAPPLIED_OPTION.search(source):
        raise ValueError(f"the rule option {option[1]} is not supported")
    return source
