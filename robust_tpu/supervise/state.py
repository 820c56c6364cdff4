"""All that is known about one attempt. Events change it, and the judge reads it. No I/O, and no clock.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from ..base.messages import Heartbeat, PhaseKind, Saving
from ..base.stacks import Stacks
from ..model_dir.folder import Change
from ..model_dir.journal import Past
from ..model_dir.layouts import Saved
from ..model_dir.status import HostStatus, Timing
from ..watch.timers import GROWTH
from ..watch.vitals import Vitals
from . import events
from .progress import HEARTBEATS, Checkpoints, Scalars, Steps
from .resources import Resources
from .settings import RunSettings
from .waits import Waits

_BUSY_SHARE = 0.05  # Of a core.
_WORKING_SHARE = 0.1  # Over a single second, a watchdog alone may use the share above.
BUSY_HOST_DEADLINES = 4  # For so many long deadlines, a step may wait for another host's evaluation.
_LAST_SAVES = 1  # A save that was under way may still finish after the script.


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
class Lingering:
    """A process whose script has ended. It may be stuck on its way out, or have left the training to its threads."""

    quiet_since: float
    has_trained: bool
    saves: int
    cpu_seconds: float
    goes_on: bool = False  # Its threads are at work.
    released_at: float | None = None  # When it was asked to exit.


@dataclass
class Process:
    """A Python that sends heartbeats."""

    beat: Heartbeat
    heard_at: float
    is_running: bool = True
    overlapped: bool = False  # It was running when another one succeeded.
    setback_at: float = 0.0
    stalled_at: float = 0.0
    lingering: Lingering | None = None

    @property
    def script_has_ended(self) -> bool:
        return self.beat.lifecycle.held_by is not None or self.beat.failure is not None

    @property
    def has_failed(self) -> bool:
        return self.beat.failure is not None or bool(self.beat.lifecycle.status)

    @property
    def why_lingering(self) -> str:
        return f"the script ended, but {self.beat.lifecycle.held_by or 'something'} kept the process alive"

    @property
    def has_nothing_left_to_do(self) -> bool:
        return self.has_failed or self.beat.lifecycle.trained

    @property
    def is_done(self) -> bool:
        """Whether its script has ended, and has not left the training to threads."""
        return self.lingering is not None and (self.has_nothing_left_to_do or not self.lingering.goes_on)


@dataclass
class Stall:
    """One that a watchdog has reported. The script may catch its error."""

    summary: str
    step: int | None
    survived: bool = False


class Notice(NamedTuple):
    text: str
    saves: int  # How many checkpoints the attempt had saved by then.


class AttemptState:
    def __init__(self, settings: RunSettings, start: Start) -> None:
        self._settings, self.start = settings, start
        self.pid = 0  # The command's own.
        self.processes: dict[int, Process] = {}
        self.vitals = Vitals()
        self.steps = Steps()
        self.scalars = Scalars()
        self.checkpoints = Checkpoints(start.checkpoints, start.past, self.steps)
        self.stalls: list[Stall] = []
        self.waits = Waits(start.past.attempts)
        self.learns_deadlines = settings.options.learns_deadlines  # Until a watchdog says otherwise.
        self.step_deadline = settings.options.step_timeout  # Likewise.
        self.saving = Saving()  # That of the process which was last offered a step.
        self.finite_until = self._finite_at = 0.0  # A finite loss has followed each checkpoint seen before the first.

        self.resources = Resources()
        self.has_oom_kill = False
        self.files_changed_at = self.busy_at = 0.0
        self.stopped_at: dict[int, float] = {}  # By process.
        self._cpu_seconds = self._cpu_read_at = 0.0

        # While no watchdog keeps a deadline, the next sign of life is due `quiet_timeout` after the last.
        self.alive_at = 0.0
        self.quiet_timeout = settings.options.startup_timeout
        self._saved_at: float | None = None
        self._longest_between_saves = 0.0

        self.had_watchdog = False
        self.is_evaluator = False
        self._has_trainer = False
        self.trainer: Process | None = None  # The one that reported a step last.
        self.failed: Process | None = None  # The one whose failure may explain the command's end.
        self._failed_until = 0.0  # When that process was last running.
        self.notice: Notice | None = None
        self.relays: str | None = None

        self.exit_code: int | None = None
        self.exited_at = math.inf
        self.signal: int | None = None
        self.term_at: float | None = None  # When the supervisor got TERM, or a process began to hold one back.
        self.unguarded: str | None = None
        self.tpu_loss: str | None = None
        self.pod = events.PodView()
        self.pod_changed_at = 0.0
        self._in_this_step_since = 0.0
        self.trainer_status = events.TrainerStatus(None, False)
        self.awaits_trainer_since = 0.0  # Since its status last changed, or the command began to wait.
        self.looked_at = -math.inf
        self.look = events.Looked(0.0)
        self.stacks: dict[int, Stacks] = {}
        self.stacks_read_at = -math.inf

    @property
    def running(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_running]

    @property
    def followers(self) -> list[Saving]:
        """Of each process that follows the orders to save."""
        return [process.beat.saving for process in self.running if process.beat.saving and not process.script_has_ended]

    @property
    def silent_since(self) -> float:
        """Since when the command has neither shown life nor used the CPU."""
        return max(self.alive_at, self.busy_at)

    @property
    def is_watched(self) -> bool:
        """Whether a watchdog keeps the deadline, or the command waits for another job and so has none."""
        beats = [process.beat for process in self.running]
        all_wait = bool(beats) and all(beat.lifecycle.waiting for beat in beats)
        return all_wait or any(beat.liveness.has_deadline for beat in beats)

    @property
    def is_awaiting_checkpoints(self) -> bool:
        beats = [process.beat for process in self.running]
        return bool(beats) and all(beat.lifecycle.waiting and beat.liveness.phase is None for beat in beats)

    @property
    def loss_in_process(self) -> str | None:
        """Which value a process checks for NaN by itself, if one does."""
        return next(filter(None, (process.beat.lifecycle.loss for process in self.processes.values())), None)

    @property
    def step_is_inferred(self) -> bool:
        if self.trainer is not None:
            return self.trainer.beat.liveness.step_is_inferred
        return self.steps.source not in (None, HEARTBEATS)

    @property
    def went_back(self) -> str | None:
        """The evidence that the attempt did not resume."""
        first, saved = self.steps.first, self.checkpoints.resumable_step
        if self.steps.source == HEARTBEATS and first is not None and first <= 1 < saved and not self.is_evaluator:
            return f"it began at step {first}, and the checkpoint is at {saved}"
        return None

    def waits_for_a_busy_host(self, now: float) -> bool:
        """Whether the step's deadline is put off."""
        longest = BUSY_HOST_DEADLINES * self._settings.options.slow_timeout
        return self.pod.is_busy and now - self._in_this_step_since < longest

    def apply(self, event: events.Event, now: float) -> None:
        if self.failed is not None:
            self._follow_failure(self.failed, now)
        _HANDLERS[type(event)](self, event, now)

    def _follow_failure(self, failed: Process, now: float) -> None:
        """A failure is forgotten once the command has long outlived the process that failed."""
        if failed.is_running:
            self._failed_until = now
        elif now - self._failed_until > self._settings.exit_timeout:
            self.failed = None

    def _on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        is_new = beat.pid not in self.processes
        process = self.processes.setdefault(beat.pid, Process(Heartbeat(beat.pid), now))
        before = process.beat
        process.beat, process.heard_at, process.is_running = beat, now, True
        if beat.setback != before.setback:
            process.setback_at = now
        if beat.liveness.stall != before.liveness.stall:
            process.stalled_at = now
        if process.has_failed:
            self.failed, self._failed_until = process, now
        elif is_new:  # A shell script has gone on.
            self.failed = None
        if beat.liveness.step != before.liveness.step:
            self.trainer = process
        if beat.liveness.step is not None and process is self.trainer:
            self.steps.add(HEARTBEATS, beat.liveness.first_step, beat.liveness.step, now)
            self.steps.exact_at = math.inf if beat.lifecycle.held_by else now
        self.had_watchdog |= beat.liveness.phase is not None
        self.vitals.on_heartbeat(beat, now)
        self._follow_deadlines(beat, now)
        self._follow_saving(before, beat, now)
        self._follow_waits(before, beat, now)
        self._follow_stalls(before, beat)
        self._follow_notice(before, process)
        self._follow_role(beat)
        if beat.liveness.activity != before.liveness.activity:
            self._note_life(now, self._settings.options.startup_timeout)

    def _follow_deadlines(self, beat: Heartbeat, now: float) -> None:
        liveness = beat.liveness
        if beat is not self.vitals.beat:
            return
        self.waits.on_heartbeat(liveness, self.vitals.began_at is not None, now)
        if liveness.has_deadline:
            self.learns_deadlines = liveness.learns
            self.step_deadline = liveness.step_deadline or self.step_deadline

    def _follow_saving(self, before: Heartbeat, beat: Heartbeat, now: float) -> None:
        if beat.losses.finite > before.losses.finite:  # The latest may be from before a save that is already seen.
            self.finite_until, self._finite_at = self._finite_at, now
        saving = beat.saving or Saving()
        if saving.step is not None:
            self.saving = saving
        if saving.holds_term and self.term_at is None:
            self.term_at = now

    def _follow_waits(self, before: Heartbeat, beat: Heartbeat, now: float) -> None:
        old, new = before.liveness, beat.liveness
        if new.phase_kind is PhaseKind.STEP and (old.phase, old.step, old.calls) != (new.phase, new.step, new.calls):
            self._in_this_step_since = now
        if not self.is_awaiting_checkpoints or not before.lifecycle.waiting or old.phase is not None:
            self.awaits_trainer_since = now

    def _follow_stalls(self, before: Heartbeat, beat: Heartbeat) -> None:
        has_stepped = beat.liveness.step != before.liveness.step
        if (has_stepped or before.setback is not None) and beat.setback is None and beat.failure is None:
            for stall in self.stalls:
                stall.survived = True
        if beat.liveness.stall is not None and before.liveness.stall is None:
            self.stalls.append(Stall(beat.liveness.stall, beat.liveness.step))

    def _follow_notice(self, before: Heartbeat, process: Process) -> None:
        lifecycle = process.beat.lifecycle
        if lifecycle.status == 0 and not lifecycle.notice:
            for other in self.processes.values():
                other.overlapped = True
        # A script may end a helper of its own with TERM, once the trainer has finished.
        is_trainer = process.beat.liveness.step is not None or not process.overlapped
        if lifecycle.notice and not before.lifecycle.notice and not lifecycle.held_by and is_trainer:
            self.notice = Notice(lifecycle.notice, self.checkpoints.saves)

    def _follow_role(self, beat: Heartbeat) -> None:
        """A command is an evaluator from its first wait, unless another Python runs beside that one."""
        self._has_trainer |= len({process.beat.lifecycle.evaluator for process in self.running}) > 1
        self.is_evaluator = beat.lifecycle.evaluator and not self._has_trainer

    def _on_change(self, change: Change, now: float) -> None:
        if self.is_evaluator:  # The checkpoints are the trainer's.
            if change.active is not None and not change.saved:
                self._note_file(now, is_training=False)
            return
        curve = self.scalars.add(change.curves) if change.curves else None
        if curve is not None and self.steps.source != HEARTBEATS:
            self.steps.add(curve.tag, curve.first_step, curve.last_step, now)
            self.vitals.on_step(curve.last_step, now, curve.first_step)
        if curve is not None and self.scalars.loss is not None and not self.vitals.beat.losses.finite:
            self.vitals.loss = curve.value
        self.checkpoints.add(change, now)
        if change.saved:
            self.waits.on_checkpoint(self.steps.last)
        if change.active is not None:
            self.files_changed_at = now
            is_training = any(saved.step for saved in change.saved.values()) or self.checkpoints.saves_regularly
            self._note_file(now, is_training)
            self.vitals.on_file_change(is_training or curve is not None, now)
        if change.saved or (change.active is not None and self.checkpoints.saves_unrecognized):
            self.vitals.on_checkpoint(now)

    def _note_file(self, now: float, is_training: bool) -> None:
        """Unless the file shows that training is under way, it takes no time from start-up."""
        if is_training:
            if self._saved_at is not None:
                self._longest_between_saves = max(self._longest_between_saves, now - self._saved_at)
            self._saved_at = now
        timeout = max(self._settings.checkpoint_timeout, GROWTH * self._longest_between_saves)
        if self.had_watchdog:  # Between two guarded calls, the next one is starting up.
            timeout = max(timeout, self._settings.options.startup_timeout)
        if not is_training:
            timeout = max(timeout, self.alive_at + self.quiet_timeout - now)
        self._note_life(now, timeout)

    def _note_life(self, now: float, timeout: float) -> None:
        self.alive_at, self.quiet_timeout = now, timeout
        for lingering in self._lingerings():
            lingering.quiet_since = now
            has_saved_again = self.checkpoints.saves - lingering.saves > _LAST_SAVES
            lingering.goes_on |= self.is_watched or has_saved_again or not lingering.has_trained

    def _on_remote_status(self, remote: HostStatus, now: float) -> None:
        """A supervisor or an armed watchdog on the command's own machine keeps the deadline while it writes."""
        options = self._settings.options
        has_stepped = remote.step is not None and remote.step != self.steps.last
        if has_stepped or remote.supervised or (remote.phase is not None and not remote.is_stepping):
            allowed = options.step_timeout if remote.is_stepping else options.slow_timeout
            self._note_life(now, allowed + Timing.of(self._settings.model_dir).silence)
        elif remote.is_stepping and remote.idle < options.step_timeout:
            self._note_life(now, self.quiet_timeout)
        if remote.step is not None:
            self.steps.add(HEARTBEATS, remote.first_step, remote.step, now)
        self.vitals.on_heartbeat(remote.as_heartbeat(), now)
        self.relays = remote.run

    def _on_look(self, look: events.Looked, now: float) -> None:
        self.look, self.looked_at = look, now
        for process in self.running:
            if process.lingering is not None:
                self._follow_cpu(process, process.lingering, look.cpu_seconds, now)
            elif process.script_has_ended:
                has_trained = self.steps.last is not None or self.checkpoints.saves > 0
                process.lingering = Lingering(now, has_trained, self.checkpoints.saves, look.cpu_seconds)

    def _follow_cpu(self, process: Process, lingering: Lingering, cpu_seconds: float, now: float) -> None:
        """A grace period that went into computing, which may be training, begins again."""
        quiet = now - lingering.quiet_since
        if quiet <= self._settings.exit_timeout:
            return
        used, lingering.cpu_seconds = cpu_seconds - lingering.cpu_seconds, cpu_seconds
        if used >= _BUSY_SHARE * quiet and not process.has_nothing_left_to_do:
            lingering.goes_on |= not lingering.has_trained
            if now < self.alive_at + self.quiet_timeout:
                lingering.quiet_since = now

    def _on_usage(self, usage: events.Usage, now: float) -> None:
        """The total also falls, when a process ends."""
        self.resources.on_usage(usage, self.vitals.began_at is not None, now)
        self.waits.on_silence(now - self.silent_since)
        if abs(usage.cpu_seconds - self._cpu_seconds) > _WORKING_SHARE * (now - self._cpu_read_at):
            self.busy_at = now
        self._cpu_seconds, self._cpu_read_at = usage.cpu_seconds, now
        self.stopped_at = {pid: self.stopped_at.get(pid, now) for pid in usage.stopped}

    def _on_disk_space(self, space: events.DiskSpace, now: float) -> None:
        self.resources.on_disk_space(space, now)

    def _on_release(self, release: events.Released, now: float) -> None:
        lingering = self.processes[release.pid].lingering
        if lingering is not None:
            lingering.released_at = now

    def _lingerings(self) -> list[Lingering]:
        return [process.lingering for process in self.running if process.lingering is not None]

    def _on_stacks(self, read: events.StacksRead, now: float) -> None:
        self.stacks, self.stacks_read_at = read.by_process, now

    def _on_pod(self, pod: events.PodView, now: float) -> None:
        if pod == self.pod:
            return
        if self.pod.is_running and not pod.is_running:  # Until now, an exit handler may have waited for the others.
            for lingering in self._lingerings():
                lingering.quiet_since = now
        self.pod, self.pod_changed_at = pod, now

    def _on_trainer_status(self, trainer: events.TrainerStatus, now: float) -> None:
        if trainer != self.trainer_status:
            self.trainer_status, self.awaits_trainer_since = trainer, now

    def _on_start(self, started: events.Started, _now: float) -> None:
        self.pid = started.pid

    def _on_disconnect(self, gone: events.Disconnected, _now: float) -> None:
        self.processes[gone.pid].is_running = False

    def _on_exit(self, exited: events.Exited, now: float) -> None:
        self.exit_code, self.exited_at = exited.code, now
        self.has_oom_kill = exited.has_oom_kill

    def _on_signal(self, signalled: events.Signalled, now: float) -> None:
        self.signal = signalled.number
        if signalled.number == signal.SIGTERM and self.term_at is None:
            self.term_at = now

    def _on_unguarded(self, unguarded: events.Unguarded, _now: float) -> None:
        self.unguarded = unguarded.reason

    def _on_tpu_loss(self, loss: events.TpuLost, _now: float) -> None:
        self.tpu_loss = loss.cause


_HANDLERS: dict[type, Callable[[AttemptState, Any, float], None]] = {
    Heartbeat: AttemptState._on_heartbeat,
    Change: AttemptState._on_change,
    HostStatus: AttemptState._on_remote_status,
    events.Started: AttemptState._on_start,
    events.PodView: AttemptState._on_pod,
    events.TrainerStatus: AttemptState._on_trainer_status,
    events.Disconnected: AttemptState._on_disconnect,
    events.Unguarded: AttemptState._on_unguarded,
    events.Exited: AttemptState._on_exit,
    events.Signalled: AttemptState._on_signal,
    events.TpuLost: AttemptState._on_tpu_loss,
    events.Looked: AttemptState._on_look,
    events.Usage: AttemptState._on_usage,
    events.DiskSpace: AttemptState._on_disk_space,
    events.StacksRead: AttemptState._on_stacks,
    events.Released: AttemptState._on_release,
}
