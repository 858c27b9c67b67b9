"""Files of requests, and `dunnock batch` as a process of its own."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.cli.commands import arguments
from tests.server.serving import TEXT

_AT_CALL = """
import itertools, pkgutil, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
def pause():
    print("paused", flush=True)
    while True:
        time.sleep(0.05)
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
owner, calls = pkgutil.resolve_name({owner!r}), itertools.count(1)
function = getattr(owner, {name!r})
def watched(*arguments, **options):
    if next(calls) == {nth}:
        {action}
    return function(*arguments, **options)
setattr(owner, {name!r}, watched)
"""


def request(custom_id, url=TEXT, **body):
    body = body or {"prompt": f"Hello {custom_id}", "max_tokens": 3, "temperature": 0}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def write(path, lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8", "surrogateescape")
    return path


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def steady(value):
    """Without what differs between two runs, and with numbers short of their rounding errors."""
    if isinstance(value, dict):
        passing = ("id", "request_id", "created", "created_at", "completed_at", "cached_tokens")
        return {key: steady(each) for key, each in value.items() if key not in passing}
    if isinstance(value, list):
        return [*map(steady, value)]
    return _Near(value) if isinstance(value, float) else value


class _Near(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-4


def by_id(path):
    """Each result under its `id`, which no two may share."""
    found = results(path)
    assert len({each["id"] for each in found}) == len(found)
    return {each["id"]: steady(each) for each in found}


def at_call(owner, name, nth, action="pause()"):
    """Python that acts at a function's nth call. By default it holds still there for a signal."""
    return _AT_CALL.format(owner=owner, name=name, nth=nth, action=action)


def start(command, *rest, first="", **options):
    """`first` is Python to run before the command."""
    program = f"{first}\nfrom dunnock.cli import main\nmain()"
    line = [sys.executable, "-c", program, *arguments(command, *rest)]
    return subprocess.Popen(line, **{"stderr": subprocess.PIPE, "text": True, **options})


@contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.kill()
