"""A mistake in a kernel is refused with its file and line, and with what to write instead."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pytest

from dunnock.backends.cpu.jit import compiler, trace
from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.jit.trace import I32, Address, In, KernelError, Out, Value, select
from dunnock.backends.cpu.kernels.math import minimum
from dunnock.backends.cpu.plan import Launch, Plan

# A kernel's body, whose faulty line is the one that ends in `#` or else the last; and the advice.
# `n` is an int64, `x` is eight floats, `source` is read and `out` is written.
MISTAKES = [
    ("if n == 0: pass", "`with when(...)`"),
    ("if n != 0: pass", "`with when(...)`"),
    ("if 0 == n: pass", "`with when(...)`"),
    ("while n < 3: pass", "`while_loop`"),
    ("bool(n)", "`select`"),
    ("n < 1 and n > 2", "`&`"),
    ("n < 1 or n > 2", "`|`"),
    ("0 < n < 2", "`&`"),
    ("not n", "`== 0`"),
    ("n in (1, 2)", "comparisons joined by `|`"),
    ("n in {1, 2}", "compare it with `==`"),
    ("{1: 2}[n]", "compare it with `==`"),
    ("1 in x", "`.lane`"),
    ("min(n, 3)", "`minimum`"),
    ("max(3, n)", "`maximum`"),
    ("range(n)", "write `loop`"),
    ("[1, 2][n]", "`address.load(type, index)`"),
    ("int(n)", "`.to(type)`"),
    ("float(n)", "`.to(type)`"),
    ("math.sqrt(n)", "not a Python number"),
    ("x[0]", "`.lane`"),
    ("-x", "`0 - x`"),
    ("n ** 2", "unsupported operand"),
    ("x + n", "i64 meets <8 x float>: convert"),
    ("minimum(n, n.to(I32))", "i32 meets i64: convert"),
    ("x * source.load(F32 * 4)", "<4 x float> is not <8 x float>"),
    ("n * 0.5", "0.5 is not an i64"),
    ("n / 2", "i64 has no such operator"),
    ("x & 1", "<8 x float> has no such operator"),
    ("(n > 0) + (n > 1)", "i1 has no such operator"),
    ("x.to(I32)", "`round_to_int`"),
    ("x.lane(8)", "from 0 to 7"),
    ("x.shuffle([0, -1])", "from 0 to 7"),
    ("source - 4", "`address + bytes`"),
    ("4 + source", "`address + bytes`"),
    ("source.load(F32, x.lane(0))", "one integer, not float"),
    ("out.store(1.0)", "`constant(type, number)`"),
    ("(source + 4).store(x)", "declare it as `Out` or `InOut`"),
    ("source.atomic('add', 1)", "declare it as `Out` or `InOut`"),
    ("select(n > 0, 1, 2)", "`constant(type, number)`"),
    ("select(x > 0, n, 2)", "the condition is <8 x i1>"),
    ("with when(n): pass", "write a comparison"),
    ("with when(True): pass", "a Python `if`"),
    ("for i in loop(n, 0, -1): pass", "only counts up"),
    ("if Variable(0) == 0: pass", "`variable.value`"),
    ("if Variable(0) != 0: pass", "`variable.value`"),
    ("x * Variable(x)", "`variable.value`"),
    ("Variable(0).value = x", "<8 x float> meets i64"),
    ("for i in loop(0, n):\n  x = x + 1\nout.store(x)", "make a `Variable` before"),
    ("with when(n > 0):\n  place = out + 4\nplace.store(x)", "make a `Variable` before"),
    ("with when(n > 0):\n  y = x + 1\nwith when(n < 0):\n  x * y", "make a `Variable` before"),
    ("with when(n > 0):\n  y = Variable(x)\ny.value", "make a `Variable` before"),
    ("for i in loop(0, n):  #\n  break", "`while_loop`"),
    ("with when(n > 0):\n  for i in loop(0, n):  #\n    break", "`while_loop`"),
    # LLVM's parser and verifier find these.
    ("n.to(I8).view(I32)", "zero element vector"),
    ("statement('store i64 1.5, ptr null')", "floating point constant invalid"),
    ("x + 1\nintrinsic('sqrt.v8f32', I64, x)  #\nx + 2", "ntrinsic"),
    ("x + 1\nintrinsic('no.such.thing', None)  #\nx + 2", "ntrinsic"),
    ("intrinsic('prefetch.p0', None, out, *[n.to(I32)] * 3)", "immarg"),
]


@pytest.mark.parametrize(("body", "advice"), MISTAKES)
def test_a_mistake_is_refused_with_its_line_and_a_way_out(body, advice):
    code = compile(body, "mine.py", "exec")

    class Faulty:
        isa = supported()[0]

        def run(self, n: Value, scratch: Address, *, source: In, out: Out) -> None:
            given = {"n": n, "x": source.load(trace.F32 * 8), "source": source, "out": out}
            exec(code, vars(trace) | given | {"__name__": "mine", "math": math, "minimum": minimum})

    line = body.partition("#")[0].count("\n") + 1
    with pytest.raises(KernelError, match=rf"(?s)^mine.py:{line}: .*{re.escape(advice)}"):
        compiler.load([Faulty()])


def test_equality_is_computed_when_the_kernel_runs():
    @dataclass(frozen=True)
    class Compare:
        isa, scratch_size = supported()[0], 0

        def run(self, item: Value, scratch: Address, *, source: In, out: Out) -> None:
            x, zeros = source.load(trace.F32 * 4), trace.constant(I32 * 4, 0)
            for row, condition in enumerate([x == 0, x != 0]):
                out.store(select(condition, 1, zeros), row)

    x, out = np.float32([0, -0.0, 1, np.nan]), np.zeros((2, 4), np.int32)
    Plan([Launch("", Compare(), {"source": x, "out": out}, np.ones(1, np.int32))], None).run(1)
    np.testing.assert_array_equal(out, [x == 0, x != 0])
