"""One run of the command, watched from outside."""

from __future__ import annotations

import contextlib
import signal
from typing import NamedTuple

from ..base import causes, stacks, storage
from ..base.deadline import AwakeClock
from ..base.heartbeat import Heartbeat
from ..base.output import log
from ..base.process_tree import ProcessTree, is_alive
from ..errors import EXIT_BAD_CONFIG, EXIT_STALLED
from ..model_dir import repair as model_dir
from ..model_dir.repair import Saved
from ..report import StallReport
from . import policy
from .channel import Channel
from .cloud import CloudTpu
from .deadlines import Deadlines, Fault
from .poller import Poller
from .settings import RunSettings
from .signals import Signals
from .timeline import Timeline

_TICK_SECONDS = 0.1
_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.25, 10.0
_CONNECT_SECONDS = 10.0  # A Python connects before its first line, so by now a command that has not is none.
_LEFTOVER_SECONDS = 1.0  # For helpers that end by themselves with the command, such as `tee`.


class Ending(NamedTuple):
    outcome: str
    cause: str
    exit_code: int


class Watch:
    """Runs the command once, and ends it if it stalls. `timeline` then tells how far it got.

    `said` holds the warnings that are given only once in a run.
    """

    def __init__(
        self, settings: RunSettings, resumed_from: Saved | None, signals: Signals, tpu: CloudTpu | None, said: set[str]
    ) -> None:
        self.timeline = Timeline(resumed_from)
        self.saved = resumed_from  # The newest checkpoint seen.
        self._settings, self._signals, self._tpu, self._said = settings, signals, tpu, said
        self._clock = AwakeClock()
        self._deadlines = Deadlines(settings, self._clock)
        self._connected: set[int] = set()
        self._failed: Heartbeat | None = None  # That of a process with an uncaught error.
        self._failed_alive_at = 0.0
        self._said_overdue = False
        self.report: StallReport | None = None  # Of a stall that the supervisor found.

    def run(self) -> Ending:
        with contextlib.ExitStack() as stack:
            self._channel = stack.enter_context(contextlib.closing(Channel(self._settings.options)))
            tree = ProcessTree(self._settings.command, self._channel.environment(), str(self._channel.folder))
            self._tree = stack.enter_context(contextlib.closing(tree))
            stack.enter_context(self._signals.forwarded_to(tree))
            self._checkpoints = stack.enter_context(self._poll_checkpoints())
            self._preemption = stack.enter_context(self._tpu.poll_preemption()) if self._tpu else None
            ending = None
            while ending is None:
                code = tree.wait(_TICK_SECONDS)
                self._listen()
                ending = self._judge(code)
            if ending.outcome != policy.INTERRUPTED:
                tree.end(self._settings.exit_timeout, self._is_hurried)
            return ending

    def elapsed(self) -> float:
        return self._clock()

    def _poll_checkpoints(self) -> Poller[Saved | None]:
        folder = self._settings.model_dir
        interval = _BUCKET_POLL_SECONDS if storage.is_remote(folder) else _LOCAL_POLL_SECONDS
        interval = min(interval, self._settings.checkpoint_timeout / 10, self._settings.options.startup_timeout / 10)
        return Poller(f"the checkpoints in {folder}", lambda: model_dir.newest(folder), self.saved, interval)

    def _listen(self) -> None:
        now = self._clock()
        for status in self._channel.read():
            if status.error or status.pid not in self._connected:  # A new Python means that a shell went on.
                self._failed, self._failed_alive_at = status if status.error else None, now
            self._connected.add(status.pid)
            self._deadlines.hear(status)
            if status.step is not None:
                self.timeline.hear_step(status.step, now)
        self._deadlines.forget_ended(is_alive)
        if self._failed is not None and self._failed.pid in self._deadlines.heard:
            self._failed_alive_at = now
        elif now - self._failed_alive_at > self._settings.exit_timeout:  # So does outliving the error for long.
            self._failed = None
        if self._checkpoints.value != self.saved:
            self.saved = self._checkpoints.value
            self._see_checkpoint(now)

    def _see_checkpoint(self, now: float) -> None:
        if self.saved is None or self.saved.step == 0:  # Step 0 is saved before start-up is over.
            return
        self._deadlines.see_checkpoint()
        self.timeline.see_checkpoint(self.saved, now)
        self._warn_if_unchecked()

    def _warn_if_unchecked(self) -> None:
        if self._settings.asks_for_checks and not self._deadlines.has_heartbeats:
            self._say_once("--require-device and --tpu-type were not checked: the command runs no guarded Estimator.")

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
        self._warn_if_quiet()
        fault = self._deadlines.overdue()
        return self._stalled(fault) if fault else None

    def _interrupted(self) -> Ending:
        """The signal has been forwarded. Wait for the whole group: a shell dies at once, while its trainer saves."""
        number, grace = self._signals.received[0], self._settings.exit_timeout
        if self._tree.wait_for_all(grace, self._is_hurried, only_group=True):
            self._tree.end(grace, self._is_hurried)
        else:
            log.warning("Killing the command, which %s did not end.", _signal_name(number))
            self._tree.signal_all(signal.SIGKILL)
        code = self._tree.wait(_LEFTOVER_SECONDS)
        return Ending(policy.INTERRUPTED, _signal_name(number), _shell_code(-number if code is None else code))

    def _is_hurried(self) -> bool:
        return len(self._signals.received) > 1

    def _check_guarded(self, ended: bool) -> Ending | None:
        """Say so if the command has no guard. If the user asked its Python for checks, that is an error."""
        if self._connected:
            return None
        reason = self._channel.why_unguarded(self._tree.pid)
        if reason is not None:
            reason += ": install robust_tpu in that environment"
            if self._settings.asks_for_checks:
                log.error("--require-device and --tpu-type cannot be checked, because %s.", reason)
                return Ending(policy.BAD_CONFIG, "the command's Python has no robust_tpu", EXIT_BAD_CONFIG)
        elif ended or self._clock() > _CONNECT_SECONDS:
            reason = "it has started no Python that has robust_tpu and heeds PYTHONPATH (-E, -I and -S do not)"
        else:
            return None
        self._say_once(f"The command is not guarded, and only its checkpoints are followed, because {reason}.")
        return None

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)

    def _warn_if_quiet(self) -> None:
        halfway = self._deadlines.patience_used() > 0.5
        if halfway and not self._said_overdue:
            log.warning("Half of the time allowed for a heartbeat or a checkpoint in --model-dir has passed.")
        self._said_overdue = halfway

    def _stalled(self, fault: Fault) -> Ending:
        error, dump = self._checkpoints.error, {}
        text = fault.text + (f" (the checkpoints could not be read: {error})" if error else "")
        log.error("Ending the command: %s.", text)
        for pid in self._deadlines.heard:
            threads = self._channel.read_stacks(pid)
            dump.update({f"process {pid}, {thread}": stack for thread, stack in threads.items()})
            log.error("Stacks of process %d:\n%s", pid, stacks.format_stacks(threads).rstrip() or "(it gave none)")
        self.report = fault.cause.report(fault.phase, fault.deadline.idle, fault.deadline.timeout, dump)
        return self._reported_error() or Ending(policy.STALLED, text, EXIT_STALLED)

    def _exited(self, code: int) -> Ending:
        cause = self._failed and self._failed.error
        if code == 0:
            cause = ""
            self._warn_if_unchecked()
        elif not cause:
            cause = f"killed by {_signal_name(-code)}" if code < 0 else f"exit code {code}"
        return self._reported_error() or Ending(policy.outcome_of(_shell_code(code)), cause, _shell_code(code))

    def _reported_error(self) -> Ending | None:
        """An error of the library counts even where a shell, or the script's own excepthook, hides its code."""
        if self._failed is None or self._failed.exit_code is None:
            return None
        outcome = policy.outcome_of(self._failed.exit_code)
        if (
            outcome == policy.STALLED
            and self._failed.cause == causes.WORKER.code
            and self.timeline.last_step is not None
        ):
            outcome = policy.PREEMPTED  # A worker that never answered is more likely a wrong address.
        return Ending(outcome, self._failed.error or "", self._failed.exit_code)


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
