"""Where a model runs, and everything that differs between such places."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch

from dunnock import machine
from dunnock.backends.torch.graphs import Capture, CudaCapture
from dunnock.checks import shown
from dunnock.core.model import ModelConfig
from dunnock.errors import InvalidRequest

_log = logging.getLogger(__name__)
# Only CUDA's caching allocator has an exception of its own. The driver, cuBLAS, Metal and the
# CPU's allocator each raise a RuntimeError.
_EXHAUSTED = re.compile(r"out of memory|ALLOC_FAILED|can't allocate memory|not enough memory")


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype  # of a matmul's operands
    threads: int | None = None
    processors: int = 0  # the card's multiprocessors if Triton's kernels are used, or else 0
    capture: Callable[[], Capture] | None = None  # makes the recorder of one executor's graphs

    def available_memory(self) -> int:
        if self.place.type == "cuda":
            idle = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
            return int(torch.cuda.mem_get_info(self.place)[0] + idle)
        if self.place.type == "mps":
            free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
            return max(0, min(int(free), machine.available_memory()))
        return machine.available_memory()

    @contextmanager
    def working(
        self, error_type: Callable[[str], Exception], task: str, advice: str
    ) -> Iterator[None]:
        """Work on the device from this thread. Running out of its memory raises `error_type`."""
        with ExitStack() as stack:
            if self.place.type == "cuda":  # Triton launches on the thread's current card
                stack.enter_context(torch.cuda.device(self.place))
            if self.threads is not None:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            try:
                yield
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or _EXHAUSTED.search(str(error))):
                    raise
                # The traceback's frames would keep alive the tensors that were made so far.
                cause = error.with_traceback(None)
                raise error_type(
                    f"{self.place} ran out of memory while {task}: {advice}"
                ) from cause

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """A copy: PyTorch cannot share an array that is read-only, as a mapped file is."""
        return torch.from_numpy(np.array(array, order="C")).to(self.place)

    def download(self, *tensors: torch.Tensor) -> list[np.ndarray]:
        """Wait for the device once. On the CPU the arrays share the tensors' memory."""
        cuda = self.place.type == "cuda"
        copies = [tensor.to("cpu", non_blocking=cuda) for tensor in tensors]  # into pinned memory
        if cuda:
            torch.cuda.current_stream(self.place).synchronize()
        return [copy.numpy() for copy in copies]


def choose(config: ModelConfig) -> Device:
    """The device that `config` names, or the best one present."""
    place = _place(config.device)
    exact = config.precision == "f32" or place.type == "cpu"
    dtype = torch.float32 if exact else torch.bfloat16
    if place.type != "cuda":
        return Device(place, dtype, config.threads)
    card = torch.cuda.get_device_properties(place)
    if card.major < 8 and not torch.version.hip:  # it has no bfloat16
        dtype, lack = torch.float32, "a card of compute capability 8.0 or later"
    elif torch.version.hip:
        lack = "an NVIDIA card"
    elif find_spec("triton") is None:
        lack = "Triton (the gpu extra has it, on Linux)"
    else:
        return Device(place, dtype, config.threads, card.multi_processor_count, CudaCapture)
    _log.warning("running plain PyTorch operations, since the fast kernels need %s", lack)
    return Device(place, dtype, config.threads)


def _place(name: object) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cuda"] * bool(cards) + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    present += [f"cuda:{index}" for index in range(cards)]
    name = present[0] if name is None else name
    if not isinstance(name, str) or name not in present:
        raise InvalidRequest(
            f"PyTorch {torch.__version__} finds no device {shown(name)} here, "
            f"only {', '.join(present)}",
            param="device",
        )
    # A bare "cuda" would mean another card on another thread.
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)
