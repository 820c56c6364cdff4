import threading

import pytest

from robust_tpu.watch import monitor


@pytest.fixture(autouse=True)
def nothing_stays_armed():
    yield
    armed = list(monitor.running.values())
    for leftover in armed:
        leftover.stop()
    assert not armed


@pytest.fixture
def block():
    """A function that blocks until the test is over."""
    over = threading.Event()
    yield over.wait
    over.set()
