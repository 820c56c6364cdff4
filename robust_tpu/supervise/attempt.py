"""One run of the command: the loop that feeds events to its state, and carries out what the judge decides."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Iterable, Iterator

from ..base import stacks, storage
from ..base.deadline import AwakeClock, Deadline
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..model_dir import status
from ..model_dir.attempts import Outcome
from ..model_dir.folder import ModelFolder
from . import actions, attempt_records, events, judge
from .channel import Channel
from .cloud import CloudTpu
from .outcomes import Ending, shell_code
from .peers import Peers
from .save_requests import Requests
from .settings import RunSettings
from .shutdown import Shutdown
from .signals import Signals
from .sources import CommandSource, FolderSource
from .state import AttemptState

_TICK_SECONDS = 0.1
_EMPTY_FOLDER_SECONDS = 3.0
_EXIT_SECONDS = 3.0  # For the exit handlers of a script that has ended on a pod.


class AttemptRunner:
    """Runs the command once. `seconds` is then its duration, without any suspension."""

    def __init__(
        self, state: AttemptState, settings: RunSettings, folder: ModelFolder, peers: Peers, signals: Signals
    ) -> None:
        self.state, self.seconds = state, 0.0
        self._settings, self._folder, self._peers, self._signals = settings, folder, peers, signals
        self._clock = AwakeClock()
        self._requests = Requests(state, settings)

    def run(self, tpu: CloudTpu | None, inform: Callable[[AttemptState, float], None]) -> Ending:
        """`inform` is called after each batch of events."""
        with self._started(tpu):
            action: actions.Action = actions.Wait()
            while not isinstance(action, Ending):
                self._take(self._perform(action))
                self._publish()
                inform(self.state, self.seconds)
                action = judge.judge(self.state, self._settings, self.seconds)
            return self._end(action)

    def take_last_changes(self) -> None:
        """Take in what the folder's later listings have found."""
        for event in self._files.poll():
            self.state.apply(event, self.seconds)

    @contextlib.contextmanager
    def _started(self, tpu: CloudTpu | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            channel = self._channel = stack.enter_context(contextlib.closing(Channel(self._settings.options)))
            self._folder.changes.clear()
            self._ask_for_saves()
            tree = self._tree = ProcessTree(self._settings.command, channel.environment(), str(channel.folder))
            stack.callback(tree.close)
            stack.enter_context(self._signals.forwarded_to(tree, holds_term=self._settings.save_on_notice))
            self._command = CommandSource(tree, channel, self._signals)
            self._files = stack.enter_context(FolderSource(self._folder, self._settings, tree, self._peers))
            self._preemption = stack.enter_context(tpu.poll_preemption()) if tpu else None
            self._take([events.Started(tree.pid)])
            self._publish()
            yield

    def _take(self, news: Iterable[events.Event]) -> None:
        for event in news:
            self.seconds = self._clock()
            self.state.apply(event, self.seconds)

    def _perform(self, action: actions.Action) -> Iterator[events.Event]:
        if isinstance(action, actions.ReadStacks):  # Nothing else is read: asking for them wakes a stopped process.
            yield self._command.read_stacks()
            return
        if isinstance(action, actions.Look):
            yield from self._files.look()
        elif isinstance(action, actions.Release):
            log.warning("Ending process %d: %s.", action.pid, self.state.processes[action.pid].why_lingering)
            self._show_stacks(action.pid)
            self._channel.release(action.pid)
            yield events.Released(action.pid)
        elif isinstance(action, actions.Kill):
            with contextlib.suppress(OSError):
                os.kill(action.pid, signal.SIGKILL)
        yield from self._command.poll(0 if isinstance(action, actions.Look) else _TICK_SECONDS)
        yield from self._files.poll()
        if self._preemption is not None and self._preemption.value:
            yield events.TpuLost(self._preemption.value)
        yield self._peers.view

    def _publish(self) -> None:
        state = self.state
        self._channel.show_busy_peer(state.waits_for_a_busy_host(self.seconds))
        if state.had_watchdog or state.is_evaluator:
            self._files.follows_remote = False
        self._files.follows_trainer = state.is_evaluator
        self._peers.update_status(**attempt_records.running_status(state, self._settings, self.seconds))
        self._ask_for_saves()
        if self._may_write():
            self._peers.start_writing()

    def _ask_for_saves(self) -> None:
        if self._settings.asks_for_saves:
            self._channel.give(self._requests.orders(self.seconds))
            self._peers.update_status(ballot=self._requests.ballot(self.seconds)._asdict())

    def _may_write(self) -> bool:
        """A script may insist on making the model folder itself, or on finding it empty."""
        if self._folder.listing or self._folder.statuses or self.state.steps.last is not None:
            return True
        path = self._folder.path
        return self.seconds > _EMPTY_FOLDER_SECONDS and (storage.is_remote(path) or os.path.isdir(path))

    def _end(self, ending: Ending) -> Ending:
        began = time.monotonic()  # The attempt's own clock would take each long wait in here for a suspension.
        if ending.overdue is not None:
            log.error("Ending the command: %s.", ending.overdue.text)
            for pid in self.state.stacks:
                self._show_stacks(pid)
        if self._settings.asks_for_saves:
            self._channel.give(self._requests.orders(self.seconds)._replace(hold_term=False))
        if ending.outcome == Outcome.INTERRUPTED:
            ending = self._await_signalled(ending)
        # The other hosts need not wait until this one's processes are gone.
        self._peers.update_status(**attempt_records.ending_status(self.state, ending, self.seconds))
        if self._settings.host.total > 1 and self.state.vitals.beat.lifecycle.held_by:
            self._tree.wait(_EXIT_SECONDS)
        self._end_processes(ending)
        has_idled = attempt_records.ended_idle(self.state, ending, self.seconds)
        self.seconds += time.monotonic() - began
        if has_idled:
            self.state.vitals.end_in_stall(self.seconds)
        fields = self.state.vitals.fields(self.seconds)
        self._peers.update_status(state=status.ENDED, **{name: fields[name] for name in ("split", "spans", "course")})
        return ending

    def _end_processes(self, ending: Ending) -> None:
        settings, grace = self._settings, Deadline(self._settings.exit_timeout, time.monotonic)
        is_on_pod = settings.host.total > 1
        if settings.options.rollback_on_nan and self.state.scalars.nan_step is not None and ending.failure is None:
            self._tree.signal_all(signal.SIGKILL)  # A last save could delete the checkpoint to go back to.
        self._tree.terminate()
        if is_on_pod or settings.save_on_notice:
            self._kill_the_idle(grace, has_lost_peers=is_on_pod and ending.outcome != Outcome.FINISHED)
        self._tree.kill_after(grace, self._is_hurried)

    def _kill_the_idle(self, grace: Deadline, has_lost_peers: bool) -> None:
        Shutdown(self._tree, self._command, self._files.is_writing).kill_the_idle(
            grace, has_lost_peers, self._is_hurried
        )

    def _pass_on_term(self) -> None:
        """Under Slurm each process has had its own TERM, so only those that have held it back need another."""
        holders = [
            pid for pid, beat in self._command.latest_heartbeats().items() if beat.saving and beat.saving.holds_term
        ]
        if not holders:
            self._tree.forward(signal.SIGTERM, to_group=True)
        for pid in holders:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        self._tree.signal_group(signal.SIGCONT)

    def _await_signalled(self, ending: Ending) -> Ending:
        """Wait for the entire group: a shell dies at once, while its trainer saves."""
        grace = Deadline(self._settings.exit_timeout, time.monotonic)
        if self._settings.save_on_notice and self.state.signal == signal.SIGTERM:
            self._pass_on_term()
        if self.state.saving.last_save is not None:
            self._kill_the_idle(grace, has_lost_peers=False)
        if self._tree.wait_for_all(grace.left, self._is_hurried, only_group=True):
            self._tree.end(grace.timeout, self._is_hurried)
        else:
            log.warning("Killing the command, which %s did not end.", ending.cause)
            self._tree.signal_all(signal.SIGKILL)
        code = self._tree.wait(_EXIT_SECONDS)  # A trainer that saves and exits with 0 has not finished.
        return ending._replace(exit_code=shell_code(code)) if code else ending

    def _is_hurried(self) -> bool:
        return self._signals.is_hurried or self.state.pod.is_replaced

    def _show_stacks(self, pid: int) -> None:
        text = stacks.format_stacks(self.state.stacks.get(pid, {})).rstrip()
        log.error("Stacks of process %d:\n%s", pid, text or "(it gave none)")
