"""What stands in for a card: Triton's interpreter with checked addresses, and recorded graphs."""

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter

from dunnock.backends.torch.graphs import Graph

_recording = []  # the calls of the graph that is being recorded, if one is


def watch_interpreter(monkeypatch):
    """Make it fail on an address outside a launch's tensors, and round bfloat16 as a card does."""
    builder, spans = interpreter.InterpreterBuilder, []
    run, cast = interpreter.InterpretedFunction.run, builder.cast_impl
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot
    atomic = builder.create_atomic_rmw

    def launch(self, *arguments, **options):
        if _recording:
            _recording[-1].append(lambda: launch(self, *arguments, **options))
            return
        assert all(size > 0 for size in options["grid"]) and max(options["grid"][1:] or [0]) < 2**16
        spans[:] = [_span(x) for x in arguments if isinstance(x, torch.Tensor)]
        with _disable_current_modes(), np.errstate(all="ignore"):
            run(self, *arguments, **options)

    def check(pointers, mask):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if at.size:
            low, high = int(at.min()), int(at.max())
            assert any(start <= low and high < stop for start, stop in spans), "out of bounds"

    def checked_load(self, pointers, mask, *others):
        check(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, value, mask, *others):
        check(pointers, mask)
        return store(self, pointers, value, mask, *others)

    def checked_atomic(self, operation, pointers, value, mask, *others):
        check(pointers, mask)
        return atomic(self, operation, pointers, value, mask, *others)

    def converted(self, source, kind):
        if source.dtype.scalar == tl.bfloat16:
            source = _widened(source)
        if kind.scalar != tl.bfloat16:
            return cast(self, source, kind)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def multiplied(self, a, b, *others):
        return dot(self, _widened(a), _widened(b), *others)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(builder, "create_atomic_rmw", checked_atomic)
    monkeypatch.setattr(builder, "cast_impl", converted)
    monkeypatch.setattr(builder, "create_fp_to_fp", lambda self, x, to, _: converted(self, x, to))
    monkeypatch.setattr(builder, "create_dot", multiplied)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.view(np.uint16).astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


class Recorder(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats the launches on the same memory, and runs no more of
    the Python that made them. Reading a value back, or sending one, cannot be recorded.
    """

    def __call__(self, function):
        function()
        _recording.append(calls := [])
        try:
            with self:
                result = function()
        finally:
            _recording.pop()
        return Graph(lambda: [call() for call in calls], result)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, options or {}
        assert name not in ("_local_scalar_dense", "lift_fresh", "nonzero"), name
        result = operation(*arguments, **options)
        if "empty" in name:
            junk = torch.nan if result.is_floating_point() else -(2**30)
            _recording[-1].append(lambda: result.fill_(junk))
        elif not operation.is_view:
            _recording[-1].append(lambda: result.copy_(operation(*arguments, **options)))
        return result
