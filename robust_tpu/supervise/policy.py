"""Whether to restart, and when. No I/O."""

from __future__ import annotations

import signal
from typing import NamedTuple, Sequence

from ..base.heartbeat import BAD_CONFIG as BAD_CONFIG, BAD_DATA as BAD_DATA, UNCLASSIFIED
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Attempt

MAX_FAILURES = 3  # In a row, without a new checkpoint.
MAX_PREEMPTIONS = 20  # Likewise.
MAX_BACKOFF_SECONDS = 300.0

FINISHED, FAILED, STALLED, PREEMPTED = "finished", "failed", "stalled", "preempted"
INTERRUPTED = "interrupted"
_USAGE_CODES = (2, 64, 126, 127)  # By convention: a wrong command line, or a command that cannot be run.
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
        return Decision(False, reason=f"a restart cannot fix {outcome}")
    repetition = why_deterministic(attempts)
    if repetition:
        return Decision(False, reason=repetition)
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


def why_deterministic(attempts: Sequence[Attempt]) -> str | None:
    """The evidence that another attempt would end like the last, or succeed only by skipping the fault."""
    *earlier, last = attempts
    if last.outcome != FAILED:
        return None
    if last.error_kind is None:
        twice = bool(earlier) and earlier[-1].exit_code == last.exit_code in _USAGE_CODES
        is_usage = twice and not any(one.advanced or one.last_step is not None for one in attempts[-2:])
        return f"exit code {last.exit_code} came twice before any progress, as a usage error does" if is_usage else None
    if last.error_kind != UNCLASSIFIED:
        return None
    if last.trained and last.relative_steps:
        return "the error came after train(steps=...) had finished, and a restart would train as many steps again"
    alike = [at for at, one in enumerate(earlier) if (one.outcome, one.error_place) == (FAILED, last.error_place)]
    how = _repetition(earlier[alike[-1]], attempts[alike[-1] + 1 :]) if alike else None
    return how and f"the same error came again {how} ({last.error_place})"


def _repetition(before: Attempt, since: Sequence[Attempt]) -> str | None:
    last = since[-1]
    if last.trained:
        return "after training had finished"
    if last.last_step is not None and last.last_step == before.last_step:
        return f"at step {last.last_step}"
    first, second = (one.steps_made or one.steps_gained or 0 for one in (before, last))
    if first and abs(first - second) <= first // 100:  # Prefetching moves a bad record by a few steps.
        return f"after {second} steps, as it does when a restart reads the same data again"
    stepped_on = last.last_step is not None and last.last_step > (before.last_step or 0)
    return None if stepped_on or any(one.higher_checkpoint for one in since) else "with no sign of a higher step"
