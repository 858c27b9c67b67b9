"""Compile kernels one at a time, and keep their machine code in the user's cache folder."""

import ctypes
import hashlib
import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import I64, Address, Value, trace
from dunnock.progress import track

_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")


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


def parameters(kernel: Kernel) -> dict[str, type]:
    return _keywords(type(kernel).run)


@cache
def _keywords(function: Callable[..., None]) -> dict[str, type]:
    signature = inspect.signature(function).parameters.values()
    return {p.name: p.annotation for p in signature if p.kind is p.KEYWORD_ONLY}


def load(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The address of each kernel's native function."""
    wanted = dict.fromkeys(kernels)
    with _lock:
        codes = {kernel: _read(_name(kernel)) for kernel in wanted if kernel not in _addresses}
        if missing := [kernel for kernel, code in codes.items() if not code]:
            for kernel in track(missing, "Compiling kernels for this CPU (once)"):
                machine = target_machine(kernel.isa)
                codes[kernel] = machine.emit_object(optimized(kernel, machine))
                _write(_name(kernel), codes[kernel])
        for kernel, code in codes.items():
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[kernel] = _engine().get_function_address(_name(kernel))
        return {kernel: _addresses[kernel] for kernel in wanted}


def target_machine(isa: Isa | None = None, triple: str | None = None) -> llvm.TargetMachine:
    """Code depends on the named features alone, so one instruction set gives one result."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in (*isa.features, *isa.tuning)) if isa else ""
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return target.create_target_machine(features=features, opt=3, jit=True)


def optimized(kernel: Kernel, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    def body(arguments: Address, item: Value, scratch: Address) -> None:
        values = {
            name: arguments.follow(i) if kind is Address else arguments.load(I64, i)
            for i, (name, kind) in enumerate(parameters(kernel).items())
        }
        kernel.run(item, scratch, **values)

    # Kernels are vectorized and unrolled as written, and must call no library.
    # Without a frame pointer LLVM does not align the vectors that it spills.
    width = 32 * kernel.isa.lanes
    attributes = f'"no-builtins" "frame-pointer"="all" "prefer-vector-width"="{width}"'
    module = llvm.parse_assembly(trace(_name(kernel), body, attributes))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    # Never freed: worker threads may run its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@cache
def _toolchain() -> bytes:
    """A digest of everything besides a kernel's fields that decides its code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for folder in ("jit", "kernels"):
        for path in sorted((Path(__file__).parents[1] / folder).glob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def _name(kernel: Kernel) -> str:
    digest = hashlib.sha256(_toolchain() + repr(kernel).encode()).hexdigest()
    return f"{type(kernel).__name__}_{digest[:32]}"


def _folder() -> Path:
    root = os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")
    return Path(root) / "kernels"


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def _read(name: str) -> bytes:
    """The cached code, or nothing if it is missing or damaged."""
    with suppress(OSError):
        sealed = (_folder() / name).read_bytes()
        if sealed == _seal(name, sealed[32:]):
            return sealed[32:]
    return b""


def _write(name: str, code: bytes) -> None:
    with suppress(OSError):  # without a cache, the next process compiles again
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_folder()) as private:
            (Path(private) / name).write_bytes(_seal(name, code))
            (Path(private) / name).replace(_folder() / name)


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
