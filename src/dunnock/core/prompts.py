"""A prompt's checks, and the plain loop that continues one on a bare context."""

from functools import partial

from dunnock.checks import token_ids
from dunnock.core.loaded import LoadedModel
from dunnock.core.sequences import Chunk, Sequences
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.sampling.params import SamplingParams, resolve
from dunnock.sampling.sampler import Sampler
from dunnock.stopping import heed_stop
from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tokenizer.tokenizer import encode_prompt


def checked_prompt(
    model: LoadedModel, limit: int, prompt: object, params: SamplingParams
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


def generate(
    model: LoadedModel,
    sequences: Sequences,
    step_tokens: int,
    prompt: list[int],
    params: SamplingParams,
    max_tokens: int,
) -> str:
    """The text that follows a checked prompt, computed in the empty sequence 0."""
    params = resolve(params, model.sampling_defaults, model.vocabulary)
    sampler = Sampler(params, prompt=prompt, end_tokens=model.tokenizer.end_tokens)
    text, pieces, tokens = TextStream(model.tokenizer, (), prompt), [], list(prompt)
    start = sequences.reuse(0, prompt[:-1])
    # On a model with states, a later prompt can reuse this one only up to a snapshot.
    pause = len(prompt) - 1
    pause = pause - pause % sequences.reuse_unit if sequences.needs_snapshots else 0
    while len(tokens) < len(prompt) + max_tokens:
        heed_stop()
        snapshot = start < pause <= start + step_tokens
        part = tokens[start : pause if snapshot else start + step_tokens]
        outputs = [len(part) - 1] if start + len(part) == len(tokens) else []
        chunk = Chunk(0, start, part, outputs, remember=True, snapshot=snapshot)
        [rows] = sequences.forward([chunk])
        start += len(part)
        if outputs:
            if sampler.ends(token := sampler.sample(rows.values[0])):
                break
            sampler.accept(token)
            tokens.append(token)
            pieces.append(text.push(token))
    return "".join(pieces) + text.flush()
