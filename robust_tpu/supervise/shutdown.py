"""Ending a command's processes: each gets time to save, but none is waited for that ignores TERM and cannot save."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from ..base.deadline import Deadline
from ..base.messages import Heartbeat
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..base.stacks import Stacks
from ..model_dir.attempts import Outcome
from ..watch import diagnosis
from .outcomes import Ending, shell_code
from .processes import first_stack
from .settings import RunSettings
from .signals import Signals
from .sources import CommandSource, FolderSource
from .state import AttemptState

_EXIT_SECONDS = 3.0  # For a command that is on its way out already.
_FIRST_CHECK_SECONDS = 2.0  # From TERM to the first check for idle processes,
_NEXT_CHECK_SECONDS = 1.0  # and from each check to the next.


class Shutdown:
    """Ends the processes of one attempt, once the judge has ended the attempt."""

    def __init__(
        self,
        tree: ProcessTree,
        command: CommandSource,
        files: FolderSource,
        state: AttemptState,
        settings: RunSettings,
        signals: Signals,
    ) -> None:
        self._tree = tree
        self._command = command
        self._files = files
        self._state = state
        self._settings = settings
        self._signals = signals

    def wait_after_signal(self, ending: Ending) -> Ending:
        """Give the command --grace to act on the supervisor's signal. Returns the ending with the command's code."""
        grace = self._start_grace()
        if self._settings.save_on_notice and self._state.signal == signal.SIGTERM:
            self._pass_on_term()
        if self._state.saving.last_save is not None:
            self._kill_idle_processes(grace, has_lost_peers=False)
        # Wait for the entire group: a shell dies at once, while its trainer saves.
        if self._tree.wait_for_all(grace.left, self._is_hurried, only_group=True):
            self._tree.end(grace.timeout, self._is_hurried)
        else:
            log.warning("Killing the command, which %s did not end.", ending.cause)
            self._tree.signal_all(signal.SIGKILL)
        code = self._tree.wait(_EXIT_SECONDS)
        if not code:  # A trainer that saves and exits with 0 has not finished, so the signal's code stands.
            return ending
        return ending._replace(exit_code=shell_code(code))

    def end_processes(self, ending: Ending) -> None:
        """Send TERM to whatever still runs, and KILL after --grace."""
        settings = self._settings
        if settings.is_on_pod and self._state.vitals.beat.lifecycle.held_by:
            self._tree.wait(_EXIT_SECONDS)  # The script has ended, and its exit handlers are running.
        grace = self._start_grace()
        trains_on_after_nan = self._state.scalars.nan_step is not None and ending.failure is None
        if settings.options.rollback_on_nan and trains_on_after_nan:
            self._tree.signal_all(signal.SIGKILL)  # A last save could delete the checkpoint to go back to.
        self._tree.terminate()
        if settings.is_on_pod or settings.save_on_notice:
            has_lost_peers = settings.is_on_pod and ending.outcome != Outcome.FINISHED
            self._kill_idle_processes(grace, has_lost_peers)
        self._tree.kill_after(grace, self._is_hurried)

    def _start_grace(self) -> Deadline:
        return Deadline(self._settings.exit_timeout, time.monotonic)

    def _is_hurried(self) -> bool:
        return self._signals.is_hurried or self._state.pod.is_replaced

    def _pass_on_term(self) -> None:
        """Under Slurm each process has had its own TERM, so only processes that have held it back need another."""
        beats = self._command.latest_heartbeats()
        holders = [pid for pid, beat in beats.items() if beat.saving and beat.saving.holds_term]
        if not holders:
            self._tree.forward(signal.SIGTERM, to_group=True)
        for pid in holders:
            signal_process(pid, signal.SIGTERM)
        self._tree.signal_group(signal.SIGCONT)

    def _kill_idle_processes(self, grace: Deadline, has_lost_peers: bool) -> None:
        """Until the grace is over, kill each guarded Python that two checks in a row find unable to save."""
        idle_before: set[int] = set()
        pause = _FIRST_CHECK_SECONDS
        while not self._tree.wait_for_all(min(pause, grace.left), self._is_hurried):
            if grace.expired or self._is_hurried():
                return
            idle = self._find_idle_processes(has_lost_peers)
            for pid in idle & idle_before:
                log.warning("Killing process %d, which ignores TERM and is not saving.", pid)
                signal_process(pid, signal.SIGKILL)
            idle_before = idle
            pause = _NEXT_CHECK_SECONDS

    def _find_idle_processes(self, has_lost_peers: bool) -> set[int]:
        if self._files.is_writing():
            return set()
        beats = self._command.latest_heartbeats()
        stacks = self._command.read_stacks().by_process
        return {pid for pid, beat in beats.items() if not can_still_save(beat, stacks[pid], has_lost_peers)}


def can_still_save(beat: Heartbeat, stacks: Stacks, has_lost_peers: bool) -> bool:
    """Whether a process that has outlived TERM may yet make use of its time."""
    if has_lost_peers and _awaits_peers(stacks):
        return False
    may_have_handler = beat.lifecycle.handles_term is not False  # It is None if an earlier release does not say.
    if may_have_handler or beat.lifecycle.unsaved is not None:
        return True
    return any(diagnosis.is_saving(stack) for stack in stacks.values())


def _awaits_peers(stacks: Stacks) -> bool:
    is_in_a_barrier = any(diagnosis.meeting_in(stack) for stack in stacks.values())
    return is_in_a_barrier or diagnosis.awaits_devices(first_stack(stacks))


def signal_process(pid: int, number: int) -> None:
    """Send a signal to a process that may have ended meanwhile."""
    with contextlib.suppress(OSError):
        os.kill(pid, number)
