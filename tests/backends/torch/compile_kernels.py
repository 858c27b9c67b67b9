"""Compile for sm_90 what steps would launch, with no card, and print each kernel as JSON.

It is a program, since a process that interprets Triton's kernels cannot also compile them.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.executor import TorchProgram
from tests.backends.cpu.harness import run
from tests.backends.torch import networks


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    kernel = run(self, *arguments, grid=grid, warmup=True, **options)
    found = {"name": kernel.name, "shared": kernel.metadata.shared, "case": CASE[0]}
    print(json.dumps(found | {"tensor_cores": "mma" in kernel.asm["ptx"]}))


def cases(every):
    """Names, networks, the type of products, the KV type, and a number of tokens."""
    some = ["Q4_K", "Q6_K", "Q8_0", "Q1_0", "Q2_0", "IQ4_NL"]
    for kind in networks.QUANTIZED if every else some:
        for dtype, count in [("bfloat16", 1), ("bfloat16", 70), ("float32", 1)][: 3 * every or 1]:
            yield kind, networks.products(kind, 1024, 64), dtype, "f16", count
    yield "prefill", networks.products("Q5_K", 1024, 64), "bfloat16", "f16", 70
    yield "usual", networks.attention(16, 8, 128, normed=True), "bfloat16", "f16", 41
    yield "q8_0", networks.CAUSAL["window"], "bfloat16", "q8_0", 41
    yield "widest", networks.attention(8, 1, 512), "bfloat16", "f16", 41
    yield "biased", networks.BIDIRECTIONAL["biased"], "float32", "f32", 40
    yield "gelu", networks.ROWWISE["gelu"], "bfloat16", "f16", 1
    for name, net in networks.RECURRENT.items():
        yield name, net, "bfloat16", "f16", 1
    if every:
        wide = {str(size): networks.attention(8, 1, size) for size in (256, 512)}
        others = networks.CAUSAL | networks.ROWWISE | wide
        for name, net in [*others.items(), *networks.BIDIRECTIONAL.items()]:
            for types in (("bfloat16", "f16"), ("bfloat16", "f32"), ("float32", "f32")):
                yield name, net, *types, 41


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    for *CASE, count in cases("--every" in sys.argv):
        _, net, dtype, kv_type = CASE
        device = Device(torch.device("cpu"), getattr(torch, dtype), processors=132)
        run(TorchProgram(net, device), [np.arange(count)], 40 if count == 41 else None, kv_type)
