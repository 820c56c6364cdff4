"""A stall's interrupt can arrive between any two lines, including the watchdog's own."""

import itertools
import sys
import time

import pytest

from robust_tpu import StallError
from robust_tpu.watch.monitor import Adapter, Monitor
from robust_tpu.watch.options import Options


class InterruptAtLine(Adapter):
    """Does what the signal's handler does, at a chosen line of those that the owner runs once the report is ready."""

    def __init__(self, line):
        self.lines_left, self.monitor = line, None

    def add_evidence(self, evidence):
        time.sleep(0.05)  # Lets the owner reach `check`, and wait there for the report.

    def deliver(self):
        return True

    def trace(self, frame, event, argument):
        if event == "line" and self.monitor._liveness().stall is not None:
            self.lines_left -= 1
            if self.lines_left == 0:
                self.monitor.check()
        return self.trace


@pytest.mark.timeout(60)
def test_an_interrupt_at_any_line_of_a_check_raises_the_stall():
    for line in itertools.count(1):
        interrupt = InterruptAtLine(line)
        with pytest.raises(StallError), Monitor(Options(0.01, 0.01, grace=None), interrupt) as interrupt.monitor:
            sys.settrace(interrupt.trace)
            try:
                while True:
                    interrupt.monitor.check()
                    time.sleep(0.001)
            finally:
                sys.settrace(None)
        if interrupt.lines_left > 0:
            break
    assert line > 1
