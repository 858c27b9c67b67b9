"""Chooses each token's experts, and lists each expert's tokens for the grouped matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dunnock.models.ops import Routing


class Routes(NamedTuple):
    """A token's choice of an expert has the number `token * active + rank`, with rank 0 the best.

    An expert's list is in no fixed order. No result depends on that order, since a matmul computes
    each choice apart from the others, and stores it under its number.
    """

    weights: torch.Tensor  # float32 [tokens, active]
    loads: torch.Tensor  # int32 [experts]: how many tokens chose each
    members: torch.Tensor  # int32 [experts, tokens]: each row starts with those tokens' choices


@triton.jit(do_not_specialize=["capacity"])
def _route(
    source, stride, bias, epsilon, scale, weights, loads, members, capacity,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, TILE: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALIZED: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    live = expert < EXPERTS
    merits = tl.load(source + token * stride + expert, live, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
    if bias is not None:
        merits = scores + tl.load(bias + expert, live, 0.0)
    # A token whose logits are NaN must still choose ACTIVE different experts that exist.
    merits = tl.where(merits == merits, merits, float("-inf"))
    ranks = tl.full((TILE,), -1, tl.int32)
    for rank in range(ACTIVE):
        free = live & (ranks < 0)
        best = tl.max(tl.where(free, merits, float("-inf")))
        first = tl.min(tl.where(free & (merits == best), expert, TILE))
        ranks = tl.where(expert == first, rank, ranks)
    chosen, choice = ranks >= 0, token * ACTIVE + ranks
    if NORMALIZED:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + epsilon
    tl.store(weights + choice, scores * scale, chosen)
    place = tl.atomic_add(loads + expert, 1, chosen, sem="relaxed")
    tl.store(members + expert * capacity + place, choice, chosen)


def route(logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None) -> Routes:
    tokens, experts = logits.shape
    routes = Routes(
        logits.new_empty((tokens, routing.active), dtype=torch.float32),
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty((experts, tokens), dtype=torch.int32),
    )
    _route[(tokens,)](
        logits, logits.stride(0), bias, float(routing.epsilon), float(routing.scale), *routes,
        tokens, experts, routing.active, max(32, triton.next_power_of_2(experts)),
        routing.scores == "softmax", routing.normalized, num_warps=1,
    )  # fmt: skip
    return routes


@triton.jit
def expert_tile(loads, members, capacity, absent, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's expert, and TOKENS of the choices of it, padded with `absent`.

    The experts' lists are cut into tiles, which the programs take in order. A program that is left
    without one gets the expert EXPERTS.
    """
    every = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(loads + every, every < EXPERTS, 0)
    tiles = tl.cdiv(sizes, TOKENS)
    earlier = (tl.cumsum(tiles) <= tl.program_id(0)) & (every < EXPERTS)
    expert = tl.sum(earlier.to(tl.int32))
    place = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    size = tl.sum(tl.where(every == expert, sizes, 0))
    return expert, tl.load(members + expert * capacity + place, place < size, absent)
