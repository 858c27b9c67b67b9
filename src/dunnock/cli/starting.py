"""Shortening the wait for a command's first token."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting() -> Iterator[None]:
    """Import the engine and load the model in this block.

    Nearly all that this makes lasts until exit, so the collector never looks for garbage in it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
