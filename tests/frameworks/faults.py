"""The faults that the jobs in `trainers.py` meet: one on each attempt, in the order of $FAULTS."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

STEP_TIMEOUT = 3
SLOW = 4  # Seconds. Work that takes this long must not get the step deadline.
FOREVER = 3600
FOLDER = Path(sys.argv[2])


def _begin_attempt():
    """Count this attempt in a file. Returns its fault, or "" for the attempt after the last fault."""
    starts = FOLDER / "starts"
    with open(starts, "a") as file:
        file.write("x")
    attempt = starts.stat().st_size
    faults = [*os.environ.get("FAULTS", "").split(","), ""]
    return faults[attempt - 1]


FAULT = _begin_attempt()
_batch_numbers = itertools.count(1)
_write_numbers = itertools.count(1)
_evaluation_numbers = itertools.count(1)


def on_input():
    number = next(_batch_numbers)
    if FAULT == "slow" and 22 <= number < 30:
        time.sleep(SLOW / 8)
    if FAULT == "blocked input" and number >= 29:
        time.sleep(FOREVER)


def on_step(steps_made):
    """`steps_made` counts this attempt's steps."""
    if steps_made != 25:
        return
    if FAULT == "crash":
        raise ValueError("a crash")
    if FAULT in ("SIGKILL", "SIGTERM"):
        os.kill(os.getpid(), getattr(signal, FAULT))
        time.sleep(FOREVER)


def on_write():
    if next(_write_numbers) != 2:
        return
    if FAULT == "blocked save":
        sys.modules["robust_tpu"].guard_all(step_timeout=STEP_TIMEOUT, startup_timeout=SLOW)  # Not to wait so long.
        time.sleep(FOREVER)
    if FAULT == "slow":
        time.sleep(SLOW)


def evaluate():
    if FAULT == "slow" and next(_evaluation_numbers) == 2:
        time.sleep(SLOW)


def own_work():
    if FAULT == "slow":
        time.sleep(SLOW)
