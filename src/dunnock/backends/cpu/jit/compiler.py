"""Turn kernels into native functions, compiling only what the cache lacks."""

import ctypes
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Protocol, get_args

import llvmlite
import llvmlite.binding as llvm

from dunnock.backends.cpu.jit import code_cache
from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    ADDRESS,
    I64,
    Access,
    Address,
    In,
    InOut,
    KernelError,
    Out,
    Value,
    trace,
)
from dunnock.core.fingerprint import source_digest
from dunnock.progress import track

_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")
_OPTIONS = {"opt": 3, "jit": True}
_FUNCTION = "kernel"  # the name in traced IR; in machine code, a function is named after its file
_PRINT = "DUNNOCK_PRINT_KERNELS"

Native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # drops the GIL


class Kernel(Protocol):
    """A frozen dataclass, whose fields are all that its machine code depends on.

    Its `run(item, scratch, *, ...)` does one item of work, with memory at `scratch` that is the
    thread's own. The native function takes `(arguments, item, scratch)`, where `arguments` points
    at one int64 for each keyword parameter of `run`, in order.
    """

    @property
    def isa(self) -> Isa: ...

    @property
    def run(self) -> Callable[..., None]: ...


_lock = threading.Lock()
_addresses: dict[Kernel, int] = {}
_linked: dict[str, int] = {}  # by function name; kernels with the same IR share one


def parameters(kernel: Kernel) -> dict[str, Access]:
    """What the kernel does with each argument's memory. An integer argument has no access."""
    return _keywords(type(kernel).run)


@cache
def _keywords(function: Callable[..., None]) -> dict[str, Access]:
    signature = inspect.signature(function, eval_str=True).parameters.values()
    kinds = {p.name: p.annotation for p in signature if p.kind is p.KEYWORD_ONLY}
    for name, kind in kinds.items():
        if kind not in (Value, In, Out, InOut):
            where = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
            raise KernelError(f"{where}: annotate `{name}` as In, Out, InOut or Value")
    return {name: Access(0) if kind is Value else get_args(kind)[1] for name, kind in kinds.items()}


def load(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The address of each kernel's native function."""
    wanted = dict.fromkeys(kernels)
    with _lock:
        new = [kernel for kernel in wanted if kernel not in _addresses]
        if os.environ.get(_PRINT):
            for kernel in new:
                _print(kernel, os.environ[_PRINT])
        if missing := [kernel for kernel in new if not _link_cached(kernel)]:
            for kernel in track(missing, "Compiling kernels for this CPU (once)"):
                _compile(kernel)
        return {kernel: _addresses[kernel] for kernel in wanted}


def _print(kernel: Kernel, wanted: str) -> None:
    """Describe the kernel, and add its IR and assembly if the description has every wanted word."""
    description = repr(kernel).replace(repr(kernel.isa), kernel.isa.name)
    description = re.sub(r"<class '.*?(\w+)'>", r"\1", description)
    print(f"; {description}", file=sys.stderr)
    words, own = (set(re.findall(r"\w+", text.lower())) for text in (wanted, description))
    if words <= own:
        machine, ir = target_machine(kernel.isa), traced(kernel, commented=True)
        print(ir, machine.emit_assembly(optimized(kernel, machine, ir)), sep="\n", file=sys.stderr)


def _link_cached(kernel: Kernel) -> bool:
    if not type(kernel).__module__.startswith("dunnock."):
        return False  # an edit to its source would not change its shortcut
    name = code_cache.read(_shortcut(kernel)).decode()
    return bool(name) and _link(kernel, name, code_cache.read(name))


def _compile(kernel: Kernel) -> None:
    ir = traced(kernel)
    settings = toolchain(), _PASSES, _OPTIONS, kernel.isa.features, kernel.isa.tuning
    name = f"{type(kernel).__name__}_{code_cache.digest(settings, ir)}"
    if not _link(kernel, name, code_cache.read(name)):
        machine = target_machine(kernel.isa)
        module = optimized(kernel, machine, ir)
        module.get_function(_FUNCTION).name = name
        code_cache.write(name, code := machine.emit_object(module))
        _link(kernel, name, code)
    code_cache.write(_shortcut(kernel), name.encode())


def _link(kernel: Kernel, name: str, code: bytes) -> bool:
    """Give `kernel` the function `name`. Fails if that is not linked yet and there is no `code`."""
    if name not in _linked:
        if not code:
            return False
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _linked[name] = _engine().get_function_address(name)
    _addresses[kernel] = _linked[name]
    return True


def _shortcut(kernel: Kernel) -> str:
    """The file that names the kernel's machine code, for as long as no source file changes."""
    return f"{code_cache.digest(toolchain(), source_digest(), kernel)}.name"


def toolchain() -> tuple[str, str]:
    return llvmlite.__version__, llvm.get_process_triple()


def target_machine(isa: Isa | None = None, triple: str | None = None) -> llvm.TargetMachine:
    """Code depends on the named features alone, so one instruction set gives one result."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in (*isa.features, *isa.tuning)) if isa else ""
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return target.create_target_machine(features=features, **_OPTIONS)


def traced(kernel: Kernel, commented: bool = False) -> str:
    """The kernel's LLVM IR. If `commented`, each instruction names its Python line."""

    def body(arguments: Address, item: Value, scratch: Address) -> None:
        values = {}
        for index, (name, access) in enumerate(parameters(kernel).items()):
            value = arguments.load(ADDRESS if access else I64, index)
            values[name] = Address.of(value, writable=Access.WRITE in access) if access else value
        kernel.run(item, scratch, **values)

    # Kernels are vectorized and unrolled as written, and must call no library.
    # Without a frame pointer LLVM does not align the vectors that it spills.
    width = 32 * kernel.isa.lanes
    attributes = f'"no-builtins" "frame-pointer"="all" "prefer-vector-width"="{width}"'
    return trace(_FUNCTION, body, attributes, commented)


def optimized(kernel: Kernel, machine: llvm.TargetMachine, ir: str = "") -> llvm.ModuleRef:
    """`ir` saves tracing the kernel, if that has been done."""
    try:
        module = llvm.parse_assembly(ir or traced(kernel))
        module.verify()
        for function in module.functions:  # LLVM gives attributes to each intrinsic that it knows
            if not any(function.attributes):
                raise RuntimeError(f"there is no intrinsic @{function.name}")
    except RuntimeError as error:
        raise KernelError(f"{_rejected_line(kernel, str(error))}: {error}") from None
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _rejected_line(kernel: Kernel, complaint: str) -> str:
    """The Python line that wrote the instruction or intrinsic that LLVM's complaint quotes."""
    ir = traced(kernel, commented=True)
    for quoted in filter(str.strip, complaint.splitlines()):
        quoted = next(iter(re.findall(r"%v\d+ =|@llvm[\w.]+", quoted)), quoted.strip())
        if found := re.search(rf"{re.escape(quoted)}(?![\w.]).*  ; (.+)", ir):
            return found[1]
    return inspect.getfile(type(kernel))


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    # Never freed: worker threads may run its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
