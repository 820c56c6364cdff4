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
from typing import Callable

import psutil

from ..base import causes, stacks
from ..base.blocking import call_with_deadline
from ..base.deadline import AwakeClock, Deadline
from ..base.messages import Decoder, Heartbeat
from ..model_dir import reports
from ..report import StallReport
from .diagnosis import cause_of_freeze

_TICK_SECONDS = 0.2
_OUTPUT_SECONDS = 5.0  # For saving the report, and again for printing it: the disk or the pipe may block.
_STDIN, _STDOUT = 0, 1


def main(dump_file: int, exit_trigger: int | None = None) -> None:
    """The arguments are descriptors that `last_resort` has opened in the job."""
    _become_an_orphan()
    beat = _wait_for_overdue_heartbeat()
    if beat is not None:
        dump = stacks.request_dump(beat.pid, stacks.SENTINEL_SIGNAL, dump_file)
        _save_and_print_report(beat, dump)
        _end_job(beat.pid, exit_trigger)
    os._exit(0)


def _become_an_orphan() -> None:
    """Go on in a fork, and print its id. The job may wait for all of its children, or kill them."""
    pid = os.fork()
    if pid:
        print(pid, flush=True)
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # The job reads the pipe to its end.


def _wait_for_overdue_heartbeat() -> Heartbeat | None:
    """The last heartbeat, with its idle time brought up to date. None if the job ends first."""
    clock = AwakeClock(max_gap=2 * _TICK_SECONDS)
    deadline = Deadline(0, clock)
    decoder = Decoder()
    beat = Heartbeat(0)
    while not deadline.expired or beat.liveness.phase is None:
        readable, _, _ = select.select([_STDIN], [], [], _TICK_SECONDS)
        if not readable:
            clock.paused = _is_suspended(beat.pid)
            continue
        received = os.read(_STDIN, 1 << 16)
        if not received:
            return None
        beats = decoder.feed(received)
        if beats:
            beat = beats[-1]
            deadline = Deadline(beat.liveness.seconds_left, clock)
        clock.paused = False

    liveness = beat.liveness._replace(idle=beat.liveness.idle + deadline.idle)
    return beat._replace(liveness=liveness)


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _save_and_print_report(beat: Heartbeat, dump: stacks.Stacks) -> None:
    liveness = beat.liveness
    cause = cause_of_freeze(dump) or causes.NATIVE_CODE
    report = cause.report(str(liveness.phase), liveness.idle, liveness.deadline, dump, last_step=liveness.step)

    watchdog_found_the_cause = liveness.stall is not None and not liveness.stall.startswith(causes.UNKNOWN.text)
    if not watchdog_found_the_cause:  # Otherwise the watchdog has saved a better report.
        _try_briefly("saving", lambda: reports.save(report, liveness.report_dir))

    text = f"robust_tpu: {_reason(beat, report)}. Ending the process.\n{stacks.format_stacks(dump)}"
    _try_briefly("printing", lambda: print(text, file=sys.stderr, flush=True))


def _reason(beat: Heartbeat, report: StallReport) -> str:
    if beat.failure is not None:
        return beat.failure.error
    reason = f"{report.headline} (last step: {report.last_step}), and no StallError could be raised: {report.cause}"
    if beat.liveness.stall is not None:
        reason += f" (likely cause: {beat.liveness.stall})"
    return reason


def _try_briefly(phase: str, action: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):
        call_with_deadline(action, _OUTPUT_SECONDS, phase=phase)


def _end_job(pid: int, exit_trigger: int | None) -> None:
    """Make the job exit with the code of a stall. If it cannot, kill it."""
    if exit_trigger is not None:
        os.write(exit_trigger, (1).to_bytes(8, sys.byteorder))
        time.sleep(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
