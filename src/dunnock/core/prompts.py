"""A prompt's checks, and the plain loop that continues one on a bare context."""

from functools import partial

from dunnock.checks import token_ids
from dunnock.core.model import Model
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.sampling.params import SamplingParams
from dunnock.text.tokenizer.tokenizer import encode_prompt


def checked_prompt(
    model: Model, limit: int, prompt: object, params: SamplingParams
) -> tuple[list[int], int]:
    """The prompt's ids, and the most tokens that its answer may have within `limit`."""
    if not model.generates:
        raise InvalidRequest(f"{model.name} does not generate text")
    if isinstance(prompt, str):
        prompt = encode_prompt(model.tokenizer, prompt)
    tokens = token_ids(prompt, model.vocabulary, partial(InvalidRequest, param="prompt"))
    if not tokens:
        raise InvalidRequest("the prompt is empty", param="prompt")
    room = limit - len(tokens)
    if room < (0 if params.max_tokens == 0 else 1):
        raise ContextLengthExceeded(
            f"the prompt has {len(tokens)} tokens, but prompt and answer together "
            f"may have at most {limit}",
            param="prompt",
        )
    if params.min_tokens > room:
        raise ContextLengthExceeded(
            f"min_tokens is {params.min_tokens}, but a prompt of {len(tokens)} tokens leaves "
            f"room for {room} of {limit}",
            param="min_tokens",
        )
    return tokens, room if params.max_tokens is None else min(room, params.max_tokens)
