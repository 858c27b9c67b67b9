"""How well a model predicts a text, and how far it is from another model's predictions.

The method is llama-perplexity's, so that figures compare: the text is cut into whole chunks that
each start afresh, and only the second half of each is scored, since it has context.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dunnock.core.context import Context
from dunnock.core.model import Model
from dunnock.core.sequences import Chunk
from dunnock.errors import ContextLengthExceeded, InferenceError, InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.progress import track

_MOST_ROWS = 64  # rows of logits in one step, since each is as wide as the vocabulary


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    """Each `_error` is a standard error. Without a base model, the last four are None."""

    chunks: int
    chunk_size: int
    scored_tokens: int
    perplexity: float
    perplexity_error: float
    base_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean of KL(base || model), in nats
    kl_divergence_error: float | None = None
    same_top_token: float | None = None  # the share of positions


def measure(
    model: Model, base: Model | None, text: str, *, size: int, most: int | None, kv_type: str
) -> Perplexity:
    """Score up to `most` chunks of `size` tokens. `kv_type` is for `model` alone."""
    contexts = [_context(model, size, kv_type)]
    chunks = _chunks(model, text, size)[:most]
    if base is not None:
        contexts.append(_context(base, size, "auto"))
        if base.vocabulary != model.vocabulary or _chunks(base, text, size)[:most] != chunks:
            raise InvalidRequest(f"{base.name} and {model.name} have different vocabularies")

    scores = []
    for chunk in track(chunks, "Scoring"):
        rows = [_log_probabilities(context, chunk) for context in contexts]
        for token, own, *others in zip(chunk[size // 2 + 1 :], *rows, strict=True):
            scores.append([-own[token], *(_compare(own, others[0], token) if others else ())])
    table = np.array(scores, np.float64)
    means = table.mean(axis=0).tolist()
    errors = (table.std(axis=0, ddof=1) / math.sqrt(len(table))).tolist()
    if not all(mean < 700 for mean in means):  # NaN fails this too
        raise InferenceError("the model's logits are not finite, or too large for a perplexity")
    comparison = {}
    if base is not None:
        comparison = {"base_perplexity": math.exp(means[1]), "same_top_token": means[3]}
        comparison |= {"kl_divergence": means[2], "kl_divergence_error": errors[2]}
    return Perplexity(
        chunks=len(chunks),
        chunk_size=size,
        scored_tokens=len(table),
        perplexity=math.exp(means[0]),
        perplexity_error=math.exp(means[0]) * errors[0],
        **comparison,
    )


def _context(model: Model, size: int, kv_type: str) -> Context:
    if not model.generates:
        raise InvalidRequest(f"{model.name} does not predict text, so it has no perplexity")
    if size > model.max_model_len:
        raise ContextLengthExceeded(
            f"a chunk has {size} tokens, and {model.name} takes {model.max_model_len}"
        )
    return model.context().with_n_ctx(size).with_n_seq_max(1).with_kv_type(kv_type).build()


def _chunks(model: Model, text: str, size: int) -> list[list[int]]:
    """If the model expects a BOS token, it takes the place of each chunk's first."""
    encode = model.tokenizer.encode
    tokens = encode(text, parse_special=False)
    if len(tokens) < size:
        raise InvalidRequest(f"the text has {len(tokens)} tokens, and one chunk takes {size}")
    bos = tokens[:1] if encode("a")[:1] != encode("a", add_special=False)[:1] else []
    starts = range(0, len(tokens) - size + 1, size)
    return [bos + tokens[start + len(bos) : start + size] for start in starts]


def _log_probabilities(context: Context, tokens: list[int]) -> Iterator[Floats]:
    """The next token's log probabilities, at each position from the middle on."""
    context.drop(0)
    start, first, last = 0, len(tokens) // 2, len(tokens) - 1
    while start < last:
        stop = min(start + context.max_batch_len, max(start, first) + _MOST_ROWS, last)
        outputs = range(max(first - start, 0), stop - start)
        [result] = context.sequences.forward([Chunk(0, start, tokens[start:stop], outputs)])
        for logits in result.values:
            shifted = logits - logits.max()
            yield shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))
        start = stop


def _compare(own: Floats, base: Floats, token: int) -> tuple[float, float, bool]:
    """The base's loss, the divergence from it, and whether both find the same token likeliest."""
    divergence = (np.exp(base) * (base - own)).sum(dtype=np.float64)
    return -float(base[token]), float(divergence), bool(own.argmax() == base.argmax())
