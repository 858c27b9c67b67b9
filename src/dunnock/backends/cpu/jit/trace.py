"""Values that write LLVM instructions as Python computes with them.

A kernel runs once, while it is compiled. Python's own loops, lists and `if` therefore unroll and
choose, at no cost later; `loop`, `when` and `Variable` make the control flow that remains. No
instruction carries a fast-math flag, so floating-point arithmetic happens exactly as written.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Annotated, Literal, Self, TypeVar


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of them: `F32 * 8`."""

    element: str
    bits: int
    lanes: int = 1

    def __mul__(self, lanes: int) -> "Type":
        return Type(self.element, self.bits, lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float")

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16, BF16, F32 = Type("half", 16), Type("bfloat", 16), Type("float", 32)
ADDRESS = Type("ptr", 64)


@dataclass
class _Function:
    lines: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    names: int = 0

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}"


_current: ContextVar[_Function] = ContextVar("function")


def statement(text: str) -> None:
    _current.get().lines.append(text)


def instruction(type: Type, text: str) -> "Value":
    name = f"%{_current.get().name()}"
    statement(f"{name} = {text}")
    return Value(type, name)


def _operator(integer: str, real: str = "", swap: bool = False) -> "_Method":
    def apply(self: "Value", other: "Operand") -> "Value":
        x, y = alike(other, self) if swap else alike(self, other)
        opcode = real if x.type.is_float else integer
        result = BOOL * x.type.lanes if "cmp" in opcode else x.type
        return instruction(result, f"{opcode} {x}, {y.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. Scalars and Python numbers broadcast. Integers are signed and wrap."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use `when` or `select`")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # for counts, never negative
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    shift_signed = _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    __eq__ = _operator("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _operator("icmp ne", "fcmp une")  # type: ignore[assignment]

    def to(self, element: Type, unsigned: bool = False) -> "Value":
        """The same numbers as another type of element."""
        old, new = self.type, element * self.type.lanes
        if old == new:
            return self
        if old.is_float:
            opcode = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            opcode = "sitofp"
        else:
            opcode = "trunc" if new.bits < old.bits else "zext" if unsigned else "sext"
        return instruction(new, f"{opcode} {self} to {new}")

    def view(self, element: Type) -> "Value":
        """The same bits as another type of element."""
        new = element * (self.type.size * 8 // element.bits)
        return self if new == self.type else instruction(new, f"bitcast {self} to {new}")

    def lane(self, index: "Value | int") -> "Value":
        return instruction(self.type * 1, f"extractelement {self}, {_index(index)}")

    def pick(self, lanes: Sequence[int]) -> "Value":
        """A vector of the given lanes."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = f"{I32 * len(lanes)} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {self}, {self.type} poison, {mask}"
        return instruction(self.type * len(lanes), text)

    def spread(self, lanes: int) -> "Value":
        """This scalar in every lane."""
        if lanes == self.type.lanes:
            return self
        vector = self.type * lanes
        return instruction(vector, f"insertelement {vector} poison, {self}, i32 0").pick(
            [0] * lanes
        )


Operand = Value | int | float
Number = TypeVar("Number", int, Value)  # for records that Python writes and kernels read
Record = TypeVar("Record")
_Method = Callable[[Value, Operand], Value]


def _literal(type: Type, number: float) -> str:
    if type.is_float:  # written as the double that equals the nearest float
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    half = 1 << type.bits - 1
    return str((int(number) + half) % (2 * half) - half)


def constant(type: Type, number: float) -> Value:
    text = _literal(type, number)
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


def constants(element: Type, numbers: Sequence[float]) -> Value:
    lanes = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
    return Value(element * len(numbers), f"<{lanes}>")


def _index(number: Value | int) -> Value:
    return number.to(I64) if isinstance(number, Value) else constant(I64, number)


def alike(*operands: Operand) -> list[Value]:
    """The operands, broadcast to one type."""
    type = max((x.type for x in operands if isinstance(x, Value)), key=lambda type: type.lanes)
    return [x.spread(type.lanes) if isinstance(x, Value) else constant(type, x) for x in operands]


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    x, y = alike(yes, no)
    return instruction(x.type, f"select {condition}, {x}, {y}")


def intrinsic(name: str, result: Type | None, *arguments: Value) -> Value:
    returns, types = result or "void", ", ".join(str(x.type) for x in arguments)
    _current.get().declarations.add(f"declare {returns} @llvm.{name}({types})")
    return call(Value(ADDRESS, f"@llvm.{name}"), result, *arguments)


def call(function: Value, result: Type | None, *arguments: Value) -> Value:
    text = f"call {result or 'void'} {function.name}({', '.join(map(str, arguments))})"
    if result is None:
        statement(text)
        return Value(BOOL, "poison")
    return instruction(result, text)


class Address(Value):
    """A place in memory. Adding to it counts bytes."""

    @classmethod
    def of(cls, value: Value) -> Self:
        return cls(ADDRESS, value.name)

    def __add__(self, offset: Value | int) -> "Address":  # type: ignore[override]
        return Address.of(instruction(ADDRESS, f"getelementptr i8, {self}, {_index(offset)}"))

    @property
    def is_set(self) -> Value:
        return instruction(BOOL, f"icmp ne {self}, null")

    def load(self, type: Type, index: Value | int = 0, pinned: bool = False) -> Value:
        """Element `index` of an array of `type`.

        A `pinned` load happens here and as often as written. That keeps LLVM from gathering a
        tile's loads early and then running out of registers.
        """
        place = self + _index(index) * type.size
        return instruction(type, f"load {'volatile ' * pinned}{type}, {place}, align 1")

    def load_int(self, index: Value | int = 0) -> Value:
        """Element `index` of an array of int32, widened for arithmetic on addresses."""
        return self.load(I32, index).to(I64)

    def load_record(self, kind: Callable[..., Record], index: Value) -> Record:
        """Element `index` of an array of named tuples of int32."""
        count = len(kind._fields)  # type: ignore[attr-defined]
        return kind(*(self.load_int(index * count + i) for i in range(count)))

    def store(self, value: Value, index: Value | int = 0) -> None:
        statement(f"store {value}, {self + _index(index) * value.type.size}, align 1")

    def load_address(self, index: Value | int = 0) -> "Address":
        """Element `index` of an array of addresses."""
        return Address.of(self.load(ADDRESS, index))

    def acquire(self) -> Value:
        """The int64 here, and with it all that its writer wrote before."""
        return instruction(I64, f"load atomic i64, {self} acquire, align 8")

    def release(self, value: Value | int) -> None:
        statement(f"store atomic {_index(value)}, {self} release, align 8")

    def update(self, operation: Literal["add", "xchg"], value: Value | int) -> Value:
        """Change the int64 here in one indivisible step, and return what it was."""
        return instruction(I64, f"atomicrmw {operation} {self}, {_index(value)} acq_rel")

    def prefetch(self) -> None:
        """Ask for this cache line. Any address will do: a prefetch never faults."""
        intrinsic("prefetch.p0", None, self, *(constant(I32, flag) for flag in (0, 3, 1)))


class Access(Flag):
    READ = auto()
    WRITE = auto()


# A kernel's signature says what it does with the memory at each address. Plans order calls by it.
In = Annotated[Address, Access.READ]
Out = Annotated[Address, Access.WRITE]  # the kernel may read back what it has written
InOut = Annotated[Address, Access.READ | Access.WRITE]


class Variable:
    """A value that loops and branches can change. It lives in a register."""

    def __init__(self, initial: Value | int) -> None:
        function, value = _current.get(), initial if isinstance(initial, Value) else _index(initial)
        self._type, self._slot = value.type, f"%{function.name()}"
        function.variables.append(f"{self._slot} = alloca {self._type}")
        self.value = value

    @property
    def value(self) -> Value:
        return instruction(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        statement(f"store {new}, ptr {self._slot}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    body, after = _current.get().name(), _current.get().name()
    statement(f"br {condition}, label %{body}, label %{after}\n{body}:")
    yield
    statement(f"br label %{after}\n{after}:")


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    top = _current.get().name()
    statement(f"br label %{top}\n{top}:")
    with when(condition()):
        yield
        statement(f"br label %{top}\n{_current.get().name()}:")


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Like `range`, at run time. Python sees one turn, with a traced counter."""
    counter = Variable(_index(start))
    with repeat(lambda: counter.value < _index(stop)):
        yield counter.value
        counter.value += step


def tiles(count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover `count` things with tiles of falling `sizes`, the last of them 1: (start, size)."""
    done = Variable(0)
    for size in sizes:
        for start in loop(done.value, count - (size - 1), size):
            yield start, size
            done.value = start + size


def trace(name: str, body: Callable[[Address, Value, Address], None], attributes: str) -> str:
    """The LLVM module of a function of an address, an integer and an address."""
    function = _Function()
    token = _current.set(function)
    try:
        body(Address(ADDRESS, "%a"), Value(I64, "%b"), Address(ADDRESS, "%c"))
    finally:
        _current.reset(token)
    head = f"define void @{name}(ptr %a, i64 %b, ptr %c) nounwind {attributes} {{"
    lines = [*sorted(function.declarations), head, *function.variables, *function.lines]
    return "\n".join([*lines, "ret void", "}"])
