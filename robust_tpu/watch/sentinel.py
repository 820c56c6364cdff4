"""The last resort's own process. It reads heartbeats on standard input, and ends their sender when one is overdue.

A timer in the job itself would go off when a suspended job is resumed. From outside, that time can be left out.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time

import psutil

from ..base import causes, stacks
from ..base.blocking import call_with_deadline
from ..base.deadline import AwakeClock, Deadline
from ..base.messages import Decoder, Heartbeat
from ..model_dir import reports
from .diagnosis import cause_of_freeze

_TICK_SECONDS, _REPORT_SECONDS = 0.2, 5.0


def main(dump_file: int, exit_trigger: int | None = None) -> None:
    pid = os.fork()  # So that it is not a child of the job, which may wait for all its children, or kill them.
    if pid:
        print(pid, flush=True)
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    beat = _wait_for_overdue()
    if beat is not None:
        _explain(beat, stacks.request_dump(beat.pid, stacks.SENTINEL_SIGNAL, dump_file))
        if exit_trigger is not None:
            os.write(exit_trigger, (1).to_bytes(8, sys.byteorder))
            time.sleep(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(beat.pid, signal.SIGKILL)
    os._exit(0)


def _wait_for_overdue() -> Heartbeat | None:
    """None if the job ends first."""
    clock, decoder, beat = AwakeClock(2 * _TICK_SECONDS), Decoder(), Heartbeat(0)
    deadline = Deadline(0, clock)
    while not (deadline.expired and beat.liveness.phase is not None):
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            received = os.read(0, 1 << 16)
            if not received:
                return None
            for beat in decoder.feed(received):
                deadline = Deadline(beat.liveness.seconds_left, clock)
            clock.paused = False
        else:
            clock.paused = _is_stopped(beat.pid)
    return beat._replace(liveness=beat.liveness._replace(idle=beat.liveness.idle + deadline.idle))


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _explain(beat: Heartbeat, dump: stacks.Stacks) -> None:
    """Save and print the report, with timeouts in case the disk or the pipe blocks."""
    last = beat.liveness
    seen = cause_of_freeze(dump) or causes.NATIVE_CODE
    report = seen.report(str(last.phase), last.idle, last.deadline, dump, last_step=last.step)
    cause = report.cause if last.stall is None else f"{report.cause} (likely cause: {last.stall})"
    why = f"{report.headline} (last step: {last.step}), and no StallError could be raised: {cause}"
    if beat.failure is not None:
        why = beat.failure.error
    has_better_report = last.stall is not None and not last.stall.startswith(causes.UNKNOWN.text)
    if not has_better_report:
        with contextlib.suppress(Exception):
            call_with_deadline(lambda: reports.save(report, last.report_dir), _REPORT_SECONDS, phase="saving")
    with contextlib.suppress(Exception):
        text = f"robust_tpu: {why}. Ending the process.\n{stacks.format_stacks(dump)}"
        call_with_deadline(lambda: print(text, file=sys.stderr, flush=True), _REPORT_SECONDS, phase="printing")
