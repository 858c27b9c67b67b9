"""Threads run here one at a time on a made-up clock, so the machine's speed decides nothing."""

import heapq
import threading
from collections import Counter
from itertools import count

import pytest

from dunnock.backends.cpu import sharing


class Simulation:
    """A clock and a lock. A thread that sleeps hands over to the one that wakes first."""

    def __init__(self):
        self.now, self.is_locked, self.sleepers, self.order = 100.0, False, [], count()

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        turn = self.schedule(seconds)
        self.hand_over()
        turn.acquire()

    def schedule(self, seconds):
        turn = threading.Semaphore(0)
        heapq.heappush(self.sleepers, (self.now + max(seconds, 1e-6), next(self.order), turn))
        return turn

    def hand_over(self):
        if self.sleepers:
            self.now, _, turn = heapq.heappop(self.sleepers)
            turn.release()

    def __enter__(self):
        while self.is_locked:
            self.sleep(0.0004)
        self.is_locked = True

    def __exit__(self, *exception):
        self.is_locked = False


def shares(monkeypatch, clients, weights=(1, 1, 1)):
    """Each client's pace from 1 s to 4 s, over its pace alone. It is (start, step, pause)."""
    clock, lock, steps = Simulation(), sharing.FairLock(), Counter()
    monkeypatch.setattr(sharing, "time", clock)
    lock._lock = clock

    def client(index, turn):
        _, step, pause = clients[index]
        turn.acquire()
        while clock.now < 104:
            lock.run(lambda: clock.sleep(step), weights[index])
            steps[index] += clock.now > 101
            clock.sleep(pause)
        clock.hand_over()

    turns = [clock.schedule(start) for start, _, _ in clients]
    threads = [threading.Thread(target=client, args=each) for each in enumerate(turns)]
    for thread in threads:
        thread.start()
    clock.hand_over()
    for thread in threads:
        thread.join()
    return [steps[i] * (step + pause) / 3 for i, (_, step, pause) in enumerate(clients)]


@pytest.mark.parametrize(
    "clients",
    [
        [(0, 0.004, 0.001), (0, 0.1, 0.001)],
        [(1, 0.004, 0.001), (0, 0.1, 0.001)],  # having run alone is no debt
        [(0, 0.004, 0.001), (1, 0.1, 0.001)],
        [(0, 0.004, 0.001), (0, 0.1, 0.015)],  # a pause between requests cancels no debt
        [(0, 0.001, 0.004), (0, 0.1, 0.001)],  # the time that the pool is kept free counts
        [(0, 0.004, 0.001), (0, 0.1, 0.001), (0, 0.03, 0.001)],
    ],
)
def test_each_model_keeps_an_equal_share_of_its_speed(monkeypatch, clients):
    assert min(shares(monkeypatch, clients)) > 0.85 / len(clients)


def test_shares_follow_weights(monkeypatch):
    found = shares(monkeypatch, [(0, 0.004, 0.001), (0, 0.1, 0.001)], weights=(1.5, 1))
    assert found == pytest.approx([0.6, 0.4], abs=0.05)


def test_a_model_alone_never_waits(monkeypatch):
    assert shares(monkeypatch, [(0, 0.004, 0.001)]) == [pytest.approx(1, abs=0.005)]
