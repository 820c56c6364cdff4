"""What the user should be told about an attempt. No I/O, and no clock."""

from __future__ import annotations

import logging
import math
from typing import Iterator, NamedTuple, Sequence

from ..base import losses
from ..model_dir.attempts import Attempt
from ..units import format_seconds
from ..watch.options import AUTO
from .progress import HEARTBEATS
from .save_agreement import Ballot, obstacle
from .settings import RunSettings
from .state import BUSY_HOST_DEADLINES, AttemptState

_CONNECT_SECONDS = 10.0  # A Python connects before its first line, so a command that has not by now is unguarded.
_OFFER_SECONDS = 5.0  # Of training.
_STEPS_NOT_OFFERED = 10
_LOSS_SECONDS = 300.0  # TensorBoard's writers keep their events for up to two minutes.
_NO_PYTHON = "it has started no Python that has robust_tpu and reads PYTHONPATH (-E, -I and -S do not)"


class Remark(NamedTuple):
    text: str
    key: object = None  # Remarks with one key, or else with one text, are logged once in a run.
    level: int = logging.WARNING


def during(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    yield from _about_the_guard(state, settings, now)
    yield from _about_the_loss(state, settings, now)
    if settings.asks_for_saves:
        yield from _about_saves(state, settings, now)
    for evidence in filter(None, [state.went_back, state.checkpoints.went_back]):
        yield Remark(
            f"The command did not resume: {evidence}. Training from the start may overwrite the checkpoints in "
            f"{settings.model_dir}. If that is not intended, stop it now, and make the script restore its newest "
            "checkpoint.",
            key=(state.start.number, evidence),
        )
    if state.is_watched and any(process.beat.lifecycle.waiting for process in state.running):
        yield Remark("The command waits for another job's checkpoints. No deadline runs meanwhile.")
    if state.pod.is_busy and state.vitals.beat.liveness.is_stepping and not state.waits_for_a_busy_host(now):
        yield Remark(
            f"A step has waited for another host for {BUSY_HOST_DEADLINES} times --startup-timeout, so its deadline "
            "runs again. If that host's evaluation really takes this long, raise the timeout."
        )
    if not state.is_watched and now - state.alive_at > state.quiet_timeout / 2:
        text = "Half of the time allowed for a heartbeat or a new file in --model-dir has passed."
        yield Remark(text, key=(state.start.number, state.alive_at))


def before_restart(state: AttemptState, attempts: Sequence[Attempt]) -> Iterator[str]:
    if attempts[-1].relative_steps:
        yield "The script calls train(steps=N), so each restart adds N steps. Pass max_steps."
    starts = [attempt.first_step for attempt in attempts if attempt.first_step is not None]
    # TensorBoard's first step is above 1 in a new run too.
    fresh_start = 1 if state.steps.source == HEARTBEATS else min(starts, default=0)
    has_resumed = any(start > fresh_start for start in starts)
    only_copy = state.checkpoints.only_copy
    if only_copy is not None and not has_resumed:
        yield (
            f"{only_copy} is the only copy of the weights, and nothing shows that the script resumes from it. If it "
            "does not, the restart will overwrite it: copy it now, or number the checkpoints by step."
        )


def _about_the_guard(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    has_had_time = state.exit_code is not None or now > _CONNECT_SECONDS
    if not state.processes and (state.unguarded or has_had_time):
        reason = state.unguarded or _NO_PYTHON
        yield Remark(f"The command is not guarded, and only its files are watched, because {reason}.")
    has_trained = state.exit_code == 0 or any(saved.step for saved in state.checkpoints.written)
    if settings.checks and has_trained and not state.had_watchdog:
        yield Remark(f"{settings.checks} not checked: no guarded Estimator, Keras, TensorFlow 2 or JAX ran.")


def _about_saves(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    given = {"--save-every": settings.save_every, "--save-on-notice": settings.save_on_notice}
    flags = " and ".join(flag for flag, value in given.items() if value)
    limits = [process.beat.saving.limit for process in state.processes.values() if process.beat.saving]
    limit = next(filter(None, limits), None)
    reason = limit or _why_no_saves(state, settings, now)
    if reason is not None:
        yield Remark(f"{flags} cannot be honoured{' in full' if limit else ''}: {reason}.", key=("saves", limit))


def _why_no_saves(state: AttemptState, settings: RunSettings, now: float) -> str | None:
    saving, began_at = state.saving, state.vitals.began_at
    if not state.processes and (state.exit_code is not None or now > _CONNECT_SECONDS):
        return "the command is not guarded"
    has_had_time = state.exit_code == 0 or (began_at is not None and now - began_at > _OFFER_SECONDS)
    if not has_had_time or state.is_evaluator:
        return None
    if saving.step is None:
        return (
            "no step has been offered for a save so far. Call a CheckpointManager's save at every step (TensorFlow's "
            "needs checkpoint_interval), or save whenever robust_tpu.should_save(step) is true"
        )
    if saving.rate is None and (state.steps.last or 0) > saving.step + _STEPS_NOT_OFFERED:
        return "the script passes over most steps without offering them for a save"
    if settings.host.total == 1 and state.followers:
        unreachable = obstacle([Ballot(len(state.followers), saving.processes)])
        if unreachable is not None:
            return unreachable
    wanted = [settings.exit_timeout] if settings.save_on_notice else []
    wanted += [] if settings.save_every in (None, AUTO) else [float(settings.save_every or 0)]
    if saving.gap is not None and saving.gap > min(wanted, default=math.inf):
        return f"the script can save only every {format_seconds(saving.gap)}"
    return None


def _about_the_loss(state: AttemptState, settings: RunSettings, now: float) -> Iterator[Remark]:
    stops = settings.options.stop_on_nan
    loss, nan_step = state.loss_in_process, None
    if loss is None and state.scalars.loss is not None:
        loss, nan_step = f"the TensorBoard scalar {state.scalars.loss!r}", state.scalars.nan_step
    if stops and loss is not None:
        yield Remark(f"--stop-on-nan watches {loss}.", level=logging.INFO)
    has_had_time = state.exit_code == 0 or now - (state.vitals.began_at or now) > _LOSS_SECONDS
    if stops and loss is None and has_had_time and state.relays is None:
        yield Remark(
            "--stop-on-nan was not checked: no loss has been seen. Pass it to robust_tpu.beat(step, loss=loss), "
            "or log it for TensorBoard under --model-dir."
        )
    if not stops and nan_step is not None:
        yield Remark(
            f"In {loss}, {losses.describe_nan(nan_step)}. {losses.NAN_ADVICE} "
            "To stop at this point, pass --stop-on-nan.",
            key="nan",
        )
