"""Decode steps, recorded once for each size of batch and then replayed with one launch."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dunnock.backends.torch.inputs import Inputs, PaddedInputs
from dunnock.core.executor import Step

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_CAPTURING = threading.Lock()  # PyTorch records one graph at a time in a process


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: torch.Tensor  # which each replay overwrites


# Records the launches that a function makes. It may also run the function for real.
Capture = Callable[[Callable[[], torch.Tensor]], Graph]


class CudaCapture:
    """Its graphs share their scratch memory, so a result lasts until any of them is replayed."""

    def __init__(self) -> None:
        self._pool = None  # taken from the first graph, since a failed recording ruins its pool
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], torch.Tensor]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, _without_gc():
            # Triton compiles and cuBLAS takes its workspace on a first run, and a graph can
            # record neither.
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    function()
            finally:
                self._stream.synchronize()
            # In the default mode, a step of another model on another thread would fail meanwhile.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                result = function()
        self._pool = graph.pool()
        return Graph(graph.replay, result)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Freeing another context's graph in the middle of a recording would invalidate it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Graphs:
    """A step is padded up to the next recorded size, so that a few graphs serve every batch."""

    def __init__(
        self,
        capture: Capture,
        body: Callable[[Inputs], torch.Tensor],
        inputs: Callable[[int], PaddedInputs],
    ) -> None:
        self._capture, self._body, self._inputs = capture, body, inputs
        self._recorded: dict[int, tuple[PaddedInputs, Graph]] = {}

    @staticmethod
    def takes(step: Step) -> bool:
        is_plain = step.embeddings is None and not step.adapters
        return len(step.tokens) == len(step.slots) <= _SIZES[-1] and is_plain

    def run(self, step: Step) -> torch.Tensor:
        """The hidden states of the step's outputs."""
        size = next(size for size in _SIZES if size >= len(step.tokens))
        if size not in self._recorded:
            # These inputs are all padding as yet, so recording advances no sequence's state.
            blank = self._inputs(size)
            self._recorded[size] = blank, self._capture(lambda: self._body(blank.inputs))
        padded, graph = self._recorded[size]
        padded.fill(step)
        graph.replay()
        return graph.result[: len(step.outputs)]
