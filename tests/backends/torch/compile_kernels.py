"""Compile for sm_90 what steps would launch, with no card, and print each kernel as JSON.

It is a program, since a process that interprets Triton's kernels cannot also compile them.
"""

import json

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from dunnock.backends.torch.device import Device
from dunnock.backends.torch.executor import TorchProgram
from dunnock.models.ops import Routing
from tests.backends.cpu.harness import run
from tests.backends.torch import networks

CASE = [None]  # the name of the one that is being compiled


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


def cases():
    """Names, networks, the type of matmuls, the KV type, and a number of tokens."""
    # Between them, these have every width of code and every kind of plane.
    for kind in ("Q4_K", "Q6_K", "Q8_0", "Q1_0", "Q2_0", "IQ4_NL", "IQ1_M"):
        yield kind, networks.matmuls(kind, 1024, 64), "bfloat16", "f16", 1
    yield "prefill", networks.matmuls("Q5_K", 1024, 64), "bfloat16", "f16", 70
    yield "rotated", networks.rotated("Q2_0", 1024, 1024), "bfloat16", "f16", 1
    yield "experts", networks.EXPERTS["clamped"], "bfloat16", "f16", 41
    many = networks.experts(40, Routing(8, "sigmoid", bias=np.ones(40)), width=512, inner=16)
    yield "many experts", networks.routed(many), "bfloat16", "f16", 1
    yield "sinks", networks.CAUSAL["sinks"], "bfloat16", "f16", 1
    yield "usual", networks.attention(16, 8, 128, normed=True), "bfloat16", "f16", 41
    yield "q8_0", networks.CAUSAL["window"], "bfloat16", "q8_0", 41
    yield "capped", networks.CAUSAL["capped"], "bfloat16", "f16", 41
    yield "widest", networks.attention(8, 1, 512), "bfloat16", "f16", 41
    yield "exact", networks.BIDIRECTIONAL["biased"], "float32", "f32", 40
    yield "gelu", networks.ROWWISE["gelu"], "bfloat16", "f16", 1
    for name, net in networks.RECURRENT.items():
        yield name, net, "bfloat16", "f16", 1


def main(cases):
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    for CASE[0], net, dtype, kv_type, count in cases:
        device = Device(torch.device("cpu"), getattr(torch, dtype), processors=132)
        run(TorchProgram(net, device), [np.arange(count)], 40 if count == 41 else None, kv_type)


if __name__ == "__main__":
    main(cases())
