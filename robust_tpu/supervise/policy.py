"""Whether to restart, and when. No I/O."""

from __future__ import annotations

import signal
from typing import NamedTuple, Sequence

from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Attempt

MAX_FAILURES = 3  # In a row, without a new checkpoint.
MAX_PREEMPTIONS = 20  # Likewise.
MAX_BACKOFF_SECONDS = 300.0

FINISHED, FAILED, STALLED, PREEMPTED = "finished", "failed", "stalled", "preempted"
INTERRUPTED, BAD_CONFIG, BAD_DATA = "interrupted", "bad config", "bad data"
_OUTCOMES = {
    0: FINISHED,
    EXIT_STALLED: STALLED,
    EXIT_BAD_CONFIG: BAD_CONFIG,
    EXIT_BAD_DATA: BAD_DATA,
    128 + signal.SIGTERM: PREEMPTED,  # How a scheduler gives notice.
}


class Decision(NamedTuple):
    restart: bool
    delay: float = 0.0
    reason: str = ""  # Why not, where that needs saying.


def outcome_of(exit_code: int) -> str:
    return _OUTCOMES.get(exit_code, FAILED)


def decide(attempts: Sequence[Attempt], *, max_restarts: int, backoff: float, jitter: float) -> Decision:
    """What to do after the last of `attempts`. `jitter` is a random number from 0 to 1."""
    outcome = attempts[-1].outcome
    if outcome in (FINISHED, INTERRUPTED):
        return Decision(False)
    if outcome in (BAD_CONFIG, BAD_DATA):
        return Decision(False, reason=f"a restart cannot mend {outcome}")
    fruitless = attempts[max((i + 1 for i, attempt in enumerate(attempts) if attempt.advanced), default=0) :]
    preemptions = sum(attempt.outcome == PREEMPTED for attempt in fruitless)
    failures = len(fruitless) - preemptions
    if failures >= MAX_FAILURES:
        return Decision(False, reason=f"{failures} attempts in a row failed without a new checkpoint in --model-dir")
    if preemptions >= MAX_PREEMPTIONS:
        return Decision(False, reason=f"{preemptions} attempts in a row were preempted before a new checkpoint")
    if len(attempts) > max_restarts:
        return Decision(False, reason=f"--max-restarts is {max_restarts}")
    longest = min(backoff * 2 ** len(fruitless), max(backoff, MAX_BACKOFF_SECONDS))
    return Decision(True, longest * (1 + jitter) / 2)
