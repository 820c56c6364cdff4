"""Whether to restart a job, and when, given its attempts so far. No I/O.

Random faults come at unrelated points, and a long job meets many. So a job is given up on only when its failures
resemble each other more than chance would explain.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..base.messages import ErrorKind
from ..model_dir.attempts import Attempt, Outcome
from . import repeats
from .signals import FROM_A_KEYBOARD

# With no progress in between, a job is given up on after this many attempts that:
SAME_POINT = 3  # failed at the same point, or did not resume;
SIMILAR_TIME = 5  # failed after a similar time;
ANY_FAILURES = 10  # failed at all;
PREEMPTIONS = 20  # were preempted.
MAX_BACKOFF_SECONDS = 300.0

_LONG_SECONDS = 600.0
_TAKEN_AWAY = (Outcome.PREEMPTED, Outcome.INTERRUPTED)


class Decision(NamedTuple):
    restart: bool
    delay: float = 0.0
    reason: str = ""  # Why not, where that needs saying.


def decide(attempts: Sequence[Attempt], *, max_restarts: int, backoff: float, jitter: float) -> Decision:
    """What to do after the last of `attempts`. `jitter` is a random number from 0 to 1."""
    last = attempts[-1]
    if last.outcome in (Outcome.FINISHED, Outcome.INTERRUPTED):
        return Decision(False)
    if last.outcome in (Outcome.BAD_CONFIG, Outcome.BAD_DATA):
        return Decision(False, reason=f"a restart cannot fix {last.outcome}")
    if last.error_kind == ErrorKind.NO_TRAINER:
        return Decision(False, reason="no more checkpoints will come")
    if last.rollback is not None and last.rollback.get("is_final"):
        return Decision(False, reason="the checkpoint before the newest is no better")
    if last.ended_early:
        return Decision(True, backoff * (1 + jitter) / 2)
    attempts = [attempt for attempt in attempts if not attempt.ended_early]
    fruitless = since_progress(attempts)
    reason = repeats.why_deterministic(attempts) or _why_hopeless(fruitless) or _why_stuck(attempts)
    if reason:
        return Decision(False, reason=reason)
    if is_out_of_restarts(attempts, max_restarts):
        return out_of_restarts(max_restarts)
    is_outage = _is_transient(last) and last.last_step is None  # A busy device or a bucket that is away needs time.
    growth = 4 if is_outage else 2
    longest = min(backoff * growth ** min(len(fruitless), PREEMPTIONS), max(backoff, MAX_BACKOFF_SECONDS))
    return Decision(True, longest * (1 + jitter) / 2)


def is_out_of_restarts(attempts: Sequence[Attempt], max_restarts: int) -> bool:
    return (
        sum(attempt.outcome != Outcome.INTERRUPTED and not attempt.ended_early for attempt in attempts) > max_restarts
    )


def out_of_restarts(max_restarts: int) -> Decision:
    return Decision(False, reason=f"--max-restarts is {max_restarts}")


def is_final(attempt: Attempt, decision: Decision) -> bool:
    """Whether the job ends here. If a scheduler has taken its machine away, another supervisor may go on with it."""
    is_taken_away = attempt.outcome == Outcome.INTERRUPTED and attempt.cause not in FROM_A_KEYBOARD
    return not decision.restart and not is_taken_away


def since_progress(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The attempts after the last one that made progress.

    The proof of progress is that the next attempt starts from a higher step. Until one has started, the files are
    believed, unless they have misled since the last progress.
    """
    has_steps = any(attempt.first_step is not None for attempt in attempts)
    fruitless: list[Attempt] = []
    files_misled = False
    for attempt, next_start in zip(attempts, _next_starts(attempts)):
        if not has_steps:
            progressed = attempt.advanced
        elif attempt.first_step is None:
            progressed = attempt.higher_checkpoint
        elif next_start is None:
            progressed = attempt.advanced and not files_misled
        else:
            progressed = next_start > attempt.first_step or _progressed_uncounted(attempt)
        files_misled = not progressed and (files_misled or attempt.advanced)
        fruitless = [] if progressed else [*fruitless, attempt]
    return fruitless


def _next_starts(attempts: Sequence[Attempt]) -> list[int | None]:
    """For each attempt, the first step of the next one that has any."""
    starts: list[int | None] = [None]
    for attempt in reversed(attempts[1:]):
        starts.append(starts[-1] if attempt.first_step is None else attempt.first_step)
    return starts[::-1]


def _progressed_uncounted(attempt: Attempt) -> bool:
    """Only the files show progress where the count begins again: in each fold or trial, or in each attempt."""
    if attempt.step_fell:
        return attempt.advanced
    saved_its_own_count = attempt.to_step is not None and attempt.to_step <= (attempt.last_step or 0) + 1
    if saved_its_own_count:
        return False
    if attempt.step_is_inferred:
        return attempt.advanced
    return (attempt.first_step or 0) <= 1 and attempt.higher_checkpoint


def _why_hopeless(fruitless: Sequence[Attempt]) -> str | None:
    if not fruitless:
        return None
    last = fruitless[-1]
    failures = [attempt for attempt in fruitless if attempt.outcome not in _TAKEN_AWAY]
    if last.outcome in _TAKEN_AWAY:
        preemptions = len(fruitless) - len(failures)
        is_over = preemptions >= PREEMPTIONS
        return f"{preemptions} attempts in a row were preempted before a new checkpoint" if is_over else None
    same = repeats.count_alike(failures, repeats.at_the_same_point)
    similar = repeats.count_alike(failures, repeats.after_a_similar_time)
    if same >= _limit_at_one_point(last):
        where = "" if last.last_step is None else f", {same} of them at step {last.last_step}"
    elif sum(attempt.began_anew for attempt in failures) >= SAME_POINT:
        where = ", as the command does not resume"
    elif similar >= SIMILAR_TIME or len(failures) >= ANY_FAILURES:
        where = ""
    else:
        return None
    return f"{len(failures)} attempts in a row failed without a new checkpoint in --model-dir{where}"


def _why_stuck(attempts: Sequence[Attempt]) -> str | None:
    """Whether no attempt gets past some step, although files change or a save on a notice brings it closer."""
    last = attempts[-1]
    if last.outcome in _TAKEN_AWAY or last.first_step is None:
        return None
    has_resumed = any(last.first_step > attempt.first_step for attempt in attempts if attempt.first_step is not None)
    if last.higher_checkpoint and not has_resumed:  # Each attempt counts its steps anew.
        return None
    count = repeats.count_at_last_step(attempts)
    return (
        f"{count} attempts ended in the same way at step {last.last_step}"
        if count >= _limit_at_one_point(last)
        else None
    )


def _limit_at_one_point(attempt: Attempt) -> int:
    if _is_transient(attempt):
        return SIMILAR_TIME
    # With no step to go by, unrelated hangs look alike, as each lasts about the timeout.
    is_long_stall = attempt.outcome == Outcome.STALLED and attempt.seconds > _LONG_SECONDS
    return SAME_POINT + 1 if is_long_stall and attempt.last_step is None else SAME_POINT


def _is_transient(attempt: Attempt) -> bool:
    return attempt.outcome == Outcome.FAILED and attempt.error_kind == ErrorKind.TRANSIENT
