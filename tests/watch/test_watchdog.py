"""Watchdog in plain Python."""

import contextvars
import json
import math
import signal
import sys
import threading
import time

import pytest

from robust_tpu import ConfigError, StallError, Watchdog
from robust_tpu.progress import Reporter
from robust_tpu.watch import heartbeat, monitor
from robust_tpu.watch.options import Options
from robust_tpu.watch.timers import FIRST_STEP
from tests.support import processes

TIMEOUT = 0.6
SLOW = 1.0


def test_a_loop_that_stops_beating_is_interrupted(block):
    with pytest.raises(StallError) as stall, Watchdog(TIMEOUT) as watchdog:
        watchdog.beat(7)
        block()
    assert (stall.value.report.phase, stall.value.report.last_step) == ("step", 7)
    assert "block()" in str(stall.value)


def test_beats_with_the_same_step_are_no_progress():
    with pytest.raises(StallError, match="step not advancing"), Watchdog(TIMEOUT) as watchdog:
        while True:
            watchdog.beat(1)
            time.sleep(0.01)


def test_a_loop_that_spins_on_another_thread_is_interrupted_there():
    errors = []

    def spin():
        try:
            with Watchdog(startup_timeout=TIMEOUT):
                while True:
                    time.sleep(0.01)
        except StallError as error:
            errors.append(error)

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    thread.join(30)
    assert [error.report.phase for error in errors] == ["startup"]


def test_a_phase_has_its_own_name_and_deadline(block):
    with Watchdog(TIMEOUT) as watchdog:
        watchdog.beat()
        for timeout in (30, math.inf):
            with watchdog.phase("save", timeout):
                time.sleep(SLOW)
        with pytest.raises(StallError, match=r"(?s)phase 'input'.*waiting for input"), watchdog.phase("input", 0.2):
            block()


def test_call_returns_raises_and_keeps_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("set outside")
    with Watchdog() as watchdog:
        assert watchdog.call(variable.get) == "set outside"
        with pytest.raises(ZeroDivisionError):
            watchdog.call(divmod, 1, 0)


def test_a_call_that_was_given_up_on_cannot_go_on_beating():
    wake, outcome = threading.Event(), []

    def train():
        wake.wait()
        try:
            watchdog.beat()
        except StallError:
            outcome.append("stopped")

    with Watchdog(startup_timeout=TIMEOUT) as watchdog:
        with pytest.raises(StallError):
            watchdog.call(train)
        assert watchdog.call(len, "next") == 4
        wake.set()
        processes.wait_until(lambda: outcome)


def test_a_stall_that_is_caught_inside_the_block_leaves_it_watched(block):
    with Watchdog(startup_timeout=TIMEOUT):
        for _ in range(2):
            with pytest.raises(StallError):
                block()


@pytest.mark.parametrize("error", [StallError, ZeroDivisionError])
def test_nothing_goes_off_after_the_block(error, block):
    watchdog = Watchdog(TIMEOUT, TIMEOUT)
    with pytest.raises(error), watchdog:
        block() if error is StallError else 1 / 0
    time.sleep(SLOW)
    with pytest.raises(RuntimeError, match="not armed"):
        watchdog.beat()


@pytest.mark.parametrize("fault", ["raises", "exits", "blocks"])
def test_a_failing_callback_does_not_hold_back_the_error(fault, block):
    on_stall = {"raises": lambda _: 1 / 0, "exits": sys.exit, "blocks": lambda _: block()}[fault]
    with Watchdog(startup_timeout=TIMEOUT, on_stall=on_stall):
        for _ in range(2):
            with pytest.raises(StallError):
                block()


def test_a_failing_subscriber_and_an_unwritable_folder_do_not_hold_back_the_error(monkeypatch, tmp_path, block):
    monkeypatch.setattr(heartbeat, "subscribers", [lambda beat: 1 / 0])
    (tmp_path / "file").touch()
    with pytest.raises(StallError) as stall, Watchdog(startup_timeout=TIMEOUT, model_dir=tmp_path / "file"):
        block()
    assert stall.value.report.path is None


def test_the_shorter_deadline_after_warming_up_is_told_at_once(monkeypatch):
    beats = []
    monkeypatch.setattr(heartbeat, "subscribers", [beats.append])
    monkeypatch.setattr(monitor, "TICK_SECONDS", 600)
    run = monitor.Monitor(Options(step_timeout=60, startup_timeout=600))
    run.expect(FIRST_STEP, 600)
    run.warmed_up()
    assert beats[-1].seconds_left <= 60
    run.stop()


def test_an_advancing_preparation_is_progress():
    with Watchdog(startup_timeout=TIMEOUT) as watchdog, Reporter("task", style="none") as reporter:
        for _ in range(15):
            reporter.add()
            time.sleep(0.1)
        watchdog.beat()


def test_a_watchdog_inside_another_keeps_the_outer_one_waiting(block):
    with Watchdog(startup_timeout=TIMEOUT):
        with Watchdog(startup_timeout=60):
            time.sleep(SLOW)
        with pytest.raises(StallError, match="deadline 600 ms"):
            block()


def test_the_time_in_the_input_phase_is_reported(caplog):
    with Watchdog(report_every=0.5) as watchdog:
        for _ in range(12):
            with watchdog.phase("input"):
                time.sleep(0.1)
            watchdog.beat()
    assert "slow, not stuck" in caplog.text
    assert "of the time waiting for input" in caplog.text


@pytest.mark.parametrize("bad", [{"step_timeout": 0}, {"startup_timeout": "60"}, {"grace": math.nan}, {"on_stall": 1}])
def test_bad_options_are_refused_by_name(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Watchdog(**bad)


HOLD_THE_GIL = """
import ctypes, sys, robust_tpu

def stuck_in_c():
    {call}

with robust_tpu.Watchdog(0.5, grace={grace}, model_dir=sys.argv[1]) as watchdog:
    watchdog.beat(12)
    stuck_in_c()
"""


@pytest.mark.parametrize("model_dir", ["{}/run", "file://{}/run", "~/run", "run"])
def test_a_held_gil_ends_the_process_with_75_and_the_stacks(tmp_path, monkeypatch, model_dir):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = HOLD_THE_GIL.format(call="sum(range(10**15))", grace=0.5)
    result = processes.python("-c", script, model_dir.format(tmp_path), cwd=tmp_path)
    assert result.returncode == 75, result.stderr
    assert "in stuck_in_c" in result.stderr
    (path,) = tmp_path.glob("run/stall-*.json")
    assert json.loads(path.read_text())["last_step"] == 12


@pytest.mark.parametrize(("grace", "ended"), [(0.5, True), (None, False)])
def test_the_last_resort_can_be_turned_off(tmp_path, grace, ended):
    call = "ctypes.PyDLL(None).system(b'sleep 4')"
    result = processes.python("-c", HOLD_THE_GIL.format(call=call, grace=grace), tmp_path)
    assert (result.returncode == 75) == ended


def test_a_suspended_process_goes_on_when_resumed():
    script = """
import time, robust_tpu
with robust_tpu.Watchdog(2, grace=0.5) as watchdog:
    for step in range(30):
        watchdog.beat(step)
        print(step, flush=True)
        time.sleep(0.05)
"""
    with processes.started(sys.executable, "-c", script) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        process.send_signal(signal.SIGCONT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors


def test_a_forked_child_neither_raises_nor_disarms_its_parent():
    script = """
import os, sys, time, robust_tpu
with robust_tpu.Watchdog(startup_timeout=1.5, grace=30):
    if os.fork() == 0:
        sys.exit()
    print("child", os.wait()[1], flush=True)
    time.sleep(60)
"""
    result = processes.python("-c", script)
    assert result.stdout == "child 0\n"
    assert result.stderr.count("StallError: no progress") == 1
