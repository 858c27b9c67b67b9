"""Compiles a grammar in a child process first, to learn whether that is safe.

Nothing can stop llguidance while it compiles, and it aborts the process if memory runs out. A short
schema can make it do so: it copies whole subschemas where they intersect, for example.
The child runs this file as a script, so that it need not import the package.
"""

import errno
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

MAX_SECONDS = 4  # of CPU time; the largest schema within the limits takes about 0.6 s
MAX_MEBIBYTES = 512
_POLL_SECONDS = 0.02
# The child's exit status is lost if the parent ignores SIGCHLD, so it writes these instead.
_READY, _DONE = b"ready", b"done"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)

_stack_size_lock = threading.Lock()


def survives_trial(grammar: str, heed_stop: Callable[[], None]) -> bool:
    """Whether compiling stays within the limits. An ordinary error counts as within them."""
    # In a frozen or embedding app, `sys.executable` would start a second copy of the app.
    is_python = "python" in Path(sys.executable or "").name.lower()
    try:
        if is_python and not hasattr(sys, "frozen"):
            output = _run_child(grammar, heed_stop)
            if _READY in output:
                return output.endswith(_DONE)
    except OSError as error:
        if error.errno in _SHORTAGES:  # it passes, and is no reason to risk the whole process
            raise
    logging.getLogger(__name__).warning(
        "%s could not run a trial, so this grammar is compiled without limits", sys.executable
    )
    return True


def _run_child(grammar: str, heed_stop: Callable[[], None]) -> bytes:
    path = os.pathsep.join(map(str, sys.path))
    child = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "MALLOC_ARENA_MAX": "1"},
        start_new_session=True,  # a Ctrl-C for the parent must not fail the grammar
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows
    )
    with child, in_background(lambda: child.communicate(grammar.encode())[0]) as output:
        try:
            while not wait([output], _POLL_SECONDS).done:
                heed_stop()
        finally:
            child.kill()
    return output.result()


@contextmanager
def in_background(work: Callable[[], T], grammar: str = "") -> Iterator[Future[T]]:
    """Run `work` on a thread whose stack is deep enough to compile `grammar`."""
    with ThreadPoolExecutor(1, "dunnock-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_stack_bytes(grammar))
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        yield future


def _stack_bytes(grammar: str) -> int:
    # llguidance follows references by recursion, so a long chain of them would overflow an
    # ordinary stack and kill the process. Windows gives a thread less than 256 MiB.
    return min(8 + len(grammar) // 512, 255) << 20


def _compile(grammar: str) -> None:
    if LLMatcher(LLTokenizer("byte"), grammar, log_level=0).is_error():
        LLMatcher.validate_grammar(grammar)  # it may name tokens that only the model has


def _main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):  # macOS refuses, and so does a lower hard limit
            size = _stack_bytes(grammar) + (MAX_MEBIBYTES << 20)
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
    os.write(1, _READY)
    deadline = time.process_time() + MAX_SECONDS
    with in_background(lambda: _compile(grammar), grammar) as compiling:
        while not compiling.done() and time.process_time() < deadline:
            wait([compiling], _POLL_SECONDS)
        if compiling.done():
            os.write(1, _DONE)
        os._exit(0)


if __name__ == "__main__":
    _main()
