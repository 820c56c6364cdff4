import contextlib
import fcntl
import io
import json
import os
import pty
import struct
import termios

import pytest

from robust_tpu.progress import Reporter
from tests.support.processes import wait_until


def test_a_task_that_stands_still_is_reported_as_alive_but_not_advancing():
    log, events = io.StringIO(), []
    with Reporter("task", report_every=0.1, on_progress=events.append, stream=log) as reporter:
        reporter.start("copy", "files", total=10)
        reporter.add(4)
        wait_until(lambda: not events[-1].advancing)
    assert "task: copy: 4 files of 10 files, alive but not advancing" in log.getvalue()
    assert events[-1].finished


def test_there_is_an_eta_only_with_a_total():
    log = io.StringIO()
    with Reporter("task", style="json", stream=log) as reporter:
        for phase, total in [("known", 10), ("unknown", None)]:
            reporter.start(phase, "files", total)
            reporter.add(5)
    etas = {record["phase"]: record["eta"] for record in map(json.loads, log.getvalue().splitlines())}
    assert etas["known"] > 0
    assert etas["unknown"] is None


def test_a_failing_callback_does_not_stop_the_work(caplog):
    with Reporter("task", style="none", on_progress=lambda event: 1 / 0) as reporter:
        reporter.start("copy", "files")
    assert "the work goes on" in caplog.text


@pytest.mark.parametrize(("columns", "expected"), [(80, "50%|"), (0, "task: copy: 5 files in")])
def test_a_terminal_gets_bars_unless_it_has_no_width(columns, expected):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(terminal, "w", encoding="utf-8") as stream, Reporter("task", stream=stream) as reporter:
        reporter.start("copy", "files", total=10)
        reporter.add(5)
    shown = b""
    with contextlib.suppress(OSError):  # Its end.
        for piece in iter(lambda: os.read(screen, 4096), b""):
            shown += piece
    os.close(screen)
    assert expected in shown.decode()
