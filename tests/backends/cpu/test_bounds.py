"""Kernels stay in bounds: all that they are given lies against pages that cannot be touched.

A stray access kills the process, so the tests run this file as a program.
"""

import ctypes
import importlib
import mmap
import pkgutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from dunnock import ModelConfig, machine
from dunnock.backends.cpu import executor, kernels, shortlist
from dunnock.backends.cpu.attention_tasks import SPARE_PARTIALS
from dunnock.backends.cpu.jit.isa import CACHE_LINE, ISAS, supported
from dunnock.backends.cpu.kernels.cache import SPAN
from dunnock.backends.cpu.kernels.ceilings import READ_BYTES, MultiplyAdd, ReadMemory
from dunnock.backends.cpu.kernels.dispatch import Board, ReadClock, Replay, WorkerLoop
from dunnock.backends.cpu.kernels.matmul import Matmul, microkernel_for
from dunnock.backends.cpu.kernels.microkernels import WIDEST_INPUT
from dunnock.backends.cpu.kernels.packing import Pack
from dunnock.backends.cpu.kernels.top_k import MOST_TOP_K
from dunnock.backends.cpu.plan import Buffer, Launch, Plan
from dunnock.backends.cpu.pool import ThreadPool
from dunnock.backends.cpu.weights import LAYOUTS, PackedWeights
from dunnock.core.executor import PAGE_TOKENS, Capacity, Step
from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Linear, Norm
from tests.backends.cpu import harness
from tests.backends.cpu.harness import (
    ONE_OF_EACH,
    attention_network,
    cpu,
    network,
    normal,
    random_tensor,
    run,
)
from tests.backends.cpu.test_adapters import adapted
from tests.backends.cpu.test_attention import BIDIRECTIONAL, CAUSAL, heads
from tests.backends.cpu.test_experts import NETWORKS as MIXTURES
from tests.backends.cpu.test_recurrent import NETWORKS as RECURRENT
from tests.backends.cpu.test_rows import rotated
from tests.backends.cpu.test_shortlist import as_logits
from tests.contexts import feed, new_context, random_tokens
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

TESTED = list(dict.fromkeys([supported()[0].name, "avx512-bf16", "avx2", "generic"]))  # each width
GUARD = 16 << 20  # wider than any stride here, so that no access jumps it
SPARE = (
    4 * WIDEST_INPUT
)  # `columns` may read this far past its last row, and a plan's arena allows it


@cache
def libc():
    return ctypes.CDLL(None)


def guarded(size, side):
    """Zeroed bytes whose `side`, "start" or "end", touches a forbidden page."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
    for guard in (whole[:GUARD], whole[-GUARD:]):
        address = ctypes.c_void_p(guard.ctypes.data)
        assert libc().mprotect(address, ctypes.c_size_t(GUARD), 0) == 0
    return whole[GUARD + (room - size) * (side == "end") :][:size]


@contextmanager
def guards(side, short=None, threads=2):
    """Guard every plan made inside. Yields the types of the kernels that had work to do.

    The kernel argument named `short` lacks two cache lines at that side.
    """
    mappings, seen, scratches = {}, set(), []
    shift = 2 * CACHE_LINE if side == "end" else -2 * CACHE_LINE
    stale = 0xFF if side == "end" else 0  # reused memory holds anything

    def allocate(size):
        memory = guarded(size, side)
        mappings[id(memory.base)] = memory
        return memory

    def copied(array):
        copy = allocate(array.nbytes).view(array.dtype)
        copy[:] = array.ravel()
        return copy

    class GuardedPlan(Plan):
        def __init__(self, launches, threads):
            cut = {x.arguments["x"] for x in launches if x.arguments.get("offset")}
            self.own = {}
            for buffer in {buffer for launch in launches for buffer in launch.buffers}:
                self.own[buffer] = allocate(buffer.size + SPARE * (buffer in cut))
                self.own[buffer][:] = stale
            self.short = {id(x.arguments[short]) for x in launches if short in x.arguments}
            super().__init__(launches, threads)
            self._replay[:2] = copied(self._calls).ctypes.data, copied(self._starts).ctypes.data

        def _resolve(self, argument, word):
            if isinstance(argument, Buffer):
                address = self.own[argument].ctypes.data
            elif isinstance(argument, np.ndarray):  # what changes between steps is guarded already
                is_guarded = id(argument.base) in mappings
                address = (argument if is_guarded else copied(argument)).ctypes.data
            else:
                return super()._resolve(argument, word)
            return address + shift * (id(argument) in self.short)

        def bind(self, address, memory):
            is_embeddings = memory.ndim == 1 and memory.dtype == np.float32
            super().bind(address, copied(memory) if is_embeddings else memory)

        def view(self, buffer):
            return self.own[buffer][: buffer.size]

        def run(self, parts, weight=1, slices=1):
            """Half a stage at a time, each with just the scratch memory that it asks for."""
            sizes = [max(x.kernel.scratch_size for x in stage) for stage in self._stages]
            scratches[:] = np.repeat(sizes, 2).tolist()
            super().run(len(self._stages), slices=2)
            seen.update(type(x.kernel) for stage in self._stages for x in stage if x.count[0])
            for buffer, memory in self.own.items():
                assert (memory[buffer.size :] == stale).all(), "the spare lines were written"

    areas = {}

    def prepare(pool, threads, scratch_size, prepare=ThreadPool._prepare):
        prepare(pool, threads, 0)
        if (size := scratches.pop(0)) not in areas:
            areas[size] = [allocate(size).ctypes.data for _ in range(2)]
        first, second = areas[size]
        pool._board[Board.SCRATCH] = first + shift * (short == "scratch")
        pool._board[Board.SCRATCH_STRIDE] = second - first

    def packed(weights, tensor, packed=PackedWeights.__getitem__):
        matrix, memory = packed(weights, tensor)
        return matrix, copied(memory[: matrix.size])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "allocate", allocate)
        patch.setattr(machine, "usable_cores", lambda: threads)
        patch.setattr(executor, "Plan", GuardedPlan)
        patch.setattr(shortlist, "Plan", GuardedPlan)
        patch.setattr(ThreadPool, "_prepare", prepare)
        patch.setattr(PackedWeights, "__getitem__", packed)
        yield seen


def fed(program, *feeds, kv_type="f16"):
    """Each feed is some sequences' lengths and a chunk size. Its first step is at full capacity."""
    ids = np.arange(program.network.vocabulary)[::-1]  # from the table's last row, round and round
    sequences = [([np.resize(ids, n) for n in lengths], chunk) for lengths, chunk in feeds]
    return [rows for tokens, chunk in sequences for rows in run(program, tokens, chunk, kv_type)]


def matmuls(kind, isa, exact=False, at_load=False):
    """`at_load` quantizes an encoder's weights from floats."""
    random, block, results = np.random.default_rng(0), quants.block_size(kind)[0], []
    for rows, columns in ((1, block), (65, 3 * block + 32 * (block == 1)), (128, 1024 + block)):
        weight, x = random_tensor(random, kind, rows, columns), normal(random, 8, columns)
        if at_load:
            weight = Tensor.of("w", weight.floats()).converted(kind)

        def body(ops, x, linear):
            return ops.linear(x, linear, residual=ops.linear(x, linear))

        net = network(x, rows, body, Linear(weight, normal(random, rows)))
        program = cpu(harness.as_encoder(net) if at_load else net, isa, exact)
        group = program.weights.matmul(program.weights[weight][0].layout).micro.token_group
        results += fed(program, *(([count], None) for count in (1, 5, 13, group + 1)))
        for parts in ([], [Linear(weight)]):  # a table alone, and one that is packed as a head
            table = network(weight, columns, lambda ops, x, *_: x, *parts)
            results += fed(cpu(table, isa, exact), ([rows], None))
    return results


def rows(width, isa):
    random = np.random.default_rng(0)
    norms = [Norm(normal(random, width), 0.1, normal(random, width), c) for c in (False, True)]

    def body(ops, x):
        for norm in norms:
            x = ops.add(ops.norm(x, norm), ops.scale(x, 0.5))
        x = ops.activate(ops.activate(x, "gelu"), "silu", times=x)
        x = ops.activate(ops.columns(x, 0, 1), "sigmoid", times=x)
        return ops.columns(x, width - 1, width)

    def multiplied(ops, x, whole, last):
        """Matmuls read the widest runs of a row."""
        return ops.linear(body(ops, x), last, residual=ops.linear(ops.norm(x, norms[1]), whole))

    table, linears = (
        normal(random, 9, width),
        [random_tensor(random, "F32", 1, n) for n in (width, 1)],
    )
    nets = network(table, 1, body), network(table, 1, multiplied, *map(Linear, linears))
    return [x for net in nets for x in fed(cpu(net, isa), ([1], None), ([9], None))]


def attention(layer, isa, kv_type="f16"):
    """Sequences of the longest length, which ends in mid-page or fills the last one."""
    net, results = attention_network(np.random.default_rng(0), layer), []
    for length in (1, 2 * PAGE_TOKENS, SPAN + 1):
        if layer.query_scales is not None:
            cut = replace(layer, query_scales=layer.query_scales[:length])
            net = attention_network(np.random.default_rng(0), cut)
        feeds = [([length], None), ([length, 1, length], None), ([1] * 33, None)]
        feeds += [([length] * 2, chunk) for chunk in (16, 21) if layer.causal]
        results += fed(cpu(replace(net, max_length=length), isa), *feeds, kv_type=kv_type)
    return results


def split_spans(isa):
    """Decode the last position of sequences whose spans take every spare partial result.

    They share their first spans.
    """
    count, spans = 8, SPARE_PARTIALS // 8
    net = attention_network(np.random.default_rng(0), CAUSAL["smallest"])
    pages = np.arange(count * spans * SPAN // PAGE_TOKENS, dtype=np.int32).reshape(count, -1)
    pages[:, : 2 * SPAN // PAGE_TOKENS] = pages[0, : 2 * SPAN // PAGE_TOKENS]
    program = cpu(replace(net, max_length=spans * SPAN), isa)
    each, offsets = np.arange(count, dtype=np.int32), np.arange(count + 1, dtype=np.int32)
    positions = np.full_like(each, spans * SPAN - 1)
    step = Step(each, positions, each * 0, offsets, pages, each, each, logits=0)
    return [program.executor(Capacity(count, count, pages.size, "f16")).forward(step).hidden.copy()]


def image_rows(width, isa):
    """Embeddings replace the first and last rows, and their second half is then added."""

    def body(ops, x):
        return ops.clip(ops.splice(ops.splice(x, 0, False), width, True), -1.0, 1.0)

    random, each = np.random.default_rng(0), np.arange(9, dtype=np.int32)
    program = cpu(network(normal(random, 9, width), width, body), isa)
    step = Step(each, each, each * 0, each[[0, -1]] + each[:2], each[None, :1], each[:1], each, 0)
    step = replace(step, embeddings=normal(random, 2, 2 * width), embedded=each[[0, -1]])
    return [program.executor(Capacity(9, 1, 1, "f16")).forward(step).hidden.copy()]


def recurrence(net, isa):
    program = cpu(net, isa)
    drafted = run(program, [np.arange(35)], 9, wrong=3)  # this uses every entry of a journal
    return drafted + fed(program, ([1], None), ([2, 1, 35], None), ([5, 5], 2))


def experts(net, isa):
    return fed(cpu(net, isa), ([1], None), ([5], None), ([145], None))


def ceilings(isa):
    launches = [(ReadMemory(isa), {"memory": np.zeros(READ_BYTES, np.uint8)})]
    launches += [
        (MultiplyAdd(isa, x), {"zeros": np.zeros(CACHE_LINE, np.uint8)}) for x in (False, True)
    ]
    for kernel, arguments in launches:
        executor.Plan([Launch("", kernel, arguments, np.ones(1, np.int32))], None).run(1)
    return []


def packing(kind, isa):
    """Item 2 fills both panels of the matrix, each of three blocks."""
    layout = LAYOUTS[kind]
    planes = Matmul(microkernel_for(isa, layout, exact=False), layout).planes
    kernel = Pack(supported()[0], layout.fields, planes.rows, len(planes.sizes))
    source, matrix = (np.full(2 * 3 * planes.rows * layout.size(), x, np.uint8) for x in (255, 0))
    arguments = {"source": source, "matrix": matrix, "first": 0, "panels": 2, "blocks": 3}
    executor.Plan([Launch("", kernel, arguments, np.int32([3]))], None).run(1)
    return []


def shortlists(isa):
    random, results = np.random.default_rng(0), []
    for width in (1, MOST_TOP_K, 129, 1024):
        for values in (normal(random, 3, width), np.zeros((3, width), np.float32)):
            short = shortlist.Shortlist(isa, len(values), width, None)
            results.append(short(as_logits(values), min(width, MOST_TOP_K)).values.copy())
    return results


def whole_model(folder, precision):
    sizes = {"vocab_size": 321, "max_position_embeddings": 77, "tie_word_embeddings": True}
    model = ModelConfig(precision=precision).load(tiny_model(folder, "qwen3", **sizes))
    return [feed(new_context(model, 77, n_batch, 1), random_tokens(77)) for n_batch in (1, 77)]


def cases(isa, folder):
    kinds = LAYOUTS if isa == supported()[0] else ONE_OF_EACH
    found = {f"matmul {kind}": partial(matmuls, kind, isa) for kind in kinds}
    found |= {f"packing {kind}": partial(packing, kind, isa) for kind in kinds}
    found |= {f"exact {kind}": partial(matmuls, kind, isa, True) for kind in ("F32", "Q5_1")}
    found |= {f"rows {width}": partial(rows, width, isa) for width in (1, 33, 64, 127)}
    found |= {f"causal {name}": partial(attention, x, isa) for name, x in CAUSAL.items()}
    found |= {
        f"encoder {name}": partial(attention, x, isa, "f32") for name, x in BIDIRECTIONAL.items()
    }
    for kv_type, window in (("q8_0", None), ("q8_0", 50), ("q4_0", None)):
        layer = heads(4, 2, 96, pairs=0, window=window)
        found[f"{kv_type} cache, window {window}"] = partial(attention, layer, isa, kv_type)
    found |= {name: partial(recurrence, net, isa) for name, net in RECURRENT.items()}
    found |= {name: partial(experts, net, isa) for name, net in MIXTURES.items()}
    found["rotations"] = lambda: fed(cpu(rotated(64, 192), isa), ([1], None), ([9], None))
    found |= {"split spans": partial(split_spans, isa), "ceilings": partial(ceilings, isa)}
    found |= {f"image rows {width}": partial(image_rows, width, isa) for width in (1, 33, 64)}
    for width, inner, kind in ((33, 128, "F32"), (128, 130, "F16"), (96, 64, "Q8_0")):
        found[f"adapters on {kind}"] = partial(adapted, isa, width, inner, kind, kind == "F32")
    found["shortlists"] = partial(shortlists, isa)
    found["quantized at load"] = partial(matmuls, "Q8_0", isa, at_load=True)
    if isa == supported()[0]:
        found["pairs of tokens"] = partial(matmuls, "Q5_1", harness.runnable(ISAS["neon-i8mm"]))
        found |= {f"model {x}": partial(whole_model, folder, x) for x in ("auto", "q4_0")}
    return found


def kernel_types():
    names = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
    modules = [importlib.import_module(f"{kernels.__name__}.{name}") for name in names]
    types = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    return {x for x in types if hasattr(x, "run")} - {
        ReadClock,
        Replay,
        WorkerLoop,
    }  # the pool's own


def run_all(isa_name, folder):
    ran = set()
    for name, case in cases(harness.runnable(ISAS[isa_name]), folder).items():
        results = []
        for side in ("end", "start"):
            print(f"{name}, guarded at the {side}", flush=True)
            with guards(side) as seen:
                results.append(case())
            ran |= seen
        for first, second in zip(*results, strict=True):
            assert np.isfinite(first).all()
            np.testing.assert_array_equal(first, second)
    assert ran == kernel_types(), f"no case runs {kernel_types() - ran}"


def run_short(name, side, argument):
    # If two threads fault at once, the second ends the process before the first says where.
    with guards(side, short=argument, threads=1):
        cases(supported()[0], None)[name]()


def in_a_process(function, *arguments):
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"from tests.backends.cpu.test_bounds import {function.__name__} as f; f(*sys.argv[1:])"
    )
    command = [sys.executable, "-X", "faulthandler", "-c", program, *arguments]
    root = Path(__file__).parents[3]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)


@pytest.mark.heavy
@pytest.mark.parametrize("isa", TESTED)
def test_every_kernel_stays_in_bounds_and_reads_nothing_stale(isa, tmp_path):
    done = in_a_process(run_all, isa, tmp_path)
    assert done.returncode == 0, f"in {done.stdout.splitlines()[-1:]}:\n{done.stderr}"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("case", "side", "argument"),
    [
        ("rows 127", "end", "out"),
        ("matmul Q8_0", "end", "bias"),
        ("matmul Q8_0", "start", "weights"),
        ("matmul Q8_0", "start", "scratch"),
        ("causal smallest", "end", "cache"),
        ("grouped delta", "start", "states"),
        ("delta", "end", "journals"),
    ],
)
def test_memory_that_is_too_short_is_caught(case, side, argument):
    done = in_a_process(run_short, case, side, argument)
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS), done.stderr
    assert "in replay" in done.stderr
