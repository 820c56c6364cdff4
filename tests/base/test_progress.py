import contextlib
import fcntl
import io
import json
import os
import pty
import select
import struct
import termios
import threading

import pytest

from robust_tpu.base.progress import Reporter
from tests.support.processes import python, wait_until


def test_a_task_that_stands_still_is_reported_as_alive_but_not_advancing():
    log, events = io.StringIO(), []
    with Reporter("task", report_every=0.1, on_progress=events.append, stream=log) as reporter:
        with reporter.meter.count("copy", "files", total=10) as count:
            count.add(4)
            wait_until(lambda: events and events[-1].done and not events[-1].advancing)
    assert "task: copy: 4 files of 10 files, alive but not advancing" in log.getvalue()
    assert events[-1].finished


def test_a_brief_phase_prints_nothing_but_the_size_of_a_split():
    log, events = io.StringIO(), []
    with Reporter("task", on_progress=events.append, stream=log) as reporter:
        for phase, split in [("verify", ""), ("generate", "train"), ("write", "train")]:
            count = reporter.meter.count(phase, "examples")
            count.split = split
            list(count.each(range(5)))
    assert log.getvalue() == "task: generate: 5 examples in the train split\n"
    assert [event.phase for event in events if event.finished] == ["verify", "generate", "write"]


def test_a_long_run_of_brief_phases_is_not_silent():
    log = io.StringIO()
    with Reporter("task", report_every=0.5, stream=log) as reporter:
        wait_until(lambda: list(reporter.meter.count("copy", "files").each([1])) and log.getvalue(), timeout=10)
    assert log.getvalue().startswith("task: copy: ")


def test_imports_are_shown_without_a_count():
    log = io.StringIO()
    with Reporter("task", report_every=0.1, stream=log) as reporter, reporter.meter.count("start", "modules"):
        wait_until(log.getvalue)
    assert "task: start: imported libraries in" in log.getvalue()
    assert "modules" not in log.getvalue()


@pytest.mark.parametrize(("set_up", "line"), [("", "robust_tpu: 5%"), ("basicConfig()", "WARNING:robust_tpu:5%")])
def test_a_log_line_names_the_library_once(set_up, line):
    script = f"from logging import *\nfrom robust_tpu.base.output import log\n{set_up}\nlog.warning('%d%%', 5)"
    assert python("-c", script).stderr == f"{line}\n"


def test_there_is_an_eta_only_with_a_total():
    log = io.StringIO()
    with Reporter("task", style="json", stream=log) as reporter:
        for phase, total in [("known", 10), ("unknown", None)]:
            list(reporter.meter.count(phase, "files", total).each(range(5)))
    etas = {record["phase"]: record["eta"] for record in map(json.loads, log.getvalue().splitlines())}
    assert etas["known"] > 0
    assert etas["unknown"] is None


def test_a_failing_callback_does_not_stop_the_work(caplog):
    with Reporter("task", style="none", on_progress=lambda event: 1 / 0) as reporter:
        list(reporter.meter.count("copy", "files").each([1]))
    assert "the work continues" in caplog.text


@pytest.mark.parametrize("blocked", ["callback", "stream"])
def test_what_blocks_holds_up_neither_the_work_nor_its_deadline_nor_the_other_output(blocked):
    release, events = threading.Event(), []

    class Stream(io.StringIO):
        def write(self, text):
            return release.wait() if blocked == "stream" else super().write(text)

    log, on_progress = Stream(), events.append if blocked == "stream" else lambda event: release.wait()
    with Reporter("task", report_every=0.1, on_progress=on_progress, stream=log, stall_timeout=0.3) as reporter:
        list(reporter.meter.count("copy", "files").each(range(5)))
        wait_until(lambda: reporter.deadline.expired)
    assert events[-1].finished if blocked == "stream" else "5 files in" in log.getvalue()
    release.set()


@pytest.mark.parametrize(("columns", "expected"), [(80, "50%|"), (0, "task: copy: 5 files in")])
def test_a_terminal_gets_bars_unless_it_has_no_width(columns, expected):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(terminal, "w", encoding="utf-8") as stream, Reporter("task", stream=stream) as reporter:
        list(reporter.meter.count("copy", "files", total=10).each(range(5)))
        wait_until(lambda: select.select([screen], [], [], 0)[0])
    shown = b""
    with contextlib.suppress(OSError):  # Its end.
        for piece in iter(lambda: os.read(screen, 4096), b""):
            shown += piece
    os.close(screen)
    assert expected in shown.decode()
