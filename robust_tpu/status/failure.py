"""What a user needs to know of a job's last failure: where it was, why restarts stopped, and what to try."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ..base import arguments, storage
from ..model_dir import reports
from ..model_dir.attempts import Attempt, Outcome, describe
from ..model_dir.folder import ModelFolder
from ..report import StallReport, relevant_frames

_MOST_REPORTS = 16
_WHAT_TO_TRY: dict[str, str] = {
    Outcome.FAILED: "See the command's output for the full error. Once that is fixed, run the same command again.",
    Outcome.STALLED: "The command's output has its stacks. If this work really takes so long, raise the timeout.",
    Outcome.PREEMPTED: "Run the same command again once a TPU is available.",
    Outcome.INTERRUPTED: "Run the same command again to resume.",
    Outcome.BAD_CONFIG: "Correct the setting that the error names, and run the command again.",
    Outcome.BAD_DATA: "Repair or remove what the error names, and run the command again.",
}


def describe_failure(attempt: Attempt, folder: ModelFolder, stall_code: str | None) -> dict[str, Any]:
    """`stall_code` is the culprit's, which tells its report from those of the hosts that waited for it."""
    is_stall = attempt.outcome == Outcome.STALLED or (attempt.error_place or "").startswith("StallError")
    report = _last_report(folder, attempt.host_count, stall_code) if is_stall else None
    return {
        "cause": describe(attempt),
        "step": attempt.last_step,
        "source": attempt.error_source or attempt.error_place,
        "gave_up": attempt.gave_up,
        "try": (report and report.advice) or _WHAT_TO_TRY.get(attempt.outcome),
        "report": report and report.path,
        "stack": relevant_frames(next(iter(report.stacks.values()), [])) if report else [],
    }


def _last_report(folder: ModelFolder, host_count: int, stall_code: str | None) -> StallReport | None:
    names = sorted(reports.names(folder.listing), key=lambda name: folder.listing[name].written, reverse=True)
    found = []
    for name in names[: min(host_count, _MOST_REPORTS)]:
        with contextlib.suppress(OSError, TypeError, ValueError):
            stored = json.loads(storage.read_bytes(storage.join(folder.path, name)))
            found.append(arguments.collect(StallReport, stored))
    return next((report for report in found if report.code == stall_code), found[0] if found else None)
