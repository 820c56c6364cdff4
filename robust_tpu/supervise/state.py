"""All that is known about one attempt. Events change the state, and the judge reads it. No I/O.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from ..base.messages import Heartbeat, PhaseKind, Saving
from ..base.stacks import Stacks
from ..model_dir.event_files import Curve
from ..model_dir.folder import Change
from ..model_dir.journal import Past
from ..model_dir.layouts import Saved
from ..model_dir.status import HostStatus, Timing
from ..watch.vitals import Vitals
from . import events
from .deadlines import FallbackDeadline, LearnedDeadlines
from .processes import Lingering, Process
from .resources import CpuUse, Resources
from .settings import RunSettings
from .trackers import HEARTBEATS, CheckpointTracker, ScalarTracker, StepTracker

BUSY_HOST_DEADLINES = 4  # A step may wait for another host's evaluation for this many long deadlines.


class Start(NamedTuple):
    """What is known as an attempt begins."""

    run: str
    number: int
    past: Past
    checkpoints: dict[str, Saved]  # The newest of each series.
    started_at: float  # A Unix time.
    waited_seconds: float = 0.0
    round: int = 0  # On a pod.
    own_pipe: int | None = None  # The inode of the supervisor's standard output, if that is a pipe.


@dataclass
class Stall:
    """A stall that a watchdog has reported."""

    summary: str
    step: int | None
    survived: bool = False  # The script has caught the error, and has gone on.


class Notice(NamedTuple):
    """A preemption notice that a process has reported."""

    text: str
    saves: int  # How many checkpoints the attempt had saved by then.


class AttemptState:
    """The sum of an attempt's events. `_HANDLERS`, at the end of this file, has the method for each kind of event."""

    def __init__(self, settings: RunSettings, start: Start) -> None:
        self._settings = settings
        self.start = start

        # The command's processes.
        self.pid = 0  # The id of the command itself, which may be a shell.
        self.processes: dict[int, Process] = {}
        self.trainer: Process | None = None  # The process that reported a step last.
        self.failed: Process | None = None  # The process whose failure may explain the command's end.
        self._failed_ran_until = 0.0
        self.unguarded: str | None = None  # Why the command sends no heartbeats, if that is known.
        self.had_watchdog = False
        self.relays: str | None = None  # The run on another machine whose status stands in for heartbeats.

        # How far the training has got.
        self.vitals = Vitals()
        self.steps = StepTracker()
        self.scalars = ScalarTracker()
        self.checkpoints = CheckpointTracker(start.checkpoints, start.past, self.steps)
        self.saving = Saving()  # The state of the process that was last offered a step to save at.
        self.finite_until = 0.0  # A finite loss has followed each checkpoint that was seen before this time.
        self._finite_loss_at = 0.0

        # Deadlines and signs of life.
        self.stalls: list[Stall] = []
        self.fallback = FallbackDeadline(settings)
        self.learned = LearnedDeadlines(start.past.attempts)
        self.learns_deadlines = settings.options.learns_deadlines  # A watchdog's heartbeat may override this,
        self.step_deadline = settings.options.step_timeout  # and this.
        self.files_changed_at = 0.0
        self.cpu = CpuUse()
        self.resources = Resources()

        # What may end the attempt.
        self.exit_code: int | None = None
        self.exited_at = math.inf
        self.has_oom_kill = False
        self.signal: int | None = None
        self.term_at: float | None = None  # When the supervisor got TERM, or a process began to hold one back.
        self.notice: Notice | None = None
        self.tpu_loss: str | None = None

        # The pod's other hosts.
        self.pod = events.PodView()
        self.pod_changed_at = 0.0
        self._step_began_at = 0.0

        # For an evaluator, which waits for the checkpoints of another job.
        self.is_evaluator = False
        self._has_own_trainer = False
        self.trainer_status = events.TrainerStatus()
        self.awaits_trainer_since = 0.0  # Since the trainer's status last changed, or the command began to wait.

        # The latest answers to the judge's actions.
        self.listing = events.FolderListed(cpu_seconds=0.0)
        self.listed_at = -math.inf
        self.stacks: dict[int, Stacks] = {}  # By process.
        self.stacks_read_at = -math.inf

    @property
    def running(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_running]

    @property
    def savers(self) -> list[Saving]:
        """The state of each process that follows the orders to save."""
        return [process.beat.saving for process in self.running if process.beat.saving and not process.script_has_ended]

    @property
    def silent_since(self) -> float:
        """Since when the command has neither shown life nor used the CPU."""
        return max(self.fallback.alive_at, self.cpu.busy_at)

    @property
    def is_watched(self) -> bool:
        """Whether a watchdog keeps the deadline, or the command waits for another job and so has no deadline."""
        beats = [process.beat for process in self.running]
        if beats and all(beat.lifecycle.waiting for beat in beats):
            return True
        return any(beat.liveness.has_deadline for beat in beats)

    @property
    def is_awaiting_checkpoints(self) -> bool:
        beats = [process.beat for process in self.running]
        return bool(beats) and all(beat.lifecycle.waiting and beat.liveness.phase is None for beat in beats)

    @property
    def loss_checked_in_process(self) -> str | None:
        """Which value a process checks for NaN by itself, if any process does."""
        for process in self.processes.values():
            if process.beat.lifecycle.loss:
                return process.beat.lifecycle.loss
        return None

    @property
    def step_is_inferred(self) -> bool:
        """Whether the step comes from an optimizer or from TensorBoard, whose count a resume may not restore."""
        if self.trainer is not None:
            return self.trainer.beat.liveness.step_is_inferred
        return self.steps.source not in (None, HEARTBEATS)

    @property
    def why_not_resumed(self) -> str | None:
        """The evidence from the steps, if they show that the attempt did not resume."""
        if self.steps.source != HEARTBEATS or self.is_evaluator:
            return None
        first = self.steps.first
        saved = self.checkpoints.resumable_step
        if first is not None and first <= 1 < saved:
            return f"it began at step {first}, and the checkpoint is at {saved}"
        return None

    def waits_for_a_busy_host(self, now: float) -> bool:
        """Whether the step's deadline is put off, because another host holds up the step."""
        longest = BUSY_HOST_DEADLINES * self._settings.options.slow_timeout
        return self.pod.is_busy and now - self._step_began_at < longest

    def apply(self, event: events.Event, now: float) -> None:
        self._forget_old_failure(now)
        handler = _HANDLERS[type(event)]
        handler(self, event, now)

    def _forget_old_failure(self, now: float) -> None:
        """A failure explains nothing once the command has long outlived the process that failed."""
        if self.failed is None:
            return
        if self.failed.is_running:
            self._failed_ran_until = now
        elif now - self._failed_ran_until > self._settings.exit_timeout:
            self.failed = None

    def _on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        if beat.pid not in self.processes:
            self.processes[beat.pid] = Process(Heartbeat(beat.pid), now)
            self.failed = None  # A shell script has gone on after the failure.
        process = self.processes[beat.pid]
        before = process.beat
        process.on_heartbeat(beat, now)
        if process.has_failed:
            self.failed = process
            self._failed_ran_until = now
        if beat.liveness.phase is not None:
            self.had_watchdog = True
        self._update_steps(before, process, now)
        self.vitals.on_heartbeat(beat, now)
        self._update_deadlines(beat, now)
        self._update_saving(before, beat, now)
        self._update_waits(before, beat, now)
        self._update_stalls(before, beat)
        self._update_notice(before, process)
        self._update_role(beat)
        if beat.liveness.activity != before.liveness.activity:
            self._note_sign_of_life(now, self._settings.options.startup_timeout)

    def _update_steps(self, before: Heartbeat, process: Process, now: float) -> None:
        liveness = process.beat.liveness
        if liveness.step != before.liveness.step:
            self.trainer = process
        if liveness.step is not None and process is self.trainer:
            self.steps.add(HEARTBEATS, liveness.first_step, liveness.step, now)
            self.steps.exact_at = math.inf if process.beat.lifecycle.held_by else now

    def _update_deadlines(self, beat: Heartbeat, now: float) -> None:
        if beat is not self.vitals.beat:  # The heartbeat is from a helper, not from the process that trains.
            return
        liveness = beat.liveness
        has_started = self.vitals.began_at is not None
        self.learned.on_heartbeat(liveness, has_started, now)
        if liveness.has_deadline:
            self.learns_deadlines = liveness.learns
            self.step_deadline = liveness.step_deadline or self.step_deadline

    def _update_saving(self, before: Heartbeat, beat: Heartbeat, now: float) -> None:
        if beat.losses.finite > before.losses.finite:
            # The latest loss may be from before a save that is already seen, so only the previous loss is proof.
            self.finite_until = self._finite_loss_at
            self._finite_loss_at = now
        if beat.saving is None:
            return
        if beat.saving.step is not None:
            self.saving = beat.saving
        if beat.saving.holds_term and self.term_at is None:
            self.term_at = now

    def _update_waits(self, before: Heartbeat, beat: Heartbeat, now: float) -> None:
        old = before.liveness
        new = beat.liveness
        has_moved_on = (old.phase, old.step, old.calls) != (new.phase, new.step, new.calls)
        if new.phase_kind is PhaseKind.STEP and has_moved_on:
            self._step_began_at = now
        was_awaiting_checkpoints = before.lifecycle.waiting and old.phase is None
        if not was_awaiting_checkpoints or not self.is_awaiting_checkpoints:
            self.awaits_trainer_since = now

    def _update_stalls(self, before: Heartbeat, beat: Heartbeat) -> None:
        has_gone_on = beat.liveness.step != before.liveness.step or before.setback is not None
        is_healthy = beat.setback is None and beat.failure is None
        if has_gone_on and is_healthy:
            for stall in self.stalls:
                stall.survived = True
        if beat.liveness.stall is not None and before.liveness.stall is None:
            self.stalls.append(Stall(beat.liveness.stall, beat.liveness.step))

    def _update_notice(self, before: Heartbeat, process: Process) -> None:
        lifecycle = process.beat.lifecycle
        if not lifecycle.notice:
            if lifecycle.status == 0:
                for other in self.processes.values():
                    other.has_seen_a_success = True
            return
        # A script may end a helper of its own with TERM once the trainer has finished, which is no preemption.
        is_helper = process.beat.liveness.step is None and process.has_seen_a_success
        is_new = not before.lifecycle.notice
        if is_new and not lifecycle.held_by and not is_helper:
            self.notice = Notice(lifecycle.notice, self.checkpoints.saves)

    def _update_role(self, beat: Heartbeat) -> None:
        """A command is an evaluator from its first wait for a checkpoint, unless another Python runs beside it."""
        roles = {process.beat.lifecycle.evaluator for process in self.running}
        if len(roles) > 1:
            self._has_own_trainer = True
        self.is_evaluator = beat.lifecycle.evaluator and not self._has_own_trainer

    def _on_files_changed(self, change: Change, now: float) -> None:
        is_active = change.active is not None
        if self.is_evaluator:  # The checkpoints are the trainer's, so only other files show the evaluator's life.
            if is_active and not change.saved:
                self._note_new_file(now, is_training=False)
            return
        curve = self._update_scalars(change, now)
        self.checkpoints.add(change, now)
        if change.saved:
            self.learned.on_checkpoint(self.steps.last)
        if is_active:
            self.files_changed_at = now
            is_training = any(saved.step for saved in change.saved.values()) or self.checkpoints.saves_regularly
            self._note_new_file(now, is_training)
            self.vitals.on_file_change(is_training or curve is not None, now)
        if change.saved or (is_active and self.checkpoints.saves_unrecognized):
            self.vitals.on_checkpoint(now)

    def _update_scalars(self, change: Change, now: float) -> Curve | None:
        """Take the step and the loss from TensorBoard, unless heartbeats give them. Returns the new points, if any."""
        if not change.curves:
            return None
        curve = self.scalars.add(change.curves)
        if curve is None:
            return None
        if self.steps.source != HEARTBEATS:
            self.steps.add(curve.tag, curve.first_step, curve.last_step, now)
            self.vitals.on_step(curve.last_step, now, curve.first_step)
        if self.scalars.loss is not None and not self.vitals.beat.losses.finite:
            self.vitals.loss = curve.value
        return curve

    def _note_new_file(self, now: float, is_training: bool) -> None:
        if is_training:
            self.fallback.on_save(now)
        timeout = self.fallback.timeout_after_file(now, is_training, self.had_watchdog)
        self._note_sign_of_life(now, timeout)

    def _note_sign_of_life(self, now: float, timeout: float) -> None:
        self.fallback.restart(now, timeout)
        for lingering in self._lingerings():
            lingering.on_sign_of_life(self.is_watched, self.checkpoints.saves, now)

    def _lingerings(self) -> list[Lingering]:
        return [process.lingering for process in self.running if process.lingering is not None]

    def _on_remote_status(self, remote: HostStatus, now: float) -> None:
        """A supervisor or an armed watchdog on the other machine keeps the deadline while it writes its status."""
        options = self._settings.options
        has_stepped = remote.step is not None and remote.step != self.steps.last
        is_in_slow_phase = remote.phase is not None and not remote.is_stepping
        if has_stepped or remote.supervised or is_in_slow_phase:
            allowed = options.step_timeout if remote.is_stepping else options.slow_timeout
            self._note_sign_of_life(now, allowed + Timing.of(self._settings.model_dir).silence)
        elif remote.is_stepping and remote.idle < options.step_timeout:
            self._note_sign_of_life(now, self.fallback.timeout)
        if remote.step is not None:
            self.steps.add(HEARTBEATS, remote.first_step, remote.step, now)
        self.vitals.on_heartbeat(remote.as_heartbeat(), now)
        self.relays = remote.run

    def _on_started(self, started: events.Started, _now: float) -> None:
        self.pid = started.pid

    def _on_disconnected(self, gone: events.Disconnected, _now: float) -> None:
        self.processes[gone.pid].is_running = False

    def _on_unguarded(self, unguarded: events.Unguarded, _now: float) -> None:
        self.unguarded = unguarded.reason

    def _on_exited(self, exited: events.Exited, now: float) -> None:
        self.exit_code = exited.code
        self.exited_at = now
        self.has_oom_kill = exited.has_oom_kill

    def _on_signalled(self, signalled: events.Signalled, now: float) -> None:
        self.signal = signalled.number
        if signalled.number == signal.SIGTERM and self.term_at is None:
            self.term_at = now

    def _on_tpu_lost(self, loss: events.TpuLost, _now: float) -> None:
        self.tpu_loss = loss.cause

    def _on_usage(self, usage: events.Usage, now: float) -> None:
        is_training = self.vitals.began_at is not None
        self.resources.on_usage(usage, is_training, now)
        self.learned.on_silence(now - self.silent_since)
        self.cpu.on_usage(usage, now)

    def _on_disk_space(self, space: events.DiskSpace, now: float) -> None:
        self.resources.on_disk_space(space, now)

    def _on_pod_view(self, pod: events.PodView, now: float) -> None:
        if pod == self.pod:
            return
        if self.pod.is_running and not pod.is_running:  # Until now, an exit handler may have waited for other hosts.
            for lingering in self._lingerings():
                lingering.quiet_since = now
        self.pod = pod
        self.pod_changed_at = now

    def _on_trainer_status(self, trainer: events.TrainerStatus, now: float) -> None:
        if trainer != self.trainer_status:
            self.trainer_status = trainer
            self.awaits_trainer_since = now

    def _on_folder_listed(self, listing: events.FolderListed, now: float) -> None:
        self.listing = listing
        self.listed_at = now
        for process in self.running:
            if process.lingering is not None:
                process.renew_grace_if_busy(listing.cpu_seconds, self._settings.exit_timeout, self.fallback.due_at, now)
            elif process.script_has_ended:
                had_trained = self.steps.last is not None or self.checkpoints.saves > 0
                process.lingering = Lingering(now, had_trained, self.checkpoints.saves, listing.cpu_seconds)

    def _on_stacks_read(self, read: events.StacksRead, now: float) -> None:
        self.stacks = read.by_process
        self.stacks_read_at = now

    def _on_released(self, released: events.Released, now: float) -> None:
        lingering = self.processes[released.pid].lingering
        if lingering is not None:
            lingering.released_at = now


_HANDLERS: dict[type, Callable[[AttemptState, Any, float], None]] = {
    Heartbeat: AttemptState._on_heartbeat,
    Change: AttemptState._on_files_changed,
    HostStatus: AttemptState._on_remote_status,
    events.Started: AttemptState._on_started,
    events.Disconnected: AttemptState._on_disconnected,
    events.Unguarded: AttemptState._on_unguarded,
    events.Exited: AttemptState._on_exited,
    events.Signalled: AttemptState._on_signalled,
    events.TpuLost: AttemptState._on_tpu_lost,
    events.Usage: AttemptState._on_usage,
    events.DiskSpace: AttemptState._on_disk_space,
    events.PodView: AttemptState._on_pod_view,
    events.TrainerStatus: AttemptState._on_trainer_status,
    events.FolderListed: AttemptState._on_folder_listed,
    events.StacksRead: AttemptState._on_stacks_read,
    events.Released: AttemptState._on_released,
}
