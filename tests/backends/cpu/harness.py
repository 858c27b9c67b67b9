"""Small networks, and a way to run them on either backend below the context."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from dunnock.backends.cpu.executor import CpuProgram
from dunnock.backends.cpu.jit.isa import ISAS, Isa, supported
from dunnock.backends.cpu.jit.trace import I8, I32, I64, Address, embedded, loop, on_stack
from dunnock.backends.cpu.weights import LAYOUTS, PackedWeights
from dunnock.core.executor import PAGE_TOKENS, Capacity, Step
from dunnock.core.sequences import MOST_DRAFTS
from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Linear

# Between them, these types use every micro-kernel and every size of unit.
ONE_OF_EACH = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q6_K", "IQ4_NL", "Q1_0", "Q2_0", "IQ2_S")


@dataclass(frozen=True)
class StandIn(Isa):
    """Another CPU's tile shapes, with its dot product as its manual defines it, in plain LLVM."""

    real: Isa = None

    narrow_sums = property(lambda self: self.real.narrow_sums)
    signed_codes = property(lambda self: self.real.signed_codes)
    fast_words = property(lambda self: self.real.fast_words)
    fast_look_up = property(lambda self: self.real.fast_look_up)
    fast_bfloat = property(lambda self: self.real.fast_bfloat)
    permutes_bytes = property(lambda self: self.real.permutes_bytes and self.lanes == 16)
    multiplies_matrices = property(lambda self: self.real.multiplies_matrices)

    def permute(self, table, indexes):
        place, start = Address.of(on_stack(indexes)), embedded(bytes(table))
        for byte in loop(0, indexes.type.size):
            place.store(start.load(I8, place.load(I8, byte).to(I64) & len(table) - 1), byte)
        return place.load(I32 * self.lanes)

    def pick_bits(self, words, starts):
        return ISAS["generic"].pick_bits(words, starts)

    def dot(self, sums, codes, inputs):
        if self.narrow_sums:
            return super().dot(sums, codes, inputs)
        for shift in (24, 16, 8, 0):
            code = codes.view(I32) << shift
            code = code.shift_signed(24) if self.signed_codes else code >> 24
            sums += code * (inputs << shift).shift_signed(24)
        return sums

    def dot_matrices(self, sums, codes, inputs):
        for quad in (0, 1):
            rows, tokens = [quad, quad + 2] * 2, [quad] * 2 + [quad + 2] * 2
            sums = self.dot(sums, codes.shuffle(rows), inputs.shuffle(tokens))
        return sums


def runnable(isa):
    if isa in supported():
        return isa
    features, shape = supported()[0].features, (isa.lanes, isa.registers, isa.streams, isa.ahead)
    return StandIn(f"like-{isa.name}", "any", features, *shape, isa)


def isas(quick=("avx2", "generic")):
    """Every instruction set. `make test` has the ones named, and the one that this CPU uses."""
    return [
        pytest.param(
            runnable(isa),
            id=runnable(isa).name,
            marks=() if isa.name in quick or isa == supported()[0] else pytest.mark.heavy,
        )
        for isa in ISAS.values()
        # Arm's sets run under emulation. avx512 is avx512-bf16 with one micro-kernel fewer. The
        # others differ from a set of their width in matmuls alone, which have a test of their own.
        if isa in supported()
        or isa.name not in ("neon-i8mm", "neon", "avx512", "avx2-vnni", "avx512-bw")
    ]


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def whole_numbers(random, rows, columns, block=32, first=127, others=127):
    """Values that codes hold exactly, with another scale for each block. By default, bytes."""
    x = random.integers(-others, others + 1, (rows, columns)).astype(np.float32)
    x[:, ::block] = first
    scales = np.float32(2.0 ** random.integers(-2, 3, (rows, columns // block + 1)))
    return x * np.repeat(scales, block, axis=1)[:, :columns]


# For `Int16`. With larger others, a block could be too long to keep its scale.
whole_words = partial(whole_numbers, block=128, first=32767, others=2900)


def whole_fours(random, rows, columns):
    """For `DotWholeBytes`. In each group, one sign's codes add up to 126, and the step differs."""
    groups = random.integers(-42, 43, (rows, columns // 32, 8, 4))
    groups[..., 0] = 126 - groups[..., 1:].clip(0).sum(axis=-1)
    steps = random.choice([-4, -1, -0.25, 0.125, 0.5, 2], (*groups.shape[:-1], 1))
    groups = np.float32(random.permuted(groups, axis=-1) * steps)
    return groups.reshape(rows, -1, 8, 2, 2).swapaxes(2, 3).reshape(rows, columns)


def random_tensor(random, kind, rows, columns):
    """Random bits, so that every code and every bit of each scale is used."""
    if kind in ("F32", "F16", "BF16"):
        return Tensor.of(kind, whole_words(random, rows, columns) / 4096).converted(kind)
    values, size = quants.block_size(kind)
    blocks = random.integers(0, 256, (rows, columns // values, size), np.uint8)
    set_scales(blocks, kind, lambda: normal(random, rows, columns // values, 1))
    stored = blocks.reshape(rows, -1)
    return Tensor(kind, kind, (rows, columns), lambda start, stop: stored[start:stop])


def set_scales(blocks, kind, draw):
    """Give the scales that could be infinite, or too large to sum, the values of `draw()`."""
    offset = 0
    for field in LAYOUTS[kind].fields:
        if field.name in ("d", "dmin", "m"):
            blocks[..., offset : offset + 2] = np.float16(draw()).view(np.uint8)
        offset += field.size
    if kind == "MXFP4":
        blocks[..., :1] = np.float32(draw()).view(np.uint32) >> 23
    elif kind == "IQ1_M":
        nibbles = np.float16(draw()).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4


@dataclass(frozen=True)
class Body:
    """`function(ops, rows of the table, *parts)`"""

    table: Tensor
    function: object
    parts: tuple

    def __call__(self, ops):
        return ops.outputs(self.function(ops, ops.embed(self.table, "tokens"), *self.parts))


def network(table, width, function, *parts, length=1024):
    table = table if isinstance(table, Tensor) else Tensor.of("table", table)
    return Network("test", Body(table, function, parts), None, width, table.rows, length)


def attention_network(random, heads, tokens=700):
    """Each token has its own random queries, keys and values."""
    widths = [heads.count * heads.size, *[heads.kv_count * heads.size] * 2]
    tables = [Tensor.of("part", normal(random, tokens, width)) for width in widths]

    def attend(ops, queries, keys, values, heads):
        return ops.attention(queries, ops.embed(keys, "tokens"), ops.embed(values, "tokens"), heads)

    return network(tables[0], widths[0], attend, *tables[1:], heads)


def matmul_network(inputs, weight, bias=None):
    return network(inputs, weight.rows, lambda ops, x, w: ops.linear(x, w), Linear(weight, bias))


def as_encoder(net):
    """`net`, with attention in both directions among its parts, which it never runs."""
    body = net.body
    parts = *body.parts, Heads(1, 1, 8, 1.0, causal=False)
    return replace(net, body=Body(body.table, lambda *own: body.function(*own[:-1]), parts))


def cpu(net, isa, exact=False, threads=None):
    return CpuProgram(net, PackedWeights(net, isa, exact), threads)


def spoiled(stored):
    return np.full_like(stored, 0xFF if stored.dtype == np.uint8 else np.nan)


def run(program, sequences, chunk=None, kv_type="f16", visit=None, wrong=0):
    """Each sequence's hidden states. Every step takes the next `chunk` tokens of each.

    `visit(executor, length, pages)` is called before each step. With `wrong`, each step ends in as
    many drafts as it may, and so many of those are extra tokens, which the next step takes back.
    """
    longest = max(map(len, sequences))
    chunk, width = chunk or longest, -(-longest // PAGE_TOKENS)
    pages = np.random.default_rng(0).permutation(len(sequences) * width).reshape(-1, width)
    capacity = Capacity(
        sum(min(chunk, len(s)) + wrong for s in sequences), len(pages), pages.size, kv_type
    )
    executor = program.executor(capacity)
    for page in range(pages.size):  # what an earlier, faulty request may have left
        executor.write_page(page, [spoiled(x) for x in executor.read_page(page)])
    for slot in range(len(sequences) * isinstance(program, CpuProgram)):
        executor.write_state(slot, 300, [spoiled(x) for x in executor.read_state(slot, 300)])
    results = [[] for _ in sequences]
    for start in range(0, longest, chunk):
        if visit:
            visit(executor, start, pages)
        live = [i for i, sequence in enumerate(sequences) if len(sequence) > start]
        parts = [np.pad(sequences[i][start : start + chunk], (0, wrong)) for i in live]
        offsets = np.cumsum([0, *map(len, parts)])
        step = Step(
            tokens=np.concatenate(parts),
            positions=np.concatenate([start + np.arange(len(part)) for part in parts]),
            token_types=np.zeros(offsets[-1]),
            offsets=offsets,
            pages=pages[live],
            slots=np.array(live),
            outputs=np.arange(offsets[-1]),
            logits=0,
            drafts=dict.fromkeys(live, MOST_DRAFTS) if wrong else {},
        )
        arrays = {k: v.astype(np.int32) for k, v in vars(step).items() if np.ndim(v)}
        hidden = executor.forward(replace(step, **arrays)).hidden.copy()
        for i, rows in zip(live, np.split(hidden, offsets[1:-1]), strict=True):
            results[i].append(rows[: len(rows) - wrong])
    return [np.concatenate(rows) for rows in results]
