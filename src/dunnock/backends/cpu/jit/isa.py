"""Instruction sets: all that differs between CPUs is in this file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import ClassVar, Literal

import llvmlite.binding as llvm

from dunnock import machine
from dunnock.backends.cpu.jit.trace import (
    BF16,
    F16,
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    alike,
    constant,
    constants,
    instruction,
    intrinsic,
    select,
)
from dunnock.errors import UnsupportedModel

CACHE_LINE = 64  # bytes
_OVERRIDE = "DUNNOCK_ISA"
_F16_MAX = 65504.0


@dataclass(frozen=True)
class Isa:
    """Vector primitives in portable LLVM. Subclasses swap in a CPU's own instructions."""

    name: str
    machine: Literal["x86_64", "aarch64", "any"] = "any"
    features: tuple[str, ...] = ()  # as LLVM names them
    lanes: int = 4  # of 32 bits
    registers: int = 16
    # These defaults read weights fastest on Zen 3 and Skylake. Zen 5 needs others.
    streams: int = 4  # of weights, which a thread reads at once
    ahead: int = 512  # the prefetch distance, in bytes past the end of the block in use

    tuning: ClassVar[tuple[str, ...]] = ()  # features that only steer LLVM's choice of instructions
    # Whether `dot` sums in 16 bits: two sums a lane, over bytes 0 and 1, and 2 and 3. They wrap, so
    # only the finished sums have to fit, and codes must be below 128.
    narrow_sums: ClassVar[bool] = True
    signed_codes: ClassVar[bool] = False  # whether `dot` reads its codes as signed bytes

    @property
    def fast_words(self) -> bool:
        """Whether `dot_words` does more multiply-adds in a cycle than `fma`."""
        return self.machine == "x86_64"

    @property
    def fast_look_up(self) -> bool:
        """Whether `look_up` is one instruction."""
        return self.machine != "any"

    @property
    def fast_bfloat(self) -> bool:
        """Whether `dot_bfloat` is one instruction."""
        return "avx512bf16" in self.features

    @property
    def permutes_bytes(self) -> bool:
        """Whether there is `permute`, and `pick_bits` is one instruction."""
        return "avx512vbmi" in self.features and self.machine == "x86_64"

    @property
    def multiplies_matrices(self) -> bool:
        """Whether there is `dot_matrices`."""
        return "i8mm" in self.features

    def dot(self, sums: Value, codes: Value, inputs: Value) -> Value:
        """Each lane of `sums` gains the dot product of its four codes and four signed inputs."""
        codes, inputs = codes.view(I16), inputs.view(I16)
        low = (codes & 0xFF) * (inputs << 8).shift_signed(8)
        return (sums.view(I16) + low + (codes >> 8) * inputs.shift_signed(8)).view(I32)

    def dot_matrices(self, sums: Value, codes: Value, inputs: Value) -> Value:
        """Lane `2 * i + j` gains the dot product of half `i` of `inputs` and half `j` of `codes`.

        Each half is eight signed bytes.
        """
        name = "aarch64.neon.smmla.v4i32.v16i8"
        return intrinsic(name, sums.type, sums, inputs.view(I8), codes.view(I8))

    def widen(self, sums: Value) -> Value:
        """What `dot` has summed, as one int32 a lane."""
        if not self.narrow_sums:
            return sums
        return self.dot_words(constant(sums.type, 0), sums, constant(sums.type, 0x00010001))

    def dot_words(self, sums: Value, x: Value, y: Value) -> Value:
        """Each lane of `sums` gains the dot product of its two pairs of int16."""
        products = x.view(I16).to(I32) * y.view(I16).to(I32)
        count = products.type.lanes
        return sums + (products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2)))

    def dot_bfloat(self, sums: Value, x: Value, y: Value) -> Value:
        """Each lane of `sums` gains the dot product of its two pairs of bfloat16."""
        high, low = ([v.view(I32) << shift & 0xFFFF0000 for v in (x, y)] for shift in (0, 16))
        for a, b in (high, low):
            sums = self.fma(a.view(F32), b.view(F32), sums)
        return sums

    def look_up(self, table: Value, indexes: Value) -> Value:
        """The bytes of a 16-byte `table` that the bytes of `indexes` name."""
        found = constant(I8 * indexes.type.size, 0)
        for index in range(16):
            found = select(indexes.view(I8) == index, table.lane(index), found)
        return found.view(I32)

    def permute(self, table: Sequence[int], indexes: Value) -> Value:
        """Like `look_up`, in a table of 64 or 128 bytes. The bits above an index are ignored."""
        first, indexes = constants(I8, table[:64]), indexes.view(I8)
        if len(table) == 64:
            return intrinsic("x86.avx512.permvar.qi.512", first.type, first, indexes).view(I32)
        name, second = "x86.avx512.vpermi2var.qi.512", constants(I8, table[64:])
        return intrinsic(name, first.type, first, indexes, second).view(I32)

    def pick_bits(self, words: Value, starts: Sequence[int]) -> Value:
        """Byte `i` of a lane gets its bits from `starts[i]` up. Those past 31 are undefined."""
        if not self.permutes_bytes:
            parts = [(words >> start & 255) << 8 * i for i, start in enumerate(starts)]
            return reduce(Value.__add__, parts)
        control = constants(I8, [*starts, *(start + 32 for start in starts)] * 8)
        name = "x86.avx512.pmultishift.qb.512"
        return intrinsic(name, control.type, control, words.view(I8)).view(I32)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        x, y, z = alike(x, y, z)
        return x * y + z

    def from_half(self, bits: Value) -> Value:
        """float16, given as int16, to float32."""
        wide = bits.to(I32, unsigned=True)
        size = (wide & 0x7FFF) << 13
        finite = (size.view(F32) * 2.0**112).view(I32)
        return (select(size < 0x7C00 << 13, finite, size | 0x7F800000) | wide >> 15 << 31).view(F32)

    def to_half(self, x: Value) -> Value:
        """float32 to the bits of the nearest finite float16. NaN stays NaN."""
        x = select(x > _F16_MAX, _F16_MAX, x)
        return self._round_to_half(select(x < -_F16_MAX, -_F16_MAX, x))

    def _round_to_half(self, x: Value) -> Value:
        size = x.view(I32) & 0x7FFFFFFF
        # Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
        subnormal = (size.view(F32) + 0.5).view(I32) - 0x3F000000
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        half = select(size < 113 << 23, subnormal, select(size > 0x7F800000, 0x7E00, normal))
        return (half | x.view(I32) >> 31 << 15).to(I16)

    def pin(self, vector: Value) -> Value:
        """Compute `vector` here, in a register.

        Left alone, LLVM does all of a tile's loads first and its sums afterwards, spilling the
        loaded values: that halves the speed. An empty piece of assembly keeps the written order.
        """
        register = {"x86_64": "v", "aarch64": "w"}.get(self.machine)
        if register is None:
            return vector
        return instruction(
            vector.type, f'call {vector.type} asm sideeffect "", "={register},0"({vector})'
        )

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""


class _Modern(Isa):
    """Has fused multiply-add and float16 conversion."""

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        x, y, z = alike(x, y, z)
        return intrinsic(f"fma.{x.type.suffix}", x.type, x, y, z)

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def _round_to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)


class Avx(_Modern):
    """AVX2 at 8 lanes, and AVX-512 at 16."""

    def dot(self, sums: Value, codes: Value, inputs: Value) -> Value:
        name = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[self.lanes]
        pairs = intrinsic(name, sums.view(I16).type, codes.view(I8), inputs.view(I8))
        return (sums.view(I16) + pairs).view(I32)

    def dot_words(self, sums: Value, x: Value, y: Value) -> Value:
        name = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[self.lanes]
        return sums + intrinsic(name, sums.type, x.view(I16), y.view(I16))

    def look_up(self, table: Value, indexes: Value) -> Value:
        name = {8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[self.lanes]
        tables = table.shuffle([byte % 16 for byte in range(indexes.type.size)])
        return intrinsic(name, tables.type, tables, indexes.view(I8)).view(I32)

    def pause(self) -> None:
        intrinsic("x86.sse2.pause", None)


class Vnni(Avx):
    """AVX-VNNI at 8 lanes, and AVX-512 VNNI at 16."""

    tuning = ("fast-dpwssd",)  # without it, LLVM splits `dot_words` into a multiply and an add
    narrow_sums = False

    def dot(self, sums: Value, codes: Value, inputs: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        return intrinsic(name, sums.type, sums, codes.view(I8), inputs.view(I8))

    def dot_words(self, sums: Value, x: Value, y: Value) -> Value:
        name = f"x86.avx512.vpdpwssd.{32 * self.lanes}"
        return intrinsic(name, sums.type, sums, x.view(I16), y.view(I16))

    def dot_bfloat(self, sums: Value, x: Value, y: Value) -> Value:
        name = f"x86.avx512bf16.dpbf16ps.{32 * self.lanes}"
        return intrinsic(name, sums.type, sums, x.view(BF16), y.view(BF16))


class Neon(_Modern):
    narrow_sums = False
    signed_codes = True

    def dot(self, sums: Value, codes: Value, inputs: Value) -> Value:
        name = "aarch64.neon.sdot.v4i32.v16i8"
        return intrinsic(name, sums.type, sums, codes.view(I8), inputs.view(I8))

    def look_up(self, table: Value, indexes: Value) -> Value:
        return intrinsic("aarch64.neon.tbl1.v16i8", table.type, table, indexes.view(I8)).view(I32)

    def pause(self) -> None:
        intrinsic("aarch64.isb", None, constant(I32, 15))  # `yield` takes no time on most cores


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_Vnni512 = partial(Vnni, lanes=16, registers=32, streams=2, ahead=2048)

ISAS = {  # the fastest first
    isa.name: isa
    for isa in (
        _Vnni512("avx512-bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16", "avx512vbmi")),
        _Vnni512("avx512", "x86_64", (*_AVX512, "avx512vnni")),
        Avx("avx512-bw", "x86_64", _AVX512, lanes=16, registers=32),
        Vnni("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8),
        Avx("avx2", "x86_64", _AVX2, lanes=8),
        Neon("neon-i8mm", "aarch64", ("dotprod", "i8mm"), registers=32),
        Neon("neon", "aarch64", ("dotprod",), registers=32),
        Isa("generic"),
    )
}


@cache
def supported() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, the fastest first."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        # LLVM never lists these.
        has = {"dotprod": machine.has_arm_dot_product(), "i8mm": machine.has_arm_matrix_multiply()}
    else:
        has = llvm.get_host_cpu_features()
    present = {name for name, on in has.items() if on}
    return tuple(isa for isa in ISAS.values() if present.issuperset(isa.features))


def choose() -> Isa:
    """The fastest instruction set, or the one that the environment names."""
    choices = {isa.name: isa for isa in supported()}
    name = os.environ.get(_OVERRIDE, "").strip().lower() or next(iter(choices))
    if name not in choices:
        raise UnsupportedModel(f"{_OVERRIDE} is {name!r}, but this CPU runs {', '.join(choices)}")
    return choices[name]
