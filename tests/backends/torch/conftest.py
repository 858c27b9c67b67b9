"""Without a card, Triton's kernels run under its interpreter."""

import os
import shutil

import pytest

if shutil.which("nvidia-smi") is None:  # Triton reads this as it is imported, by anyone
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def fused(monkeypatch):
    """`fused(dtype, graphs)` is a device with Triton's kernels: the card, or else a stand-in."""
    pytest.importorskip("triton", reason="Triton is installed on Linux x86-64 only")
    import torch

    from dunnock import ModelConfig
    from dunnock.backends.torch.device import Device, choose

    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.backends.torch import stand_in

        stand_in.watch_interpreter(monkeypatch)
        best = Device(torch.device("cpu"), None, processors=4, capture=stand_in.Recorder)
    elif not (best := choose(ModelConfig())).processors:
        pytest.skip("PyTorch cannot use this machine's card: set TRITON_INTERPRET=1")

    def device(dtype="float32", graphs=False):
        capture = best.capture if graphs else None
        return Device(best.place, getattr(torch, dtype), 1, best.processors, capture)

    return device


@pytest.fixture
def plain():
    from dunnock import ModelConfig
    from dunnock.backends.torch.device import choose

    return choose(ModelConfig(device="cpu", threads=1))


@pytest.fixture(params=["plain", "fused"])
def device(request):
    """Each implementation of the operations, in float32."""
    found = request.getfixturevalue(request.param)
    return found() if request.param == "fused" else found
