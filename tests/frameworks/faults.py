"""The faults that the jobs in `trainers.py` meet: one on each attempt, in the order of $FAULTS."""

import os
import signal
import sys
import time
from pathlib import Path

STEP_TIMEOUT, SLOW = 3, 4
FOLDER = Path(sys.argv[2])
with open(FOLDER / "starts", "a") as starts:
    starts.write("x")
FAULT = [*os.environ.get("FAULTS", "").split(","), ""][(FOLDER / "starts").stat().st_size - 1]
_counts = {"batches": 0, "saves": 0, "evaluations": 0}


def _count(what):
    _counts[what] += 1
    return _counts[what]


def on_input():
    number = _count("batches")
    if FAULT == "slow" and 22 <= number < 30:
        time.sleep(SLOW / 8)
    if FAULT == "blocked input" and number >= 29:
        time.sleep(3600)


def on_step(made):
    """`made` counts this attempt's steps."""
    if made == 25 and FAULT == "crash":
        raise ValueError("a crash")
    if made == 25 and FAULT in ("SIGKILL", "SIGTERM"):
        os.kill(os.getpid(), getattr(signal, FAULT))
        time.sleep(3600)


def on_write():
    if _count("saves") != 2:
        return
    if FAULT == "blocked save":
        sys.modules["robust_tpu"].guard_all(step_timeout=STEP_TIMEOUT, startup_timeout=SLOW)  # Not to wait so long.
        time.sleep(3600)
    time.sleep(SLOW * (FAULT == "slow"))


def evaluate():
    time.sleep(SLOW * (FAULT == "slow" and _count("evaluations") == 2))


def own_work():
    time.sleep(SLOW * (FAULT == "slow"))
