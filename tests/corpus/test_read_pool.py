"""What a ReadPool does not take for a stall, on a virtual clock."""

import contextlib
import functools
import threading

import pytest

from robust_tpu.base.deadline import Deadline
from robust_tpu.datafiles import access, read_pool


class Clock:
    def __init__(self):
        self.now = 0.0
        self.was_read = threading.Event()

    def __call__(self):
        self.was_read.set()
        return self.now

    def spend(self, seconds):
        """Take so long, as a waiting caller sees."""
        self.now += seconds
        for _ in range(3):
            self.was_read.clear()
            self.was_read.wait(5)
        return seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def pool(clock, monkeypatch):
    monkeypatch.setattr(read_pool, "Deadline", functools.partial(Deadline, clock=clock))
    with contextlib.closing(read_pool.ReadPool(1)) as pool:
        yield pool


def test_a_queue_that_outlasts_the_timeout_is_no_stall(pool, clock):
    seconds = access.REMOTE_TIMEOUT * 0.4
    waits = [pool.submit("file", clock.spend, seconds) for _ in range(4)]
    assert waits[-1]() == seconds


def test_the_time_before_a_wait_does_not_count(pool, clock):
    clock.now = 2 * access.REMOTE_TIMEOUT
    assert pool.submit("file", clock.spend, 1)() == 1
