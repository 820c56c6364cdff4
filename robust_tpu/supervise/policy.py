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
_LONG_STALL_SECONDS = 600.0
_MACHINE_TAKEN_AWAY = (Outcome.PREEMPTED, Outcome.INTERRUPTED)


class Decision(NamedTuple):
    restart: bool
    delay: float = 0.0  # Seconds before the restart.
    reason: str = ""  # Why no restart follows, where that needs saying.


def decide(attempts: Sequence[Attempt], *, max_restarts: int, backoff: float, jitter: float) -> Decision:
    """What to do after the last of `attempts`. `jitter` is a random number from 0 to 1."""
    last = attempts[-1]
    if last.outcome in (Outcome.FINISHED, Outcome.INTERRUPTED):
        return Decision(restart=False)
    reason = _why_no_restart_can_help(last)
    if reason:
        return Decision(restart=False, reason=reason)
    if last.ended_early:  # A learned deadline may be wrong, so such an ending never counts against the job.
        return _restart_within(backoff, jitter)
    counted = [attempt for attempt in attempts if not attempt.ended_early]
    fruitless = since_progress(counted)
    reason = repeats.why_deterministic(counted) or _why_too_many_fruitless(fruitless) or _why_stuck_at_a_step(counted)
    if reason:
        return Decision(restart=False, reason=reason)
    if is_out_of_restarts(counted, max_restarts):
        return out_of_restarts(max_restarts)
    return _restart_within(_longest_delay(last, len(fruitless), backoff), jitter)


def is_out_of_restarts(attempts: Sequence[Attempt], max_restarts: int) -> bool:
    counted = [attempt for attempt in attempts if attempt.outcome != Outcome.INTERRUPTED and not attempt.ended_early]
    return len(counted) > max_restarts


def out_of_restarts(max_restarts: int) -> Decision:
    return Decision(restart=False, reason=f"--max-restarts is {max_restarts}")


def is_final(attempt: Attempt, decision: Decision) -> bool:
    """Whether the job ends here. If a scheduler has taken its machine away, another supervisor may go on with it."""
    is_taken_away = attempt.outcome == Outcome.INTERRUPTED and attempt.cause not in FROM_A_KEYBOARD
    return not decision.restart and not is_taken_away


def _restart_within(longest_delay: float, jitter: float) -> Decision:
    return Decision(restart=True, delay=longest_delay * (1 + jitter) / 2)


def _longest_delay(last: Attempt, fruitless_count: int, backoff: float) -> float:
    """Exponential backoff. It grows faster in an outage, since a busy device or a bucket that is away needs time."""
    is_outage = _is_transient(last) and last.last_step is None
    growth = 4 if is_outage else 2
    delay = backoff * growth ** min(fruitless_count, PREEMPTIONS)
    return min(delay, max(backoff, MAX_BACKOFF_SECONDS))


def since_progress(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The attempts after the last one that made progress.

    The proof of progress is that the next attempt starts from a higher step. Until a next attempt has started, the
    files are believed, unless they have misled since the last progress.
    """
    job_has_steps = any(attempt.first_step is not None for attempt in attempts)
    fruitless: list[Attempt] = []
    files_misled = False
    for attempt, next_start in zip(attempts, _next_starts(attempts)):
        if not job_has_steps:
            has_progressed = attempt.advanced
        elif attempt.first_step is None:
            has_progressed = attempt.higher_checkpoint
        elif next_start is None:
            has_progressed = attempt.advanced and not files_misled
        else:
            has_progressed = next_start > attempt.first_step or _only_files_show_progress(attempt)
        if has_progressed:
            fruitless = []
            files_misled = False
        else:
            fruitless.append(attempt)
            files_misled = files_misled or attempt.advanced
    return fruitless


def _next_starts(attempts: Sequence[Attempt]) -> list[int | None]:
    """For each attempt, the first step of the next attempt that reported any steps."""
    starts: list[int | None] = []
    next_start = None
    for attempt in reversed(attempts):
        starts.append(next_start)
        if attempt.first_step is not None:
            next_start = attempt.first_step
    starts.reverse()
    return starts


def _only_files_show_progress(attempt: Attempt) -> bool:
    """The steps show no progress where their count begins again: in each fold or trial, or in each attempt."""
    if attempt.step_fell:
        return attempt.advanced
    saved_its_own_count = attempt.to_step is not None and attempt.to_step <= (attempt.last_step or 0) + 1
    if saved_its_own_count:
        return False
    if attempt.step_is_inferred:
        return attempt.advanced
    counts_from_the_start = (attempt.first_step or 0) <= 1
    return counts_from_the_start and attempt.higher_checkpoint


def _why_no_restart_can_help(last: Attempt) -> str | None:
    if last.outcome in (Outcome.BAD_CONFIG, Outcome.BAD_DATA):
        return f"a restart cannot fix {last.outcome}"
    if last.error_kind == ErrorKind.NO_TRAINER:
        return "no more checkpoints will come"
    if last.rollback is not None and last.rollback.get("is_final"):
        return "the checkpoint before the newest is no better"
    return None


def _why_too_many_fruitless(fruitless: Sequence[Attempt]) -> str | None:
    """The reason to give up, if too many attempts in a row have made no progress."""
    if not fruitless:
        return None
    failures = [attempt for attempt in fruitless if attempt.outcome not in _MACHINE_TAKEN_AWAY]
    if fruitless[-1].outcome not in _MACHINE_TAKEN_AWAY:
        return _why_too_many_failures(failures)
    preemptions = len(fruitless) - len(failures)
    if preemptions >= PREEMPTIONS:
        return f"{preemptions} attempts in a row were preempted before a new checkpoint"
    return None


def _why_too_many_failures(failures: Sequence[Attempt]) -> str | None:
    last = failures[-1]
    reason = f"{len(failures)} attempts in a row failed without a new checkpoint in --model-dir"
    at_same_point = repeats.count_like_last(failures, repeats.at_the_same_point)
    if at_same_point >= _limit_at_one_point(last):
        if last.last_step is None:
            return reason
        return f"{reason}, {at_same_point} of them at step {last.last_step}"
    if sum(attempt.began_anew for attempt in failures) >= SAME_POINT:
        return f"{reason}, as the command does not resume"
    after_similar_time = repeats.count_like_last(failures, repeats.after_a_similar_time)
    if after_similar_time >= SIMILAR_TIME or len(failures) >= ANY_FAILURES:
        return reason
    return None


def _why_stuck_at_a_step(attempts: Sequence[Attempt]) -> str | None:
    """The reason to give up if no attempt gets past some step, although files change or each save comes closer."""
    last = attempts[-1]
    if last.outcome in _MACHINE_TAKEN_AWAY or last.first_step is None:
        return None
    first_steps = [attempt.first_step for attempt in attempts if attempt.first_step is not None]
    has_resumed = last.first_step > min(first_steps)
    if last.higher_checkpoint and not has_resumed:  # Each attempt counts its steps anew.
        return None
    count = repeats.count_at_last_step(attempts)
    if count < _limit_at_one_point(last):
        return None
    return f"{count} attempts ended in the same way at step {last.last_step}"


def _limit_at_one_point(attempt: Attempt) -> int:
    """How many attempts may end like this attempt, and at the same point, before the job is given up on."""
    if _is_transient(attempt):
        return SIMILAR_TIME
    is_long_stall = attempt.outcome == Outcome.STALLED and attempt.seconds > _LONG_STALL_SECONDS
    if is_long_stall and attempt.last_step is None:
        # With no step to go by, unrelated hangs look alike, as each lasts about the timeout.
        return SAME_POINT + 1
    return SAME_POINT


def _is_transient(attempt: Attempt) -> bool:
    return attempt.outcome == Outcome.FAILED and attempt.error_kind == ErrorKind.TRANSIENT
