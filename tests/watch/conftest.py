import gc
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


@pytest.fixture(autouse=True)
def short_collections():
    """Collecting all that earlier tests imported and built can take longer than these tests' deadlines."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def block():
    """A function that blocks until the test is over."""
    over = threading.Event()
    yield over.wait
    over.set()
