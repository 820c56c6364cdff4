"""One watchdog inside another, on a virtual clock. After a held GIL, their threads wake in any order."""

import pytest

from robust_tpu import StallError
from robust_tpu.base import heartbeat
from robust_tpu.base.messages import Heartbeat
from robust_tpu.watch import monitor, observers
from robust_tpu.watch.monitor import Monitor
from robust_tpu.watch.options import Options
from tests.support import monitors

SHORT = Options(0.5, 0.5, grace=0.25)
LONG = Options(60, 60, grace=0.25)


class Process:
    """Its monitors have no threads, and tick only when a test says so."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.sent_to_sentinel = []
        monitors.use_virtual_time(monkeypatch, lambda: self.now)
        monkeypatch.setattr(monitor.reporting, "start", lambda *_: None)
        monkeypatch.setattr(monitor.interrupt, "interrupt", lambda *_: None)
        monkeypatch.setattr(observers.last_resort, "send", self.sent_to_sentinel.append)
        monkeypatch.setattr(heartbeat, "_current", Heartbeat(0))

    def hold_the_gil(self, seconds):
        self.now += seconds

    @property
    def is_overdue_for_sentinel(self):
        return self.sent_to_sentinel[-1].liveness.seconds_left <= 0


@pytest.fixture
def process(monkeypatch):
    return Process(monkeypatch)


def stalls_at_a_tick(watchdog):
    watchdog._tick()
    try:
        watchdog.check()
    except StallError:
        return True
    return False


def test_the_outer_watchdog_does_not_stall_if_it_wakes_first(process):
    with Monitor(SHORT) as outer, Monitor(LONG):
        process.hold_the_gil(3)
        assert not stalls_at_a_tick(outer)


@pytest.mark.parametrize("hand_back", [Monitor.stop, Monitor.pause], ids=["stop", "pause"])
def test_the_outer_deadline_starts_anew_if_the_script_wakes_first(process, hand_back):
    with Monitor(SHORT) as outer, Monitor(LONG) as inner:
        process.hold_the_gil(3)
        hand_back(inner)
        assert not process.is_overdue_for_sentinel
        assert not stalls_at_a_tick(outer)

        process.hold_the_gil(3)
        assert stalls_at_a_tick(outer)


def test_the_inner_deadline_applies_whichever_wakes_first(process):
    with Monitor(LONG) as outer, Monitor(SHORT) as inner:
        process.hold_the_gil(3)
        assert not stalls_at_a_tick(outer)
        assert stalls_at_a_tick(inner)


def test_a_fast_retry_loop_of_inner_watchdogs_hides_no_stall(process):
    with Monitor(SHORT) as outer:
        for _ in range(100):
            with Monitor(LONG):
                process.hold_the_gil(0.01)
        assert stalls_at_a_tick(outer)
