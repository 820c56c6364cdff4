"""A stall's interrupt can arrive between any two lines, including the watchdog's own."""

import importlib
import itertools
import sys
import time

import pytest

from robust_tpu import StallError, Watchdog
from robust_tpu.watch.monitor import Adapter, Monitor, running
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


def hang_in_a_callback_of_native_code():
    """TensorFlow 1's native code calls `__setattr__` on each object that it makes, and ignores any error."""
    from tensorflow.python import pywrap_tensorflow

    def hang(frame, event, argument):
        if frame.f_code.co_name == "_swig_setattr":
            time.sleep(60)

    sys.settrace(hang)
    try:
        pywrap_tensorflow.TF_NewBuffer()
    finally:
        sys.settrace(None)


def was_wrapped(stall):
    return isinstance(stall.__context__, SystemError)


@pytest.mark.stacks("legacy")
def test_a_watchdog_raises_a_stall_that_native_code_has_ignored():
    importlib.import_module("tensorflow.compat.v1")
    with pytest.raises(StallError) as stall, Watchdog(startup_timeout=1):
        hang_in_a_callback_of_native_code()
    assert was_wrapped(stall.value)


@pytest.mark.stacks("legacy")
def test_a_hook_raises_a_stall_that_native_code_has_ignored():
    from robust_tpu import StallHook

    from . import jobs

    with pytest.raises(StallError) as stall:
        jobs.train_in_session(jobs.ones, [StallHook(2, 60), jobs.After(hang_in_a_callback_of_native_code)])
    assert was_wrapped(stall.value)
    assert not running


def test_an_error_that_the_script_raises_from_a_stall_is_left_alone():
    with pytest.raises(ValueError, match="the script's own"), Watchdog(startup_timeout=0.5):
        try:
            time.sleep(60)
        except StallError as stall:
            raise ValueError("the script's own") from stall


def test_a_system_error_with_another_cause_is_left_alone():
    with pytest.raises(SystemError), Watchdog():
        raise SystemError from KeyError()
