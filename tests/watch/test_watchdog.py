"""Watchdog in plain Python."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import json
import logging
import math
import re
import sys
import threading
import time

import numpy as np
import pytest

from robust_tpu import ConfigError, StallError, Watchdog
from robust_tpu.base import heartbeat
from robust_tpu.base.progress import Reporter
from robust_tpu.watch import monitor
from robust_tpu.watch.options import Options
from robust_tpu.watch.timers import FIRST_STEP
from tests.support import processes

pytestmark = pytest.mark.stacks("estimator", "legacy")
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


def test_an_unwritable_folder_does_not_hold_back_the_error(tmp_path, block):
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
    assert beats[-1].liveness.seconds_left <= 60
    run.stop()


def test_an_advancing_preparation_is_progress():
    with Watchdog(startup_timeout=TIMEOUT) as watchdog, Reporter("task", style="none") as reporter:
        for _ in reporter.meter.count("copy", "files").each(range(15)):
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
    assert min(map(int, re.findall(r"(\d+) ms a step", caplog.text))) >= 100


@pytest.mark.parametrize(
    "bad", [{"step_timeout": 0}, {"startup_timeout": "60"}, {"grace": math.nan}, {"on_stall": 1}, {"model_dir": 5}]
)
def test_bad_options_are_refused_by_name(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Watchdog(**bad)


@pytest.mark.parametrize("number", [np.int64, np.float32])
def test_numpy_numbers_work_as_timeouts_and_steps(number, tmp_path, block):
    with pytest.raises(StallError), Watchdog(number(1), number(9), grace=number(60), model_dir=tmp_path) as watchdog:
        watchdog.beat(number(3))
        with watchdog.phase("input", number(1)):
            block()
    report = json.loads(processes.wait_until(lambda: list(tmp_path.glob("stall-*.json")))[0].read_text())
    assert (report["deadline_seconds"], report["last_step"], report["code"]) == (1, 3, "input")


def test_the_first_batch_gets_the_startup_timeout_and_later_ones_do_not(block):
    with Watchdog(TIMEOUT, 60) as watchdog:
        with watchdog.phase("input"):
            watchdog.call(time.sleep, SLOW)
        watchdog.beat(1)
        with pytest.raises(StallError, match="deadline 600 ms"), watchdog.phase("input"):
            block()


@pytest.mark.parametrize("name", ["input", "try {}"])
def test_a_loop_of_phases_without_a_step_stalls(name):
    with pytest.raises(StallError), Watchdog(0.3) as watchdog:
        watchdog.beat(0)
        for attempt in range(2000):
            with contextlib.suppress(ConnectionError), watchdog.phase(name.format(attempt)):
                time.sleep(0.02)
                raise ConnectionError


def test_phases_on_other_threads_neither_cut_the_runs_deadline_nor_escape_it(block):
    def work(name, timeout, seconds):
        with watchdog.phase(name, timeout):
            block(seconds)

    pool = concurrent.futures.ThreadPoolExecutor(3)
    with Watchdog(TIMEOUT) as watchdog:
        watchdog.beat(0)
        with watchdog.phase("eval", 30):
            pool.submit(work, "prefetch", 0.1, None)
            time.sleep(SLOW)
        concurrent.futures.wait([pool.submit(work, "save", 30, seconds) for seconds in (SLOW / 2, SLOW)])
        watchdog.beat(1)
        with pytest.raises(StallError, match="phase 'step'"):
            block()
    pool.shutdown(wait=False)


def test_an_inner_phase_with_no_deadline_keeps_the_outer_watchdog_waiting():
    with Watchdog(startup_timeout=TIMEOUT) as outer:
        with Watchdog() as inner, inner.phase("wait", math.inf):
            time.sleep(SLOW)
        outer.beat()


def test_a_blocked_log_handler_holds_up_no_deadline(block):
    handler = logging.Handler()
    handler.emit = lambda record: block()
    logging.getLogger("robust_tpu").addHandler(handler)
    try:
        with pytest.raises(StallError), Watchdog(startup_timeout=TIMEOUT):
            time.sleep(30)
    finally:
        logging.getLogger("robust_tpu").removeHandler(handler)


async def block_the_loop():
    time.sleep(30)


WAITS = {
    "sleep": lambda: asyncio.sleep(30),
    "gather": lambda: asyncio.gather(asyncio.sleep(30), asyncio.Event().wait()),
    "own task blocks the loop": block_the_loop,
    "another task blocks the loop": lambda: asyncio.ensure_future(block_the_loop()),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_stall_during_await_is_raised_in_the_task_and_the_loop_lives_on(wait):
    async def train():
        with pytest.raises(StallError, match=r"in (train|block_the_loop)"), Watchdog(startup_timeout=TIMEOUT):
            await WAITS[wait]()
        return await asyncio.sleep(0.01, "went on")

    assert asyncio.run(train()) == "went on"


def test_the_watchdog_of_one_task_does_not_cover_for_anothers():
    async def train(timeout):
        with Watchdog(startup_timeout=timeout):
            await asyncio.sleep(2 * SLOW)

    async def both():
        return await asyncio.gather(train(TIMEOUT), train(60), return_exceptions=True)

    assert [type(result) for result in asyncio.run(both())] == [StallError, type(None)]
