"""One run of the command, watched from outside."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from typing import Callable

from ..base import causes, stacks, storage
from ..base.blocking import call_with_deadline
from ..base.deadline import AwakeClock
from ..base.heartbeat import Heartbeat
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..errors import EXIT_BAD_CONFIG, EXIT_STALLED
from ..model_dir.folder import Change, ModelFolder
from ..model_dir.status import HostStatus
from ..report import StallReport
from ..watch import diagnosis
from ..watch.timers import GROWTH, STEP
from . import policy
from .channel import Channel, is_connected
from .cloud import CloudTpu
from .deadlines import Deadlines, Fault
from .endings import Ending, ExitEvidence, shell_code, signal_name
from .lingering import Lingering
from .link import output_pipe
from .peers import Peers
from .poller import Poller
from .remote import Remote
from .reporter import STUCK_SECONDS, StatusReporter
from .settings import RunSettings
from .signals import Signals
from .timeline import Timeline

STORAGE_SECONDS = 120.0
_TICK_SECONDS = 0.1
_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.25, 10.0
_CONNECT_SECONDS = 10.0  # A Python connects before its first line, so a command that has not by now is unguarded.
_LEFTOVER_SECONDS = 1.0  # For helpers that end by themselves with the command, such as `tee`.
_FROZEN_SECONDS = 3.0  # Without a heartbeat, when the pod ends.
_SAMPLED_SECONDS = 6.0  # A heartbeat's share of waiting covers less than this.
_EXIT_SECONDS = 3.0  # For the exit handlers of a script that has ended on a pod.


class AttemptRunner:
    """Runs the command once, and ends it if it stalls. `timeline` then tells how far it got."""

    def __init__(
        self,
        settings: RunSettings,
        folder: ModelFolder,
        timeline: Timeline,
        signals: Signals,
        warn_once: Callable[[str], None],
        peers: Peers,
        reached: int | None,
    ) -> None:
        self._settings, self._folder, self._signals, self._warn_once = settings, folder, signals, warn_once
        self._clock = AwakeClock()
        self._deadlines = Deadlines(settings, self._clock)
        self._lingering: dict[int, Lingering] = {}
        self._lingered = ""  # Why a process had to be made to exit.
        self._said_overdue = self._has_trainer = False
        self._peers, self._remote = peers, Remote(folder, peers.status.run)
        self._reporter = StatusReporter(peers, folder, self._clock, reached)
        self._vitals = self._reporter.vitals
        self._is_pod, self._next_look_at_peers = settings.host.total > 1, 0.0
        self.timeline = timeline
        self.exit_evidence = ExitEvidence(settings.exit_timeout, self._clock, output_pipe())
        self.is_evaluator = False
        self.found_stall = False  # No watchdog could report it.
        self.report: StallReport | None = None  # Of a stall that the supervisor found.

    def run(self, tpu: CloudTpu | None) -> Ending:
        with contextlib.ExitStack() as stack:
            self._channel = stack.enter_context(contextlib.closing(Channel(self._settings.options)))
            tree = ProcessTree(self._settings.command, self._channel.environment(), str(self._channel.folder))
            self._tree = stack.enter_context(contextlib.closing(tree))
            stack.enter_context(self._signals.forwarded_to(tree))
            self._looks = stack.enter_context(self._poll_folder())
            self._preemption = stack.enter_context(tpu.poll_preemption()) if tpu else None
            self._reporter.begin()
            ending = None
            while ending is None:
                code = tree.wait(_TICK_SECONDS)
                self._listen()
                self._reporter.update(evaluator=self.is_evaluator)
                self._channel.show_busy_peer(self._peers.are_busy)
                ending = self._judge(code)
            self._end(ending)
            return ending

    def _end(self, ending: Ending) -> None:
        self._reporter.announce(ending)
        if self._is_pod and self._vitals.beat.held_by:
            self._tree.wait(_EXIT_SECONDS)
        if ending.outcome != policy.INTERRUPTED:
            self._tree.end(self._settings.exit_timeout, self._is_hurried)
        self._reporter.end(ending)

    def take_changes(self) -> None:
        """Process the changes that polling the model folder has found."""
        while self._folder.changes:
            self._on_change(self._folder.changes.popleft())

    def _poll_folder(self) -> Poller[HostStatus | None]:
        settings = self._settings
        interval = _BUCKET_POLL_SECONDS if storage.is_remote(settings.model_dir) else _LOCAL_POLL_SECONDS
        interval = min(interval, settings.checkpoint_timeout / 10, settings.options.startup_timeout / 10)
        return Poller(f"the files in {settings.model_dir}", self._look, None, interval)

    def _look(self) -> HostStatus | None:
        self._folder.refresh()
        is_local = self._deadlines.has_heartbeats or self._is_pod or self.is_evaluator
        return None if is_local else self._remote.read()

    def _on_remote_status(self, remote: HostStatus) -> None:
        beat = Heartbeat(-1, remote.phase, step=remote.step, first_step=remote.first_step, idle=remote.idle, activity=1)
        self._deadlines.on_remote_status(remote, has_stepped=beat.step != self.timeline.last_step)
        self.timeline.on_heartbeat(beat, self._clock())
        self._vitals.on_heartbeat(beat)
        self._peers.update_status(relays=remote.run)

    def _look_now(self) -> None:
        """A large folder is polled rarely, so it is listed again before a verdict."""
        with contextlib.suppress(Exception):  # The poller reports such errors.
            self._looks.value = (
                call_with_deadline(self._look, STORAGE_SECONDS, phase="model folder") or self._looks.value
            )
        self.take_changes()

    def _listen(self) -> None:
        for beat in self._channel.read():
            self._on_heartbeat(beat)
        remote, self._looks.value = self._looks.value, None
        if remote is not None:
            self._on_remote_status(remote)
        self._deadlines.forget(is_connected)
        self.exit_evidence.follow(self._deadlines.latest)
        self.take_changes()

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        progress = self._deadlines.progress
        self._deadlines.on_heartbeat(beat)
        self.exit_evidence.on_heartbeat(beat, self.timeline.saves)
        self.timeline.on_heartbeat(beat, self._clock())
        self._vitals.on_heartbeat(beat)
        self._follow_role(beat)
        if progress is not self._deadlines.progress:
            self._tell_lingering()
        if beat.waiting and self._deadlines.is_watched:
            self._warn_once("The command waits for another job's checkpoints. No deadline runs meanwhile.")
        self._warn_if_not_resumed()

    def _follow_role(self, beat: Heartbeat) -> None:
        """A command is an evaluator from its first wait, unless another Python runs beside that one."""
        self._has_trainer |= len({other.evaluator for other, _ in self._deadlines.latest.values()}) > 1
        self.is_evaluator = beat.evaluator and not self._has_trainer

    def _on_change(self, change: Change) -> None:
        if self.is_evaluator:  # The checkpoints are the trainer's.
            if change.active is not None and not change.saved:
                self._deadlines.on_file_change(is_training=False)
            return
        self.timeline.on_change(change, self._clock())
        has_step = any(saved.number for saved in change.saved.values() if saved.step is not None)
        if change.active is not None:
            self._deadlines.on_file_change(has_step or self.timeline.saves_regularly)
            self._vitals.on_file_change(has_step or self.timeline.saves_regularly)
            self._tell_lingering()
        if has_step:
            self._warn_if_unchecked()
        self._warn_if_not_resumed()

    def _tell_lingering(self) -> None:
        for lingering in self._lingering.values():
            lingering.on_progress(self.timeline.saves, self._deadlines.is_watched)

    def _warn_if_not_resumed(self) -> None:
        evidence, self.timeline.went_back = self.timeline.went_back, None
        if evidence is not None:
            log.warning(
                "The command did not resume: %s. Training from the start may overwrite the checkpoints in %s. "
                "If that is not intended, stop it now, and make the script restore its newest checkpoint.",
                *(evidence, self._settings.model_dir),
            )

    def _warn_if_unchecked(self) -> None:
        if self._settings.checks and not self._deadlines.has_heartbeats:
            self._warn_once(
                f"{self._settings.checks} not checked: no guarded Estimator, Keras, TensorFlow 2 or JAX ran."
            )

    def _judge(self, code: int | None) -> Ending | None:
        """How the attempt ends, or None while it goes on."""
        if self._signals.received:
            return self._interrupted()
        refusal = self._check_guarded(ended=code is not None)
        if refusal is not None:
            return refusal
        if code is not None:
            self._tree.wait_for_all(_LEFTOVER_SECONDS)
            return self._exited(code)
        if self._preemption is not None and self._preemption.value:
            return Ending(policy.PREEMPTED, self._preemption.value, EXIT_STALLED)
        return self._check_peers() or self._check_lingering()

    def _check_peers(self) -> Ending | None:
        """An error ends a pod's attempt at once: the exit handlers would wait for hosts that wait for this one."""
        beat = self._vitals.beat
        if self._is_pod and beat.pid == self._tree.pid and beat.held_by and beat.status:
            return self._exited(beat.status)
        if self._peers.have_ended:
            return self._end_with_pod()
        if self._peers.one_has_finished and self._awaits_a_peer():
            self._reporter.blocked = causes.PEER
            return Ending(policy.STALLED, f"{causes.PEER.text}, and one has finished", EXIT_STALLED)
        return None

    def _awaits_a_peer(self) -> bool:
        """Whether a step has been in a collective for --grace, and for longer than steps take."""
        vitals, exit_timeout = self._vitals, self._settings.exit_timeout
        is_late = vitals.beat.phase == STEP and vitals.idle > max(exit_timeout, GROWTH / (vitals.rate or math.inf))
        if not is_late or self._peers.are_busy or self._clock() < self._next_look_at_peers:
            return False
        if vitals.beat.wait_share == 1 and vitals.idle > _SAMPLED_SECONDS:
            return True
        self._next_look_at_peers = self._clock() + exit_timeout
        dump = self._channel.read_stacks(vitals.beat.pid)
        return not diagnosis.awaits_input(dump) and diagnosis.awaits_devices(next(iter(dump.values()), []))

    def _end_with_pod(self) -> Ending:
        """Another host has ended. Record where this one is, since it may be the culprit although still in time."""
        beat = self._vitals.beat
        is_running = beat.pid in self._deadlines.latest
        if is_running and beat.status == 0 and not beat.notice:
            return Ending(policy.FINISHED, "", 0)
        if beat.phase is not None and self._vitals.silence > _FROZEN_SECONDS:
            self._reporter.blocked = causes.FROZEN
        if is_running and self._vitals.idle > STUCK_SECONDS:
            self._reporter.note_stacks(self._channel.read_stacks(beat.pid))
        own = self.exit_evidence.failure(self.timeline.last_step is not None)
        return own or Ending(policy.STALLED, beat.stall or "ended with the pod", EXIT_STALLED, bystander=not beat.stall)

    def _check_lingering(self) -> Ending | None:
        ended = [beat for beat, _ in self._deadlines.latest.values() if beat.held_by or beat.error]
        over = [beat for beat in ended if self._follow_lingering(beat).is_over(beat)]
        if over and not self._deadlines.is_watched:
            return next(filter(None, map(self._end_lingering, over)), None)
        return self._check_deadlines()

    def _check_deadlines(self) -> Ending | None:
        self._warn_if_quiet()
        fault = self._deadlines.overdue()
        if fault is not None and fault.cause is causes.NO_PROGRESS:
            self._look_now()
            self._listen()
            fault = self._deadlines.overdue() if self._tree.wait(0) is None else None
        return self._stalled(fault) if fault else None

    def _follow_lingering(self, beat: Heartbeat) -> Lingering:
        if beat.pid not in self._lingering:
            self._look_now()
            has_trained = self.timeline.last_step is not None or self.timeline.saves > 0
            facts = has_trained, self.timeline.saves, self._tree.cpu_seconds()
            self._lingering[beat.pid] = Lingering(self._settings.exit_timeout, self._clock, *facts)
        return self._lingering[beat.pid]

    def _end_lingering(self, beat: Heartbeat) -> Ending | None:
        """Only that process is ended, so that a shell script around it goes on."""
        lingering = self._lingering[beat.pid]
        if beat.status == 0 and self._peers.are_running:  # Its exit handler waits for the other hosts, as JAX's does.
            lingering.wait_on()
        if lingering.is_due(beat):
            self._look_now()
        if lingering.is_due(beat):
            is_computing = lingering.is_computing(beat, self._tree.cpu_seconds())
            if is_computing and (self._deadlines.share_of_deadline_used() < 1 or not lingering.is_over(beat)):
                return None
            self._lingered = f"the script ended, but {beat.held_by or 'something'} kept the process alive"
            log.warning("Ending process %d: %s.", beat.pid, self._lingered)
            self._show_stacks(beat.pid)
            self._channel.release(beat.pid)
            lingering.release()
        elif lingering.released is not None and lingering.released.expired:
            if beat.pid == self._tree.pid:
                return self._exited(beat.status if beat.status is not None else 1)
            with contextlib.suppress(OSError):
                os.kill(beat.pid, signal.SIGKILL)
        return None

    def _interrupted(self) -> Ending:
        """The signal has been forwarded. Wait for the entire group: a shell dies at once, while its trainer saves."""
        number, exit_timeout = self._signals.received[0], self._settings.exit_timeout
        if self._tree.wait_for_all(exit_timeout, self._is_hurried, only_group=True):
            self._tree.end(exit_timeout, self._is_hurried)
        else:
            log.warning("Killing the command, which %s did not end.", signal_name(number))
            self._tree.signal_all(signal.SIGKILL)
        code = self._tree.wait(_LEFTOVER_SECONDS)  # A trainer that saves and exits with 0 has not finished.
        return Ending(policy.INTERRUPTED, signal_name(number), shell_code(code or -number))

    def _is_hurried(self) -> bool:
        return len(self._signals.received) > 1

    def _check_guarded(self, ended: bool) -> Ending | None:
        """Say so if the command has no guard. If the user asked its Python for checks, that is an error."""
        if self.exit_evidence.has_reports:
            return None
        reason = self._channel.why_unguarded(self._tree.pid)
        if reason is not None:
            reason += ": install robust_tpu in that environment"
            if self._settings.checks:
                log.error("%s not checked, because %s.", self._settings.checks, reason)
                return Ending(policy.BAD_CONFIG, "the command's Python has no robust_tpu", EXIT_BAD_CONFIG)
        elif ended or self._clock() > _CONNECT_SECONDS:
            reason = "it has started no Python that has robust_tpu and reads PYTHONPATH (-E, -I and -S do not)"
        else:
            return None
        self._warn_once(f"The command is not guarded, and only its files are watched, because {reason}.")
        return None

    def _warn_if_quiet(self) -> None:
        halfway = self._deadlines.share_of_deadline_used() > 0.5
        if halfway and not self._said_overdue:
            log.warning("Half of the time allowed for a heartbeat or a new file in --model-dir has passed.")
        self._said_overdue = halfway

    def _show_stacks(self, pid: int) -> stacks.Stacks:
        threads = self._channel.read_stacks(pid)
        log.error("Stacks of process %d:\n%s", pid, stacks.format_stacks(threads).rstrip() or "(it gave none)")
        return {f"process {pid}, {thread}": stack for thread, stack in threads.items()}

    def _stalled(self, fault: Fault) -> Ending:
        text = fault.text + (f" (the files could not be read: {self._looks.error})" if self._looks.error else "")
        log.error("Ending the command: %s.", text)
        dump = {name: stack for pid in self._deadlines.latest for name, stack in self._show_stacks(pid).items()}
        seen = diagnosis.cause_of_freeze(dump) if fault.cause is causes.FROZEN else None
        seen = diagnosis.cause_in(next(iter(dump.values()), [])) if fault.cause is causes.NO_PROGRESS else seen
        self.found_stall = fault.cause in (causes.FROZEN, causes.NO_PROGRESS)
        self._reporter.blocked = fault.cause if fault.cause is causes.FROZEN else None
        self._reporter.note_stacks(dump)
        text = f"{seen.text}: {text}" if seen else text
        self.report = (seen or fault.cause).report(fault.phase, fault.deadline.idle, fault.deadline.timeout, dump)
        return self.exit_evidence.failure(self.timeline.last_step is not None) or Ending(
            policy.STALLED, text, EXIT_STALLED
        )

    def _exited(self, code: int) -> Ending:
        ending = self.exit_evidence.exited(code, self.timeline.saves, self.timeline.last_step is not None)
        if ending.outcome == policy.FINISHED:
            self._warn_if_unchecked()
        return ending._replace(cause="; ".join(filter(None, [ending.cause, self._lingered])))
