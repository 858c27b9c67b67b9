"""Deferred signals, with a program's own handlers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dunnock.stopping import deferring_signals, heed_stop


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("is_heeded", [False, True])
def test_a_handler_gets_its_frame_and_may_replace_itself(is_heeded):
    """This is how a program lets a second Ctrl-C end it."""
    interrupted = []

    def first(number, frame):
        interrupted.append(frame)
        signal.signal(number, signal.default_int_handler)

    signal.signal(signal.SIGINT, first)
    with deferring_signals():
        signal.raise_signal(signal.SIGINT)
        assert not interrupted
        if is_heeded:
            heed_stop()
            assert interrupted
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [frame.f_code.co_filename for frame in interrupted] == [__file__]


def test_a_handler_saved_during_the_block_still_works_after_it():
    with deferring_signals():
        saved = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, saved)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_another_thread_forks_meanwhile_hears_ctrl_c():
    def fork():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            os._exit(0)
        finally:
            os._exit(1)

    with deferring_signals(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(fork).result() == 0
