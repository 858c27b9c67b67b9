import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.heavy
def test_every_kernel_compiles_for_sm_90():
    pytest.importorskip("triton", reason="Triton is installed on Linux x86-64 only")
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.backends.torch.compile_kernels"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    sources = (ROOT / "src/dunnock/backends/torch/kernels").glob("*.py")
    launched = {name for path in sources for name in re.findall(r" (_\w+)\[", path.read_text())}
    assert {kernel["name"] for kernel in kernels} == launched
    for kernel in kernels:
        assert kernel["shared"] <= 99 << 10, kernel  # what the smallest card since Ampere has
        if kernel["name"] in ("_matmul", "_attend") and kernel["case"] != "exact":
            assert kernel["tensor_cores"], kernel
