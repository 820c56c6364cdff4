"""The warnings that the user should get about an attempt. No I/O."""

from __future__ import annotations

import logging
import math
from typing import Iterator, NamedTuple, Sequence

from ..base import loss_names
from ..model_dir.attempts import Attempt
from ..units import format_seconds
from ..watch.options import AUTO
from .save_agreement import Ballot, why_no_agreement
from .settings import RunSettings
from .state import BUSY_HOST_DEADLINES, AttemptState
from .trackers import HEARTBEATS

_CONNECT_SECONDS = 10.0  # A Python connects before its first line, so a command that has not by now is unguarded.
_OFFER_SECONDS = 5.0  # After this much training, the script should have offered a step for a save.
_MOST_STEPS_NOT_OFFERED = 10
_LOSS_SECONDS = 300.0  # TensorBoard's writers keep their events for up to two minutes.
_NO_PYTHON = "it has started no Python that has robust_tpu and reads PYTHONPATH (-E, -I and -S do not)"


class Remark(NamedTuple):
    text: str
    key: object = None  # Remarks with one key, or else with one text, are logged once in a run.
    level: int = logging.WARNING


def during(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    """Every remark that applies now, whether or not it has been logged before."""
    yield from _about_the_guard(state, settings, now)
    yield from _about_the_loss(state, settings, now)
    yield from _about_extra_saves(state, settings, now)
    yield from _about_resuming(state, settings)
    yield from _about_deadlines(state, now)


def before_restart(state: AttemptState, attempts: Sequence[Attempt]) -> Iterator[str]:
    """Warnings of the harm that a restart may do."""
    if attempts[-1].relative_steps:
        yield "The script calls train(steps=N), so each restart adds N steps. Pass max_steps."
    only_copy = state.checkpoints.only_copy
    if only_copy is not None and not _has_ever_resumed(state, attempts):
        yield (
            f"{only_copy} is the only copy of the weights, and nothing shows that the script resumes from it. If it "
            "does not, the restart will overwrite it: copy it now, or number the checkpoints by step."
        )


def _has_ever_resumed(state: AttemptState, attempts: Sequence[Attempt]) -> bool:
    first_steps = [attempt.first_step for attempt in attempts if attempt.first_step is not None]
    if not first_steps:
        return False
    if state.steps.source == HEARTBEATS:
        return max(first_steps) > 1
    return max(first_steps) > min(first_steps)  # TensorBoard's first step is above 1 in a new run too.


def _has_failed_to_connect(state: AttemptState, now: float) -> bool:
    has_had_time = state.exit_code is not None or now > _CONNECT_SECONDS
    return has_had_time and not state.processes


def _has_trained_for(seconds: float, state: AttemptState, now: float) -> bool:
    """Whether the command has trained for that long, or to its end."""
    if state.exit_code == 0:
        return True
    began_at = state.vitals.began_at
    return began_at is not None and now - began_at > seconds


def _about_the_guard(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    is_known_unguarded = state.unguarded and not state.processes
    if is_known_unguarded or _has_failed_to_connect(state, now):
        reason = state.unguarded or _NO_PYTHON
        yield Remark(f"The command is not guarded, and only its files are watched, because {reason}.")
    has_trained = state.exit_code == 0 or any(saved.step for saved in state.checkpoints.written)
    if settings.check_flags and has_trained and not state.had_watchdog:
        yield Remark(f"{settings.describe_unchecked()}: no guarded Estimator, Keras, TensorFlow 2 or JAX ran.")


def _about_the_loss(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    loss = state.loss_checked_in_process
    nan_step = None  # A process that checks its loss warns of a NaN by itself.
    if loss is None and state.scalars.loss is not None:
        loss = f"the TensorBoard scalar {state.scalars.loss!r}"
        nan_step = state.scalars.nan_step
    if not settings.options.stop_on_nan:
        if nan_step is not None:
            yield Remark(
                f"In {loss}, {loss_names.describe_nan(nan_step)}. {loss_names.NAN_ADVICE} "
                "To stop at this point, pass --stop-on-nan.",
                key="nan",
            )
    elif loss is not None:
        yield Remark(f"--stop-on-nan watches {loss}.", level=logging.INFO)
    elif state.relays is None and _has_trained_for(_LOSS_SECONDS, state, now):
        yield Remark(
            "--stop-on-nan was not checked: no loss has been seen. Pass it to robust_tpu.beat(step, loss=loss), "
            "or log it for TensorBoard under --model-dir."
        )


def _about_extra_saves(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    if not settings.asks_for_saves:
        return
    given = {"--save-every": settings.save_every, "--save-on-notice": settings.save_on_notice}
    flags = " and ".join(flag for flag, value in given.items() if value)
    limit = _limit_on_saves(state)
    if limit is not None:
        yield Remark(f"{flags} cannot be honoured in full: {limit}.", key=("saves", limit))
        return
    reason = _why_no_saves(state, settings, now)
    if reason is not None:
        yield Remark(f"{flags} cannot be honoured: {reason}.", key=("saves", None))


def _limit_on_saves(state: AttemptState) -> str | None:
    """Why a process cannot save at every step, if any process has said so."""
    for process in state.processes.values():
        saving = process.beat.saving
        if saving is not None and saving.limit:
            return saving.limit
    return None


def _why_no_saves(state: AttemptState, settings: RunSettings, now: float) -> str | None:
    if _has_failed_to_connect(state, now):
        return "the command is not guarded"
    if state.is_evaluator or not _has_trained_for(_OFFER_SECONDS, state, now):
        return None
    saving = state.saving
    if saving.step is None:
        return (
            "no step has been offered for a save so far. Call a CheckpointManager's save at every step (TensorFlow's "
            "needs checkpoint_interval), or save whenever robust_tpu.should_save(step) is true"
        )
    if saving.rate is None and (state.steps.last or 0) > saving.step + _MOST_STEPS_NOT_OFFERED:
        return "the script passes over most steps without offering them for a save"
    if not settings.is_on_pod and state.savers:
        unreachable = why_no_agreement([Ballot(voters=len(state.savers), processes=saving.processes)])
        if unreachable is not None:
            return unreachable
    if saving.gap is not None and saving.gap > _longest_useful_gap(settings):
        return f"the script can save only every {format_seconds(saving.gap)}"
    return None


def _longest_useful_gap(settings: RunSettings) -> float:
    """The longest time between two chances to save with which the flags can be honoured."""
    longest = math.inf
    if settings.save_on_notice:
        longest = settings.exit_timeout
    if settings.save_every is not None and settings.save_every != AUTO:
        longest = min(longest, float(settings.save_every))
    return longest


def _about_resuming(state: AttemptState, settings: RunSettings) -> Iterator[Remark]:
    for evidence in (state.why_not_resumed, state.checkpoints.why_not_resumed):
        if evidence:
            yield Remark(
                f"The command did not resume: {evidence}. Training from the start may overwrite the checkpoints in "
                f"{settings.model_dir}. If that is not intended, stop it now, and make the script restore its newest "
                "checkpoint.",
                key=(state.start.number, evidence),
            )


def _about_deadlines(state: AttemptState, now: float) -> Iterator[Remark]:
    if state.is_watched and any(process.beat.lifecycle.waiting for process in state.running):
        yield Remark("The command waits for another job's checkpoints. No deadline runs meanwhile.")
    if state.pod.is_busy and state.vitals.beat.liveness.is_stepping and not state.waits_for_a_busy_host(now):
        yield Remark(
            f"A step has waited for another host for {BUSY_HOST_DEADLINES} times --startup-timeout, so its deadline "
            "runs again. If that host's evaluation really takes this long, raise the timeout."
        )
    fallback = state.fallback
    if not state.is_watched and now - fallback.alive_at > fallback.timeout / 2:
        text = "Half of the time allowed for a heartbeat or a new file in --model-dir has passed."
        yield Remark(text, key=(state.start.number, fallback.alive_at))
