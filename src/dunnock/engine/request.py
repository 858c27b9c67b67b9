"""The one form in which work enters the engine, and the checks that make it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any

from dunnock.checks import shown, whole
from dunnock.core.context import Context
from dunnock.core.prompts import checked_prompt
from dunnock.core.sequences import Adapter
from dunnock.errors import InvalidRequest
from dunnock.pooling.methods import Gatherer
from dunnock.sampling.grammars import grammar_of
from dunnock.sampling.params import MAX_CHOICES, SamplingParams, resolve, with_default_ends
from dunnock.stopping import heed_stop
from dunnock.text.chat.image_prompt import Span, spans_of, with_start
from dunnock.text.chat.prompting import next_turn
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.chat.template import Messages
from dunnock.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dunnock.sampling.matcher import GrammarMatcher


class Priority(IntEnum):
    """Lower goes first. Long waiting raises a request, so that none starves."""

    CRITICAL = -2
    HIGH = -1
    NORMAL = 0
    LOW = 1


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Request:
    """A checked prompt and what is wanted of it. It is made once, before any queue."""

    tokens: list[int]
    priority: Priority
    token_types: Sequence[int] | None = None
    spans: tuple[Span, ...] = ()  # the runs of `tokens` that stand for images
    adapter: Adapter | None = None  # by default, the model's own, if it has one

    # A request that generates has `params.n` answers.
    params: SamplingParams = field(default=SamplingParams())  # with every setting filled in
    max_tokens: int = 0  # that of `params`, cut to the room that the prompt leaves
    first_choice: int = 0  # with the seed, a choice's number keys its random draws
    grammar: "GrammarMatcher | None" = None  # at its start; each answer makes a copy
    reply: ReplyFormat | None = None  # how a chat answer marks its reasoning and tool calls

    # A request that pools has a gatherer, which takes hidden states or else logits.
    gatherer: Gatherer | None = None
    gathers_logits: bool = False
    layer: int | None = None  # whose hidden states it takes, if not the final ones


def prompt_requests(
    context: Context,
    prompts: Sequence[object],
    params: object,
    priority: object = Priority.NORMAL,
    reply: ReplyFormat | None = None,
) -> list[Request]:
    """A request for each text or list of ids. `params` may be a list with an entry for each.

    Parameters that the prompts share are filled in, and their grammar compiled, only once.
    """
    model, priority = context.model, checked_priority(priority)
    each = params if isinstance(params, list | tuple) else [checked_params(params)] * len(prompts)
    if len(each) != len(prompts):
        raise InvalidRequest(f"there are {len(prompts)} prompts, but {len(each)} params")
    prepared: dict[int, tuple[SamplingParams, GrammarMatcher | None]] = {}
    requests = []
    for index, (prompt, given) in enumerate(zip(prompts, each, strict=True)):
        heed_stop()
        try:
            own = with_default_ends(checked_params(given), model.sampling_defaults)
            tokens, max_tokens = checked_prompt(model, longest_sequence(context), prompt, own)
            _check_blocks(spans_of(prompt), context.max_batch_len)
            if id(given) not in prepared:
                resolved = resolve(own, model.sampling_defaults, model.vocabulary)
                prepared[id(given)] = resolved, _compile(own, reply, model.tokenizer)
        except InvalidRequest as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {index}: {error}", param=error.param) from None
        resolved, grammar = prepared[id(given)]
        request = Request(
            tokens=tokens,
            spans=spans_of(prompt),
            priority=priority,
            params=resolved,
            max_tokens=max_tokens,
            # Prompts with no seed share a random one, and must still draw differently.
            first_choice=index * MAX_CHOICES if own.seed is None else 0,
            grammar=grammar,
            reply=reply,
        )
        requests.append(request)
    return requests


def chat_request(
    context: Context,
    messages: Messages,
    params: object,
    priority: object = Priority.NORMAL,
    *,
    keep: int | None = None,
    **turn: Any,
) -> Request:
    """The request for a conversation's next turn. `turn` has the options of `next_turn`."""
    model, params = context.model, checked_params(params)
    is_constrained = params.constraint is not None
    tokens, reply = next_turn(model.chat_template, messages, is_constrained=is_constrained, **turn)
    tokens = truncated(tokens, keep, model.tokenizer)
    return prompt_requests(context, [tokens], params, priority, reply)[0]


def adapted(requests: list[Request], adapter: Adapter | None) -> list[Request]:
    """The requests, for an adapter of the model that they were made for."""
    return [replace(request, adapter=adapter) for request in requests] if adapter else requests


def truncated(tokens: list[int], keep: int | None, tokenizer: Tokenizer) -> list[int]:
    """The prompt's last `keep` tokens, or all with None. A leading BOS stays."""
    if keep is None or len(tokens) <= keep:
        return tokens
    head = tokens[:1] if tokens[:1] == tokenizer.encode("")[:1] else []
    return with_start(head, tokens, len(tokens) - keep + len(head))


def longest_sequence(context: Context) -> int:
    """The most tokens in a prompt and its answer together."""
    longest = min(context.model.max_model_len, context.n_ctx)
    return longest if context.model.is_causal else min(longest, context.max_batch_len)


def checked_params(params: object) -> SamplingParams:
    if params is not None and not isinstance(params, SamplingParams):
        raise InvalidRequest(f"params must be a SamplingParams, not {shown(params)}")
    return params or SamplingParams()


def checked_priority(priority: object) -> Priority:
    refusal = partial(InvalidRequest, param="priority")
    return Priority(whole("priority", priority, int(min(Priority)), int(max(Priority)), refusal))


def _check_blocks(spans: Sequence[Span], most: int) -> None:
    if (block := max((s.crop.tokens for s in spans if s.crop.is_block), default=0)) > most:
        why = f"an image's {block} tokens must fit in one step, and n_batch is {most}"
        raise InvalidRequest(f"{why}; raise it, or lower max_image_tokens", param="prompt")


def _compile(
    params: SamplingParams, reply: ReplyFormat | None, tokenizer: Tokenizer
) -> "GrammarMatcher | None":
    if (grammar := grammar_of(params, reply or ReplyFormat(), tokenizer)) is None:
        return None
    from dunnock.sampling.matcher import compile_grammar  # llguidance loads only when it is needed

    return compile_grammar(grammar, tokenizer)
