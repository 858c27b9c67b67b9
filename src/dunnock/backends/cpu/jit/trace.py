"""Values that write LLVM instructions as Python computes with them.

A kernel runs once, while it is compiled. Python's own loops, lists and `if` therefore unroll and
choose, at no cost later; `loop`, `when` and `Variable` make the control flow that remains. No
instruction carries a fast-math flag, so floating-point arithmetic happens exactly as written.

A misuse raises `TypeError` where it happens, and `trace` adds the kernel's file and line.
"""

import hashlib
import inspect
import struct
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from types import FrameType
from typing import Annotated, Literal, NoReturn, TypeVar

# An error is blamed on the innermost line that is in none of these modules.
_LIBRARIES = ("dunnock.backends.cpu.jit.", "dunnock.backends.cpu.kernels.math", "contextlib")


class KernelError(Exception):
    """A mistake in a kernel's source. The message starts with its file and line."""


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
        return self.element in ("half", "bfloat", "float")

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
    commented: bool  # whether each instruction says which Python line wrote it
    lines: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    names: int = 0
    # The bodies of loops and branches that are open, outermost first, and the line of each.
    scopes: dict[str, str] = field(default_factory=dict)

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}"


_current: ContextVar[_Function] = ContextVar("function")


def _blame(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The file and line of the first of these frames that belongs to a kernel."""
    own = (x for x in frames if not x[0].f_globals.get("__name__", "").startswith(_LIBRARIES))
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in own), "")


def _here() -> str:
    return _blame(traceback.walk_stack(inspect.currentframe()))


def statement(text: str) -> None:
    function = _current.get()
    function.lines.append(f"{text}  ; {_here()}" if function.commented else text)


def instruction(type: Type, text: str) -> "Value":
    function = _current.get()
    name = f"%{function.name()}"
    statement(f"{name} = {text}")
    return Value(type, name, next(reversed(function.scopes), None))


def _operator(integer: str, real: str = "", swap: bool = False) -> "_Method":
    def apply(self: "Value", other: "Operand") -> "Value":
        x, y = alike(other, self) if swap else alike(self, other)
        opcode = real if x.type.is_float else integer
        if x.type.element == "ptr" and "cmp" not in opcode:
            raise TypeError("the only arithmetic on an address is `address + bytes`")
        if not opcode or (x.type.bits == 1 and opcode not in _LOGICAL):
            raise TypeError(f"{x.type} has no such operator: convert it with `.to` or `.view`")
        result = BOOL * x.type.lanes if "cmp" in opcode else x.type
        return instruction(result, f"{opcode} {x}, {y.name}")

    return apply


_LOGICAL = ("and", "or", "xor", "icmp eq", "icmp ne")


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object) -> NoReturn:
        raise TypeError(message)

    return refuse


class Value:
    """A number or a vector. Scalars and Python numbers broadcast. Integers are signed and wrap."""

    def __init__(self, type: Type, name: str, scope: str | None = None) -> None:
        self.type, self._name, self._scope = type, name, scope

    @property
    def name(self) -> str:
        if self._scope and self._scope not in _current.get().scopes:
            raise TypeError(
                "this uses a value from inside a `loop` or `when` that has ended: "
                "make a `Variable` before that block, and set its `.value` inside"
            )
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __bool__ = _refusal(
        "Python cannot test a traced value. For `if`, write `with when(...)` or `select`; "
        "for `while`, `while_loop`; for `and`, `or` and `not`, `&`, `|` and `== 0`; "
        "for `in`, comparisons joined by `|`; for `min` and `max`, `minimum` and `maximum`"
    )
    __index__ = __float__ = __round__ = _refusal(
        "a traced value is not a Python number. For `range`, write `loop`; for `int` and `float`, "
        "`.to(type)`; to index by it, `address.load(type, index)` or `vector.lane(index)`"
    )
    __hash__ = _refusal("a traced value cannot be looked up: compare it with `==`, and `select`")
    __getitem__ = _refusal("for a part of a traced value, write `.lane`, `.shuffle` or `.load`")
    __neg__ = __invert__ = _refusal("for `-x`, write `0 - x`; for `~x`, write `x ^ -1`")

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
        if old.is_float and not new.is_float:
            raise TypeError("to make integers of floats, write `round_to_int`")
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
        if isinstance(index, int):
            return self.shuffle([index])
        return instruction(self.type * 1, f"extractelement {self}, {_index(index)}")

    def shuffle(self, lanes: Sequence[int]) -> "Value":
        """A vector of the given lanes."""
        if not 0 <= min(lanes) <= max(lanes) < self.type.lanes:
            raise TypeError(f"the lanes of {self.type} run from 0 to {self.type.lanes - 1}")
        if len(lanes) == 1:
            return self.lane(_index(lanes[0]))
        mask = f"{I32 * len(lanes)} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {self}, {self.type} poison, {mask}"
        return instruction(self.type * len(lanes), text)

    def broadcast(self, lanes: int) -> "Value":
        """This scalar in every lane."""
        if lanes == self.type.lanes:
            return self
        if self.type.lanes > 1:
            raise TypeError(f"{self.type} is not {self.type * lanes}: choose lanes with `.shuffle`")
        vector = self.type * lanes
        first = instruction(vector, f"insertelement {vector} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)


Operand = Value | int | float
Number = TypeVar("Number", int, Value)  # for records that Python writes and kernels read
Record = TypeVar("Record")
_Method = Callable[[Value, Operand], Value]


def _literal(type: Type, number: float) -> str:
    if isinstance(number, Variable):
        raise TypeError(_NOT_A_VALUE)
    if type.is_float:  # written as the double that equals the nearest float
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", float(number)))).hex()
    if int(number) != number:
        raise TypeError(f"{number!r} is not an {type.element}: convert the other side with `.to`")
    half = 1 << type.bits - 1
    return str((int(number) + half) % (2 * half) - half)


def constant(type: Type, number: float) -> Value:
    text = _literal(type, number)
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


def constants(element: Type, numbers: Sequence[float]) -> Value:
    lanes = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
    return Value(element * len(numbers), f"<{lanes}>")


def _index(number: Value | int) -> Value:
    if not isinstance(number, Value):
        return constant(I64, number)
    if number.type.lanes > 1 or number.type.element[0] != "i":
        raise TypeError(f"an index, offset or bound must be one integer, not {number.type}")
    return number.to(I64)


def _as(type: Type, x: Operand) -> Value:
    if not isinstance(x, Value):
        return constant(type, x)
    if x.type.element != type.element:
        raise TypeError(f"{x.type} meets {type}: convert one of them with `.to`")
    return x.broadcast(type.lanes)


def alike(*operands: Operand) -> list[Value]:
    """The operands, broadcast to one type."""
    if not (types := [x.type for x in operands if isinstance(x, Value)]):
        raise TypeError("no operand has a type: write one of them as `constant(type, number)`")
    type = max(types, key=lambda type: type.lanes)
    return [_as(type, x) for x in operands]


def _condition(value: Value, lanes: int = 1) -> Value:
    if not isinstance(value, Value):
        raise TypeError("this condition is known while tracing: write a Python `if`")
    if value.type not in (BOOL, BOOL * lanes):
        raise TypeError(f"the condition is {value.type}: write a comparison of {lanes} lane(s)")
    return value


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    x, y = alike(yes, no)
    return instruction(x.type, f"select {_condition(condition, x.type.lanes)}, {x}, {y}")


def intrinsic(name: str, result: Type | None, *arguments: Value) -> Value:
    returns, types = result or "void", ", ".join(str(x.type) for x in arguments)
    _current.get().declarations.add(f"declare {returns} @llvm.{name}({types})")
    return call(Value(ADDRESS, f"@llvm.{name}"), result, *arguments)


def joined(first: Value, second: Value) -> Value:
    """The lanes of one vector, and then those of another of its type."""
    first, second = alike(first, second)
    lanes = constants(I32, range(2 * first.type.lanes))
    return instruction(first.type * lanes.type.lanes, f"shufflevector {first}, {second}, {lanes}")


def vector_of(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = Value(scalars[0].type * len(scalars), "poison")
    for lane, scalar in enumerate(scalars):
        vector = instruction(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def embedded(table: bytes) -> "Address":
    """Where these bytes are, which become part of the kernel."""
    name = f"@table{hashlib.sha256(table).hexdigest()[:16]}"
    text = "".join(f"\\{byte:02x}" for byte in table)
    definition = f'{name} = private unnamed_addr constant [{len(table)} x i8] c"{text}", align 64'
    _current.get().declarations.add(definition)
    return Address.of(Value(ADDRESS, name), writable=False)


def on_stack(value: Value) -> "Address":
    """Where a copy of `value` is. Pinned loads read its lanes faster than `lane` extracts them."""
    function = _current.get()
    slot = Value(ADDRESS, f"%{function.name()}", next(reversed(function.scopes), None))
    function.variables.append(f"{slot.name} = alloca {value.type}")
    statement(f"store volatile {value}, {slot}")
    return Address.of(slot, writable=False)


def call(function: Value, result: Type | None, *arguments: Value) -> Value:
    text = f"call {result or 'void'} {function.name}({', '.join(map(str, arguments))})"
    if result is None:
        statement(text)
        return Value(BOOL, "poison")
    return instruction(result, text)


class Address(Value):
    """A place in memory. Adding to it counts bytes."""

    _writable = True

    @staticmethod
    def of(pointer: Value, writable: bool = True) -> "Address":
        address = Address(ADDRESS, pointer.name, pointer._scope)
        address._writable = writable
        return address

    def __add__(self, offset: Value | int) -> "Address":  # type: ignore[override]
        moved = instruction(ADDRESS, f"getelementptr i8, {self}, {_index(offset)}")
        return Address.of(moved, self._writable)

    @property
    def is_set(self) -> Value:
        return instruction(BOOL, f"icmp ne {self}, null")

    def load(self, type: Type, index: Value | int = 0, pinned: bool = False) -> Value:
        """Element `index` of an array of `type`.

        A `pinned` load happens here and as often as written. That keeps LLVM from gathering a
        tile's loads early and then running out of registers.
        """
        place = self._element(type, index)
        return instruction(type, f"load {'volatile ' * pinned}{type}, {place}, align 1")

    def load_int(self, index: Value | int = 0) -> Value:
        """Element `index` of an array of int32, widened for arithmetic on addresses."""
        return self.load(I32, index).to(I64)

    def load_record(self, kind: Callable[..., Record], index: Value) -> Record:
        """Element `index` of an array of named tuples of int32."""
        count = len(kind._fields)  # type: ignore[attr-defined]
        return kind(*(self.load_int(index * count + i) for i in range(count)))

    def load_address(self, index: Value | int = 0) -> "Address":
        return Address.of(self.load(ADDRESS, index))

    def store(self, value: Value, index: Value | int = 0) -> None:
        if not isinstance(value, Value):
            raise TypeError("store a `constant(type, number)`, or a variable's `.value`")
        statement(f"store {value}, {self._element(value.type, index)._target()}, align 1")

    def acquire(self) -> Value:
        """Load the int64 here. All that its writer wrote before it is then visible too."""
        return instruction(I64, f"load atomic i64, {self} acquire, align 8")

    def release(self, value: Value | int) -> None:
        statement(f"store atomic {_index(value)}, {self._target()} release, align 8")

    def atomic(self, operation: Literal["add", "xchg"], value: Value | int) -> Value:
        """Change the int64 here in one indivisible step, and return what it was."""
        return instruction(I64, f"atomicrmw {operation} {self._target()}, {_index(value)} acq_rel")

    def prefetch(self) -> None:
        """Ask for this cache line. Any address will do: a prefetch never faults."""
        intrinsic("prefetch.p0", None, self, *(constant(I32, flag) for flag in (0, 3, 1)))

    def _element(self, type: Type, index: Value | int) -> "Address":
        return self + (index if isinstance(index, int) else _index(index)) * type.size

    def _target(self) -> "Address":
        if not self._writable:
            raise TypeError("this writes to an `In` argument: declare it as `Out` or `InOut`")
        return self


class Access(Flag):
    READ = auto()
    WRITE = auto()


# A kernel's signature says what it does with the memory at each address. Plans order calls by it.
In = Annotated[Address, Access.READ]
Out = Annotated[Address, Access.WRITE]  # the kernel may read back what it has written
InOut = Annotated[Address, Access.READ | Access.WRITE]

_NOT_A_VALUE = "a `Variable` is not a value: write `variable.value`"


class Variable:
    """A value that loops and branches can change. It lives in a register."""

    def __init__(self, initial: Value | int) -> None:
        function, value = _current.get(), initial if isinstance(initial, Value) else _index(initial)
        self.type = value.type
        self._slot = Value(ADDRESS, f"%{function.name()}", next(reversed(function.scopes), None))
        function.variables.append(f"{self._slot.name} = alloca {self.type}")
        self.value = value

    __bool__ = __eq__ = __lt__ = __gt__ = __add__ = __index__ = _refusal(_NOT_A_VALUE)

    @property
    def value(self) -> Value:
        return instruction(self.type, f"load {self.type}, {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        statement(f"store {_as(self.type, new)}, {self._slot}")


def _check_closed(scopes: dict[str, str], depth: int) -> None:
    if len(scopes) > depth:
        raise KernelError(
            f"{[*scopes.values()][depth]}: Python left this loop before its end, as `break` and "
            "`return` do: write `while_loop` with a condition that ends it"
        )


@contextmanager
def when(condition: Value) -> Iterator[None]:
    function = _current.get()
    body, after, depth = function.name(), function.name(), len(function.scopes)
    statement(f"br {_condition(condition)}, label %{body}, label %{after}\n{body}:")
    function.scopes[body] = _here()
    yield
    _check_closed(function.scopes, depth + 1)
    del function.scopes[body]
    statement(f"br label %{after}\n{after}:")


@contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    top = _current.get().name()
    statement(f"br label %{top}\n{top}:")
    with when(condition()):
        yield
        statement(f"br label %{top}\n{_current.get().name()}:")


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Like `range`, at run time. Python sees one iteration, with a traced counter."""
    if isinstance(step, int) and step < 1:
        raise TypeError("a `loop` only counts up: subtract its counter from the last index")
    counter = Variable(_index(start))
    with while_loop(lambda: counter.value < _index(stop)):
        yield counter.value
        counter.value += step


def tiles(count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover `count` things with tiles of falling `sizes`, the last of them 1: (start, size)."""
    done = Variable(0)
    for size in sizes:
        for start in loop(done.value, count - (size - 1), size):
            yield start, size
            done.value = start + size


def trace(name: str, body: Callable[..., None], attributes: str, commented: bool = False) -> str:
    """The LLVM module of a function of an address, an integer and an address."""
    function = _Function(commented)
    token = _current.set(function)
    try:
        body(Address(ADDRESS, "%a"), Value(I64, "%b"), Address(ADDRESS, "%c"))
    except TypeError as error:
        frames = reversed([*traceback.walk_tb(error.__traceback__)])
        raise KernelError(f"{_blame(frames)}: {error}") from error
    finally:
        _current.reset(token)
    _check_closed(function.scopes, 0)
    head = f"define void @{name}(ptr %a, i64 %b, ptr %c) nounwind {attributes} {{"
    lines = [*sorted(function.declarations), head, *function.variables, *function.lines]
    return "\n".join([*lines, "ret void", "}"])
