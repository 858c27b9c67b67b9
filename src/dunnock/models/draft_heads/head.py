"""What the draft heads of all families have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dunnock.errors import UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Bytes, Tensor
from dunnock.models.blocks import Embedding
from dunnock.models.network import Network
from dunnock.models.ops import Linear, Norm, Ops, T


@dataclass(frozen=True)
class DraftHead:
    """From a token and the hidden state before it, it gives logits for the token after.

    That state is a row of the step's `embeddings`. For a first draft it is the target's final
    one, in the first columns. For each further draft it is the head's own, in the last columns.
    """

    network: Network
    input_width: int
    # If `network` has logits for only the commonest tokens, this has all, from its hidden state.
    all_logits: Network | None = None

    @property
    def networks(self) -> list[Network]:
        return [self.network, self.all_logits] if self.all_logits else [self.network]


LazyHead = Callable[[], DraftHead]


@dataclass(frozen=True)
class GivenStates:
    width: int

    def __call__(self, ops: Ops[T]) -> T:
        return ops.outputs(ops.given(0, self.width))


@dataclass(frozen=True, kw_only=True)
class HeadInput(Embedding):
    """A projection of the token's embedding and the hidden state, side by side."""

    of_token: Linear
    of_hidden: Linear
    hidden_norm: Norm | None = None
    feedback: Linear | None = None  # from the head's width to the target's, if they differ

    def __call__(self, ops: Ops[T]) -> T:
        width = self.tokens.columns
        token, hidden = self.look_up(ops), ops.given(0, width)
        if self.feedback:
            own = ops.given(width, width + self.feedback.weight.columns)
            hidden = ops.linear(own, self.feedback, hidden)
        if self.norm and self.hidden_norm:
            token, hidden = ops.norm(token, self.norm), ops.norm(hidden, self.hidden_norm)
        return ops.linear(hidden, self.of_hidden, ops.linear(token, self.of_token))


def head_input(embedding: Embedding, projection: Linear) -> HeadInput:
    """`Ops` cannot join two values, so each gets its half of the projection's columns."""
    of_token, of_hidden = (_half(projection, index) for index in (0, 1))
    return HeadInput(**vars(embedding), of_token=of_token, of_hidden=of_hidden)


def _half(linear: Linear, index: int) -> Linear:
    whole, rotation, width = linear.weight, linear.rotation, linear.weight.columns // 2
    if width % quants.block_size(whole.kind)[0]:  # a block has columns of both halves
        whole = whole.converted("F32")
    size = whole.row_bytes // 2

    def read(start: int, stop: int) -> Bytes:
        return whole.read(start, stop)[:, index * size : (index + 1) * size].copy()

    if rotation:
        if width % rotation.block:
            raise UnsupportedModel(f"the rotation of {whole.name!r} mixes its two inputs")
        rotation = replace(rotation, signs=rotation.signs.reshape(2, width)[index])
    weight = Tensor(whole.name, whole.kind, (whole.rows, width), read)
    return replace(linear, weight=weight, rotation=rotation)
