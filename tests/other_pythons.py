"""The Pythons that the scripts in .ci set up: for Arm, for Windows, and with old dependencies."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_UNAVAILABLE = 3  # a set-up script's exit status


class OtherPython:
    """It runs dunnock from the working tree."""

    def __init__(self, script):
        if sys.platform != "linux":
            pytest.skip("other Pythons are set up only on Linux")
        set_up = subprocess.run(
            [ROOT / ".ci" / script, sys.executable], capture_output=True, text=True
        )
        if set_up.returncode == _UNAVAILABLE:  # any other failure is a failure, as with no network
            pytest.skip(set_up.stderr.strip())
        assert set_up.returncode == 0, set_up.stderr
        self._program = set_up.stdout.strip()

    def start(self, *arguments, **variables):
        """With a pipe for each stream. The working folder puts `tests` on its path."""
        own = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "DUNNOCK_ISA"))}
        environment = own | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"} | variables
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self._program, *map(str, arguments)]
        return subprocess.Popen(command, cwd=ROOT, env=environment, encoding="utf-8", **pipes)

    def run(self, *arguments, stdin="", **variables):
        """Its exit status, output and errors."""
        with self.start(*arguments, **variables) as process:
            try:
                out, err = process.communicate(stdin, timeout=1200)
            finally:
                process.kill()
        return process.returncode, out, err

    def output(self, *arguments, **options):
        code, out, err = self.run(*arguments, **options)
        assert code == 0, out + err
        return out

    def pytest(self, *arguments):
        return self.output("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)
