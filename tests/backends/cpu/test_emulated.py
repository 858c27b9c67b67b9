"""The NEON kernels, compiled and run by an arm64 Python under qemu."""

import re

import numpy as np
import pytest

from tests.logits import from_dunnock, mean_kl
from tests.other_pythons import OtherPython
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy

I8MM_CPU = "max,sve=off,pauth=off"  # without two extensions that are slow to emulate
PRELUDE = """
import platform, sys
from dunnock.backends.cpu.jit.isa import choose
assert (platform.machine(), choose().name) == ("aarch64", "neon")
"""
# Arm has a register that gives the rate of its clock.
CLOCK = """
import ctypes
from dataclasses import dataclass
from dunnock.backends.cpu import pool
from dunnock.backends.cpu.jit import compiler, trace

@dataclass(frozen=True)
class Rate:
    isa: object
    def run(self, item, out):
        out.store(trace.instruction(trace.I64, 'call i64 asm "mrs $0, cntfrq_el0", "=r"()'))

rate = ctypes.c_int64()
compiler.llvm.initialize_native_asmparser()
compiler.Native(*compiler.load([Rate(choose())]).values())(None, 0, ctypes.addressof(rate))
print(pool.shared_pool()._board[pool.Board.YIELD_TICKS] / rate.value)
"""

MATMULS = "test_matmul.py::test_matmuls_are_right_and_have_the_same_bits_at_every_batch_size"
RECURRENCES = "test_recurrent.py::test_recurrences_match_the_reference_however_they_are_fed"
ADAPTERS = "test_adapters.py::test_updates_are_right_and_have_the_bits_that_they_have_alone"
KERNEL_TESTS = [
    *(f"{MATMULS}[{kind}-neon]" for kind in ("Q8_0", "Q4_1", "Q4_K", "IQ4_NL", "BF16", "MXFP4")),
    "test_matmul.py::test_the_largest_codes_and_inputs_do_not_overflow[Q8_0-neon]",
    "test_matmul.py::test_the_largest_codes_and_inputs_do_not_overflow[Q4_K-neon]",
    "test_attention.py::test_causal_attention_matches_the_reference_however_it_is_fed[smallest-neon]",
    "test_attention.py::test_a_quantized_cache_matches_the_reference_however_it_is_fed[96-32-50-q4_0-neon]",
    "test_rows.py::test_activations[gelu-neon]",
    "test_rows.py::test_norms[100-True-neon]",
    "test_rows.py::test_float16_is_read_and_rounded_as_numpy_does[neon]",
    f"{RECURRENCES}[grouped delta-neon]",
    *(f"{ADAPTERS}[{kind}-neon]" for kind in ("F32", "F16", "Q8_0")),
]

MODEL = """
import numpy as np
from dunnock import ModelConfig, machine
from tests.contexts import feed, new_context
from tests.logits import TOKENS, from_dunnock

machine.usable_cores = lambda: 3
folder, out = sys.argv[1:]
whole = from_dunnock(folder, backend="cpu", precision="q8_0")
for threads, n_batch in ((1, 96), (3, 7)):
    model = ModelConfig(precision="q8_0", threads=threads).load(folder)
    np.testing.assert_array_equal(feed(new_context(model, n_batch=n_batch), TOKENS), whole[-1])
np.save(out, whole)
"""


@pytest.fixture(scope="module")
def emulate():
    """Runs a program with its arguments, and gives what it printed."""
    python = OtherPython("arm64-python")
    return lambda program, *arguments: python.output("-c", PRELUDE + program, *arguments)


def test_each_arm_cpu_gets_the_kernels_that_it_can_run():
    python, info = OtherPython("arm64-python"), ("-m", "dunnock", "info")
    assert "neon kernels" in python.output(*info)
    assert "neon kernels" in python.output(*info, DUNNOCK_ISA="neon")
    assert "neon-i8mm kernels" in python.output(*info, QEMU_CPU=I8MM_CPU)
    assert "generic kernels" in python.output(*info, QEMU_CPU="cortex-a72")  # a Raspberry Pi 4


def test_workers_yield_their_core_at_least_every_tenth_of_a_millisecond_on_a_slow_clock(emulate):
    assert 0 < float(emulate(CLOCK)) < 1.01e-4


def test_the_kernels_own_tests_pass(emulate):
    tests = [f"tests/backends/cpu/{name}" for name in KERNEL_TESTS]
    options = ["-q", "--assert=plain", "-p", "no:cacheprovider"]
    output = emulate("import pytest; sys.exit(pytest.main(sys.argv[1:]))", *options, *tests)
    assert re.search(rf"^{len(tests)} passed", output, re.MULTILINE), output


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K"])
def test_i8mm_multiplies_rightly_and_with_the_bits_of_the_dot_product(kind):
    """The test compares every batch size with single tokens, which `sdot` multiplies."""
    test = f"tests/backends/cpu/{MATMULS}[{kind}-neon-i8mm]"
    options = "-m", "pytest", "-q", "--assert=plain", "-p", "no:cacheprovider"
    assert "1 passed" in OtherPython("arm64-python").output(*options, test, QEMU_CPU=I8MM_CPU)


def test_a_model_gives_the_same_bits_on_any_threads_and_agrees_with_the_reference(
    emulate, tmp_path
):
    folder = tiny_model(tmp_path / "model", "qwen3")
    emulate(MODEL, folder, tmp_path / "logits.npy")
    exact, rounded = (from_dunnock(folder, precision=precision) for precision in ("f32", "q8_0"))
    # Inputs are rounded to eight bits as the weights were, which costs about as much again.
    assert mean_kl(rounded, np.load(tmp_path / "logits.npy")) < 1.5 * mean_kl(exact, rounded)
